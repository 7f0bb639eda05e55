"""An agent's work in the run directory: opening it and, on rank 0, pruning checkpoints and publishing the export."""

import asyncio
import sys

import tenacity

from rerail.agent.changes import Changes
from rerail.agent.trainer import Trainer
from rerail.errors import RerailError, StorageAwayError
from rerail.protocol import Assignment, Exit, Settings
from rerail.rundir import exports
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName

_STORAGE_PATIENCE_SECONDS = 300.0


def _warn(message: str) -> None:
    print(f"rerail: warning: {message}", file=sys.stderr, flush=True)


class Housekeeper:
    """Does its I/O in a thread, so that slow storage never holds the agent up."""

    def __init__(self, settings: Settings, changes: Changes) -> None:
        self._settings, self._changes = settings, changes
        self._directory: RunDirectory | None = None
        self._wanted: tuple[Assignment, Trainer] | None = None
        self._wake = asyncio.Event()
        self._busy = False

    @property
    def directory(self) -> RunDirectory:
        assert self._directory
        return self._directory

    @property
    def idle(self) -> bool:
        return not (self._wanted or self._busy)

    # A pod that replaces another while the storage is away must not fail the job.
    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((StorageAwayError, OSError)),
        wait=tenacity.wait_fixed(2),
        stop=tenacity.stop_after_delay(_STORAGE_PATIENCE_SECONDS),
        before_sleep=lambda attempt: _warn(f"{attempt.outcome and attempt.outcome.exception()}; trying again"),
        reraise=True,
    )
    async def open(self) -> int:
        """Returns the highest session number in the run directory."""
        return await asyncio.to_thread(self._open)

    def _open(self) -> int:
        directory = self._directory = RunDirectory.at(self._settings.directory)
        if volume := self._settings.volume:
            directory.prepare(mend=f"let that user write to {volume}, as by securityContext.fsGroup")
        else:
            directory.prepare()
        return directory.newest_number()

    def request(self, assignment: Assignment, trainer: Trainer) -> None:
        """Prunes up to the acknowledged commit soon, and publishes the export if the order is to finish."""
        self._wanted = assignment, trainer
        self._wake.set()

    async def run(self) -> None:
        while await self._wake.wait():
            self._wake.clear()
            assert self._wanted
            (assignment, trainer), self._wanted, self._busy = self._wanted, None, True
            await asyncio.to_thread(self._prune, assignment)
            if assignment.order == "finish" and trainer.exit and trainer.exit.kind == "finished":
                trainer.revise_exit(await asyncio.to_thread(self._publish, assignment.session, trainer.exit))
            self._busy = False
            if trainer.exit:
                self._changes.note()

    def _prune(self, assignment: Assignment) -> None:
        name = CheckpointName.parse(assignment.acknowledged)
        if name and name.session == assignment.session:
            try:
                self.directory.prune(name, self._settings.retention)
            except (OSError, RerailError) as error:
                _warn(f"could not prune {self.directory}: {error}")

    def _publish(self, session: str, finished: Exit) -> Exit:
        try:
            return finished.model_copy(update={"message": exports.publish(self.directory, session)})
        except OSError as error:  # so the job is not done, and another session exports again
            return Exit(kind="raised", message=f"could not write {self.directory}/export: {error}")
