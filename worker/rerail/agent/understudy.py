"""The next session's trainer, started ahead. It has a port and a scratch folder of its own."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from rerail.agent.logs import Log
from rerail.agent.ports import Ports
from rerail.agent.standby import Standby
from rerail.agent.temporary import TemporaryFolders
from rerail.agent.trainer import Trainer
from rerail.messages import Launch
from rerail.protocol import Assignment, Settings, UnderstudyState
from rerail.rundir.stores import Store


class Understudy:
    """An agent's one place for an understudy."""

    def __init__(
        self, settings: Settings, scratch: Path, temporary: TemporaryFolders, changed: Callable[[], None]
    ) -> None:
        self._settings, self._scratch, self._temporary, self._changed = settings, scratch, temporary, changed
        self._ports = Ports() if settings.understudy else None
        self.trainer: Trainer | None = None

    @property
    def port(self) -> int:
        return self._ports.offered if self._ports else 0

    def state(self) -> UnderstudyState | None:
        if not (trainer := self.trainer):
            return None
        end = trainer.exit
        # One that only lost its peers has nothing to tell.
        failure = end and ("" if end.kind == "peer" else (end.message.strip() or end.kind).splitlines()[-1][:300])
        return UnderstudyState(
            group=trainer.launch.assignment.group(), ready=trainer.ready and not end, failure=failure
        )

    def _is_for(self, assignment: Assignment) -> bool:
        return self.trainer is not None and self.trainer.launch.assignment.group() == assignment.group()

    async def start(self, assignment: Assignment, standby: Standby, store: Store) -> None:
        if not self._ports or self._is_for(assignment):
            return
        self.dismiss()
        self._ports.spend()
        scratch, temporary = tempfile.mkdtemp(dir=self._scratch), self._temporary.make()
        launch = Launch(settings=self._settings, assignment=assignment, scratch=scratch, temporary=temporary)
        self.trainer = Trainer(launch, self._note_change, Log(store, assignment))
        await self.trainer.start(standby)

    def _note_change(self) -> None:
        if self.trainer and self.trainer.exit:
            self.trainer.kill()  # it would hold its memory until the next session
        self._changed()

    def take(self, assignment: Assignment) -> Trainer | None:
        """The understudy, if it belongs to this very group.

        Even a dead one: its peers have formed the group with it, and would not form it again with a new trainer.
        """
        if not self._is_for(assignment):
            self.dismiss()
        taken, self.trainer = self.trainer, None
        return taken

    def dismiss(self) -> None:
        trainer, self.trainer = self.trainer, None
        if trainer:
            trainer.stop()
            asyncio.get_running_loop().run_in_executor(None, trainer.clean_up)
            asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, trainer.launch.scratch, True)
