"""What an agent does with each assignment, and the state that it answers with."""

import asyncio
import os
import signal
import time
from pathlib import Path

from rerail import refusals
from rerail.agent import peers, temporary
from rerail.agent.changes import Changes
from rerail.agent.housekeeper import Housekeeper
from rerail.agent.launches import Launches
from rerail.agent.logs import Log
from rerail.agent.ports import Ports
from rerail.agent.standby import Standby, StandbyKeeper
from rerail.agent.totals import Totals
from rerail.agent.trainer import Trainer
from rerail.agent.understudy import Understudy
from rerail.errors import RerailError
from rerail.messages import Reaped, Request
from rerail.protocol import AgentState, Assignment, Order, Settings, session_number
from rerail.rundir import outages


class StaleSessionError(Exception):
    """An assignment is for a session that is over, or an understudy's for one that has begun."""


class Supervisor:
    """Keeps one trainer running for the newest session that it has been assigned."""

    def __init__(self, settings: Settings, token: str, scratch: Path) -> None:
        self.settings, self.changes, self.totals = settings, Changes(), Totals()
        self.assignment: Assignment | None = None
        self.trainer: Trainer | None = None
        self.done = asyncio.Event()
        self._launches, self._ports = Launches(settings, token, scratch), Ports()
        self._standby = StandbyKeeper(settings, self.changes)
        self._housekeeper = Housekeeper(settings, self.changes)
        self._understudy = Understudy(settings, self._launches, self.changes.note)
        self._assigning = asyncio.Lock()
        self._facts = AgentState()
        """The fields of the state that no other part owns."""

    def state(self) -> AgentState:
        known: dict[str, object] = {
            "revision": self.changes.revision,
            "warm": self._standby.warm,
            "port": self._ports.offered,
            "understudy": self._understudy.state(),
            "tidy": self._housekeeper.idle,
            "storage": outages.waiting_for(),
        }
        if self.assignment and self.trainer:
            known |= {name: getattr(self.assignment, name) for name in ("session", "rank", "order", "acknowledged")}
        if trainer := self.trainer:
            now = time.monotonic()
            known |= {
                "pid": trainer.pid,
                "progress": trainer.session_progress,
                "commit": trainer.commit,
                "notices": tuple(trainer.notices),
                "waiting": trainer.heartbeat.waiting,
                "storage": known["storage"] or (None if trainer.exit else trainer.heartbeat.storage),
                "stacks": trainer.heartbeat.stack,
                "silent_seconds": trainer.silent_seconds,
                "at_prompt": trainer.at_prompt,
                "longest_silence": trainer.longest_silence,
                "exit": trainer.shown_exit,
                "exit_seconds": now - trainer.ended if trainer.shown_exit else 0,
            }
        return self._facts.but(**known)

    def _note(self, **facts: object) -> None:
        self._facts = self._facts.but(**facts)
        self.changes.note()

    def note_leaving(self) -> None:
        self._understudy.dismiss()
        self._note(leaving=True)

    async def run(self) -> None:
        """Does the agent's work until `done` is set."""
        try:
            async with asyncio.TaskGroup() as group:
                jobs = (self._keep_standby, self._watch_trainer, self._flush_logs, self._housekeeper.run)
                tasks = [group.create_task(job()) for job in jobs]
                await self.done.wait()
                for task in tasks:
                    task.cancel()
        finally:
            self._understudy.dismiss()
            if last := self.trainer:
                last.stop()
                last.clean_up()
            finished = last.launch.temporary if last and last.reached_its_end else None
            temporary.remove_folders(self._launches.temporary, finished=finished)

    async def assign(self, new: Assignment) -> None:
        async with self._assigning:
            old = self.assignment
            if new.understudy and new.order == "exit":
                self._understudy.dismiss()
            elif old and new.session != old.session and session_number(new.session) <= session_number(old.session):
                raise StaleSessionError(f"session {new.session} is not newer than {old.session}")
            elif new.understudy:
                await self._start_understudy(new)
            elif new.order == "exit":
                self.done.set()
            elif old and new.session == old.session:
                self._follow(old, new)
            elif self.trainer and new.rank in new.survivors:
                self._keep_trainer(self.trainer, new)
            else:
                await self._replace_trainer(new)
            if self.trainer and not new.understudy:
                self._pass_on(new.order, self.trainer)
            self.changes.note()

    def _pass_on(self, order: Order, trainer: Trainer) -> None:
        if order == "pause" or order == "resize" or (order == "leave" and self._facts.leaving):
            trainer.tell(Request(action=order))
        elif order == "go" and self._facts.leaving:
            trainer.kill()

    def _follow(self, old: Assignment, new: Assignment) -> None:
        """A later assignment of the same session brings another order, or acknowledges a commit."""
        if not self.trainer:
            raise StaleSessionError(f"session {new.session} is over")
        self.assignment = new
        newly_finishing = new.order == "finish" and old.order != "finish"
        if new.rank == 0 and (newly_finishing or new.acknowledged != old.acknowledged):
            self._housekeeper.request(new, self.trainer)

    async def _start_understudy(self, assignment: Assignment) -> None:
        if self.assignment and assignment.session == self.assignment.session:
            raise StaleSessionError(f"session {assignment.session} has begun")
        if assignment.spare and self.trainer:  # this trainer's rank has gone to another pod, so its metrics are stale
            self._retire(self.trainer, keep_scratch=False)
            self.trainer = None
            self.totals.forget_commit()
        if self._standby.warm:
            await self._understudy.start(assignment, await self._standby.wait(), self._housekeeper.directory.store)

    def _enter(self, assignment: Assignment) -> Log:
        """Makes this the agent's session, and begins its log. The caller must give it a trainer before any `await`,
        so that no state shows one session with another's trainer."""
        self._ports.spend()
        self.assignment, log = assignment, Log(self._housekeeper.directory.store, assignment)
        log.begin(assignment)
        return log

    def _keep_trainer(self, trainer: Trainer, assignment: Assignment) -> None:
        old_log = trainer.log
        trainer.survive(assignment, self._enter(assignment))
        asyncio.get_running_loop().run_in_executor(None, old_log.flush)

    async def _replace_trainer(self, assignment: Assignment) -> None:
        standby = await self._standby.wait()
        old, understudy = self.trainer, await self._understudy.take(assignment)
        if old:
            # An understudy has its own copy of the script's files, and the old one would go stale.
            self._retire(old, keep_scratch=not understudy)
        log = self._enter(assignment)
        if understudy:
            self.trainer = understudy
            understudy.promote(assignment, log)
        else:
            launch = self._launches.new(assignment, after=old.launch if old else None)
            self.trainer = Trainer(launch, self.changes.note, log)
            await self.trainer.start(standby)

    def _retire(self, old: Trainer, *, keep_scratch: bool) -> None:
        old.discard(keep_scratch=keep_scratch)
        self.totals.add(old)

    async def _keep_standby(self) -> None:
        backend = os.environ.get(refusals.BACKEND_VARIABLE)
        if problem := refusals.other_backend(backend) or refusals.notebook(self.settings.script):
            self._note(problem=problem)
            return
        try:
            self._note(newest_session=await self._housekeeper.open())
        except (RerailError, OSError) as error:
            self._note(problem=str(error))
        else:
            self._note(problem=await self._standby.run(on_reaped=self._note_reaped, on_lost=self._note_lost))

    def _note_reaped(self, reaped: Reaped) -> None:
        if self.trainer and self.trainer.pid == reaped.pid:
            self.trainer.note_status(reaped.status)
        elif (understudy := self._understudy.trainer) and understudy.pid == reaped.pid:
            understudy.note_status(reaped.status)
            if self.trainer and reaped.status == -signal.SIGKILL:
                self.trainer.discount_oom_kill()

    def _note_lost(self, standby: Standby) -> None:
        for trainer in filter(None, (self.trainer, self._understudy.trainer)):
            trainer.lose_standby(standby)

    async def _watch_trainer(self) -> None:
        while True:
            await asyncio.sleep(1)
            if trainer := self.trainer:
                trainer.end_if_frozen()
                if (unreachable := await peers.unreachable_ranks(trainer)) != self._facts.unreachable_ranks:
                    self._note(unreachable_ranks=unreachable if trainer is self.trainer else ())

    async def _flush_logs(self) -> None:
        while True:
            await asyncio.sleep(2)
            if self.trainer:
                await asyncio.to_thread(self.trainer.log.flush)
