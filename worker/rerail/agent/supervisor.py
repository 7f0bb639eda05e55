"""The agent's state, and what it does with each assignment."""

import asyncio
import contextlib
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from rerail.agent import temporary
from rerail.agent.forking import Standby
from rerail.agent.logs import Log
from rerail.agent.ports import Ports
from rerail.agent.trainers import Trainer
from rerail.agent.understudy import Understudy
from rerail.errors import RerailError, StorageAwayError
from rerail.protocol import AgentState, Assignment, Commit, Exit, Launch, Settings, session_number
from rerail.rundir import exports
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName

COUNTED = ("steps_done", "step_seconds", "input_seconds", "checkpoint_seconds", "checkpoint_failures")

_HANDOVER_OFFER_SECONDS = 2.0
_PROBE_AFTER_SECONDS = 3.0
_STORAGE_PATIENCE_SECONDS = 300.0


class StaleSessionError(Exception):
    pass


class Supervisor:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.settings, self._scratch = settings, scratch
        self.trainer: Trainer | None = None
        self.done = asyncio.Event()
        self._directory: RunDirectory | None = None
        self._standby: Standby | None = None
        self._understudy = Understudy(settings, scratch, self._changed)
        self._assignment: Assignment | None = None
        self._assigning = asyncio.Lock()
        self._ports = Ports()
        self._warm = asyncio.Event()
        self._change = asyncio.Event()
        self._untidy = asyncio.Event()
        self._sweeping = False
        self._own = AgentState()
        self._earlier: Counter[str] = Counter()
        self._earlier_commit: Commit | None = None

    def state(self) -> AgentState:
        known: dict[str, object] = {
            "warm": self._warm.is_set(),
            "port": self._ports.offered,
            "understudy_port": self._understudy.port,
            "understudy": self._understudy.state(),
            "tidy": not (self._untidy.is_set() or self._sweeping),
        }
        if self._assignment:
            known |= self._assignment.model_dump(include={"session", "rank", "order", "acknowledged"})
        if trainer := self.trainer:
            now = time.monotonic()
            known |= {
                name: getattr(trainer, name) for name in ("pid", "progress", "commit", "exit", "waiting", "stacks")
            }
            known |= {
                "notices": tuple(trainer.notices),
                "silent_seconds": now - trainer.progressed,
                "longest_silence": trainer.longest_silence,
                "exit_seconds": now - trainer.ended if trainer.exit else 0,
            }
        return self._own.model_copy(update=known)

    def total(self, name: str) -> float:
        """One of `COUNTED`, over all of this agent's trainers."""
        return self._earlier[name] + (float(getattr(self.trainer.progress, name)) if self.trainer else 0)

    def last_commit(self) -> Commit | None:
        return (self.trainer and self.trainer.commit) or self._earlier_commit

    async def wait_for_change(self, revision: int, seconds: float) -> None:
        if revision == self._own.revision:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._change.wait(), seconds)

    def _changed(self, **changes: object) -> None:
        self._own = self._own.model_copy(update={**changes, "revision": self._own.revision + 1})
        self._change.set()
        self._change = asyncio.Event()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [
                    group.create_task(job()) for job in (self._keep_standby, self._watch, self._keep_logs, self._tidy)
                ]
                await self.done.wait()
                for task in tasks:
                    task.cancel()
        finally:
            self._understudy.dismiss()
            if self.trainer:
                self.trainer.stop()
                self.trainer.log.flush()
                self.trainer.remove_temporary_files()

    async def assign(self, new: Assignment) -> None:
        async with self._assigning:
            old = self._assignment
            if new.understudy and new.order == "exit":
                self._understudy.dismiss()
                self._changed()
                return
            if old and new.session != old.session and session_number(new.session) <= session_number(old.session):
                raise StaleSessionError(f"session {new.session} is not newer than {old.session}")
            if new.understudy:
                await self._start_understudy(new)
                return
            if new.order == "exit":
                self.done.set()
                return
            if not old or new.session != old.session:
                await self._replace_trainer(new)
            elif new.rank == 0 and (new.acknowledged != old.acknowledged or new.order == "finish" != old.order):
                self._untidy.set()
            self._assignment = new
            if new.order in ("pause", "resize") and self.trainer:
                self.trainer.tell(new.order)
            self._changed()

    async def _start_understudy(self, assignment: Assignment) -> None:
        if self._assignment and assignment.session == self._assignment.session:
            raise StaleSessionError(f"session {assignment.session} has begun")
        if self._warm.is_set():
            assert self._standby
            assert self._directory
            await self._understudy.start(assignment, self._standby, self._directory.store)
            self._changed()

    async def _replace_trainer(self, assignment: Assignment) -> None:
        await self._warm.wait()
        assert self._standby
        assert self._directory
        old, understudy = self.trainer, self._understudy.take(assignment)
        home = old.launch.scratch if old else tempfile.mkdtemp(dir=self._scratch)
        if old:
            old.stop()
            # An understudy has its own copy of the script's files, and the old one would go stale.
            spent = home if understudy else Path(home, old.launch.assignment.session)
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, old.log.flush)
            loop.run_in_executor(None, old.remove_temporary_files)
            loop.run_in_executor(None, shutil.rmtree, spent, True)
        self._earlier = Counter({name: self.total(name) for name in COUNTED})
        self._earlier_commit = self.last_commit()
        self._ports.spend()
        # Together, so that no state shows one session with another's trainer.
        self._assignment = assignment
        self.trainer = understudy or Trainer(
            Launch(settings=self.settings, assignment=assignment, scratch=home, temporary=temporary.make()),
            self._changed,
            Log(self._directory.store, assignment),
        )
        self.trainer.log.begin(assignment)
        if understudy:
            understudy.promote(assignment)
        else:
            await self.trainer.start(self._standby)

    async def leave(self) -> None:
        """Answers SIGTERM: checkpoint now, train on if the controller is warming a replacement, then pause."""
        self._understudy.dismiss()
        self._changed(leaving=True)
        trainer = self.trainer
        if trainer and not trainer.exit:
            started = time.monotonic()
            trainer.tell("checkpoint")
            while not trainer.exit and trainer is self.trainer:
                handover = self._assignment and self._assignment.order == "handover"
                patience = (
                    self.settings.grace_seconds / 2 - self._save_seconds() if handover else _HANDOVER_OFFER_SECONDS
                )
                if time.monotonic() - started > min(patience, self.settings.grace_seconds / 2):
                    trainer.tell("pause")
                await self.wait_for_change(self._own.revision, 0.2)
            await asyncio.sleep(0.2)  # for the peers to read its last message, and the controller its last state
        self.done.set()

    def _save_seconds(self) -> float:
        commit = self.last_commit()
        return commit.seconds if commit else 0

    async def _keep_standby(self) -> None:
        try:
            newest = await self._wait_for_directory()
        except (RerailError, OSError) as error:
            self._changed(problem=str(error))
            return
        self._changed(newest_session=newest)
        cold_deaths = 0
        while True:
            self._standby = Standby(self.settings, self._trainer_ended)
            status = await self._standby.run(self._standby_ready)
            cold_deaths = 0 if self._warm.is_set() else cold_deaths + 1
            if cold_deaths >= (1 if status > 0 else 3):
                cause = (
                    "see the worker's log" if status > 0 else f"{signal.strsignal(-status)}, as with too little memory"
                )
                cause = "the import froze" if self._standby.frozen else cause
                self._changed(problem=f"TensorFlow and Keras cannot be imported: {cause}")
                return
            self._warm.clear()
            for trainer in filter(None, (self.trainer, self._understudy.trainer)):
                trainer.lose_standby(self._standby)
            self._changed()

    async def _wait_for_directory(self) -> int:
        """A pod that replaces another while the storage is away must not fail the job."""
        deadline = time.monotonic() + _STORAGE_PATIENCE_SECONDS
        while True:
            try:
                return await asyncio.to_thread(self._open_directory)
            except (StorageAwayError, OSError) as error:
                if time.monotonic() > deadline:
                    raise
                print(f"rerail: warning: {error}; trying again", file=sys.stderr, flush=True)
                await asyncio.sleep(2)

    def _open_directory(self) -> int:
        self._directory = RunDirectory.at(self.settings.directory)
        if self.settings.volume:
            self._directory.prepare(
                mend=f"let that user write to {self.settings.volume}, as by securityContext.fsGroup"
            )
        else:
            self._directory.prepare()
        return self._directory.newest_number()

    def _standby_ready(self) -> None:
        self._warm.set()
        self._changed()

    def _trainer_ended(self, pid: int, status: int) -> None:
        if self.trainer and self.trainer.pid == pid:
            self.trainer.note_status(status)
        elif (understudy := self._understudy.trainer) and understudy.pid == pid:
            understudy.note_status(status)
            if self.trainer and status == -signal.SIGKILL:
                self.trainer.discount_oom_kill()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(1)
            if not (trainer := self.trainer):
                continue
            trainer.check_pulse()
            unreachable: tuple[int, ...] = ()
            if trainer.progress.activity != "script" and time.monotonic() - trainer.progressed > _PROBE_AFTER_SECONDS:
                answers = await asyncio.gather(*map(_answers, trainer.launch.assignment.agents))
                unreachable = tuple(rank for rank, answered in enumerate(answers) if not answered)
            if unreachable != self._own.unreachable_ranks:
                self._changed(unreachable_ranks=unreachable if trainer is self.trainer else ())

    async def _keep_logs(self) -> None:
        while True:
            await asyncio.sleep(2)
            if self.trainer:
                await asyncio.to_thread(self.trainer.log.flush)

    async def _tidy(self) -> None:
        while await self._untidy.wait():
            self._untidy.clear()
            self._sweeping = True
            try:
                await asyncio.to_thread(self._sweep)
            except OSError as error:  # so the job is not done, and another session exports again
                assert self.trainer
                self.trainer.exit = Exit(kind="raised", message=f"could not write {self._directory}/export: {error}")
            self._sweeping = False
            if self.trainer and self.trainer.exit:
                self._changed()

    def _sweep(self) -> None:
        assignment, ended = self._assignment, self.trainer and self.trainer.exit
        assert assignment
        assert self._directory
        name = CheckpointName.parse(assignment.acknowledged)
        if name and name.session == assignment.session:
            try:
                self._directory.prune(name, self.settings.retention)
            except (OSError, RerailError) as error:
                print(f"rerail: warning: could not prune {self._directory}: {error}", file=sys.stderr, flush=True)
        if assignment.order == "finish" and self.trainer and ended and ended.kind == "finished":
            problem = exports.publish(self._directory, assignment.session)
            self.trainer.exit = ended.model_copy(update={"message": problem})


async def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host.strip("[]"), int(port)), 2)
    except (OSError, TimeoutError):
        return False
    writer.close()
    return True
