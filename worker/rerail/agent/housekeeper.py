"""An agent's work in the run directory: opening it and, on rank 0, pruning checkpoints and publishing the export."""

import asyncio
import contextlib

from rerail.agent.changes import Changes
from rerail.agent.trainer import Trainer
from rerail.errors import RerailError
from rerail.protocol import Assignment, Exit, Settings
from rerail.rundir import exports, outages
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.text import warn

_MEND = (
    "let that user write to {}. A block volume takes the template's securityContext.fsGroup. On NFS that seldom "
    "works, so there set runAsUser or supplementalGroups to the export's owner or group"
)


class Housekeeper:
    """Does its I/O in a thread, so that slow storage never holds the agent up."""

    def __init__(self, settings: Settings, changes: Changes) -> None:
        self._settings, self._changes = settings, changes
        self._directory: RunDirectory | None = None
        self._wanted: tuple[Assignment, Trainer] | None = None
        """The newest request, until it has been carried out."""
        self._wake = asyncio.Event()

    @property
    def directory(self) -> RunDirectory:
        assert self._directory
        return self._directory

    @property
    def idle(self) -> bool:
        return not self._wanted

    async def open(self) -> int:
        """Returns the highest session number in the run directory."""
        outages.be_patient()
        return await asyncio.to_thread(self._open)

    def _open(self) -> int:
        directory = self._directory = RunDirectory.at(self._settings.directory)
        if volume := self._settings.volume:
            directory.prepare(mend=_MEND.format(volume))
        else:
            directory.prepare()
        return directory.newest_number()

    def request(self, assignment: Assignment, trainer: Trainer) -> None:
        """Prunes up to the acknowledged commit soon, and publishes the export if the order is to finish."""
        self._wanted = assignment, trainer
        self._wake.set()

    async def run(self) -> None:
        try:
            while await self._wake.wait():
                self._wake.clear()
                assert self._wanted
                assignment, trainer = begun = self._wanted
                await asyncio.to_thread(self._prune, assignment)
                if assignment.order == "finish" and trainer.exit and trainer.exit.kind == "finished":
                    trainer.revise_exit(await asyncio.to_thread(self._publish, trainer.exit))
                if self._wanted is begun:
                    self._wanted = None
                if trainer.exit:
                    self._changes.note()
        finally:
            outages.stop_waiting()  # or the agent could not end before its threads

    def _prune(self, assignment: Assignment) -> None:
        name = CheckpointName.parse(assignment.acknowledged)
        if name and name.session == assignment.session:
            try:
                with contextlib.nullcontext() if assignment.order == "finish" else outages.briefly():
                    self.directory.prune(name, self._settings.retention)
            except (OSError, RerailError) as error:
                warn(f"could not prune {self.directory}: {error}")

    def _publish(self, finished: Exit) -> Exit:
        try:
            problem = exports.publish(self.directory, finished.export, self._settings.job)
            return finished.but(message=problem)
        except OSError as error:  # so the job is not done, and another session exports again
            return Exit(kind="raised", message=f"could not write {self.directory}/export: {error}")
