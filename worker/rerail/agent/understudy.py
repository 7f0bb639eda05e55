"""A trainer of the next session, started ahead. It has a scratch folder of its own."""

import asyncio
import time
from collections.abc import Callable

import psutil

from rerail.agent.launches import Launches
from rerail.agent.logs import Log
from rerail.agent.standby import Standby
from rerail.agent.trainer import Trainer
from rerail.protocol import Assignment, Settings, UnderstudyState
from rerail.rundir.stores import Store

_END_SECONDS = 5


class Understudy:
    """An agent's one place for an understudy, which listens on the ports that are offered for the next session."""

    def __init__(self, settings: Settings, launches: Launches, changed: Callable[[], None]) -> None:
        self._settings, self._launches, self._changed = settings, launches, changed
        self.trainer: Trainer | None = None
        self._dismissed: int | None = None

    def state(self) -> UnderstudyState | None:
        if not (trainer := self.trainer):
            return None
        end, ready = trainer.exit, trainer.ready
        return UnderstudyState(
            group=trainer.launch.assignment.group(),
            ready=bool(ready and not end),
            failure=(end.message.strip() or end.kind).splitlines()[-1][:300] if end else None,
            killed=bool(end and end.kind in ("killed", "frozen")),
            waits_at=ready.waits_at if ready else None,
        )

    def _is_for(self, assignment: Assignment) -> bool:
        """Whether the understudy was started for this address and number of workers, and for this rank or any."""
        if not self.trainer:
            return False
        own = self.trainer.launch.assignment
        return own.group() == assignment.but(ranked=own.ranked).group()

    async def start(self, assignment: Assignment, standby: Standby, store: Store) -> None:
        is_there = self.trainer and self.trainer.launch.assignment.group() == assignment.group()
        if is_there or not (self._settings.understudy or assignment.ranked):
            return
        await self._free_ports()
        self.trainer = Trainer(self._launches.new(assignment), self._note_change, Log(store, assignment))
        await self.trainer.start(standby)

    def _note_change(self) -> None:
        if self.trainer and self.trainer.exit:
            self.trainer.kill()  # it would hold its memory until the next session
        self._changed()

    async def take(self, assignment: Assignment) -> Trainer | None:
        """The understudy, if it can serve. One of several workers can only be a healing's newcomer."""
        fits = self._is_for(assignment) and (assignment.survivors or len(assignment.peers) == 1)
        if not (fits and self.trainer and not self.trainer.exit):
            await self._free_ports()
        taken, self.trainer = self.trainer, None
        return taken

    async def _free_ports(self) -> None:
        self.dismiss()
        deadline = time.monotonic() + _END_SECONDS
        while self._dismissed and psutil.pid_exists(self._dismissed) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._dismissed = None

    def dismiss(self) -> None:
        trainer, self.trainer = self.trainer, None
        if trainer:
            self._dismissed = trainer.pid
            trainer.discard()
