"""A newcomer's way to the stage that the others are in. It skips the stages that they have finished."""

import contextlib
from collections.abc import Iterator

from rerail.checkpoint.reader import SavedStage, SavedState
from rerail.checkpoint.stored import StoredCheckpoint
from rerail.errors import DamagedError
from rerail.exchange.healer import Healer
from rerail.messages import Ready
from rerail.outside.course import Course
from rerail.recovery.live_stage import LiveStage
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import Manifest
from rerail.session.identity import Session

_LOOK_SECONDS = 0.5


class Arrival:
    """The others may go on meanwhile, so it looks at the run directory again at each stage, and while it waits."""

    def __init__(self, session: Session, directory: RunDirectory, healer: Healer, course: Course) -> None:
        self._session, self._directory, self._healer, self._course = session, directory, healer, course
        self.stored: dict[int, StoredCheckpoint] = {}
        """The newest checkpoint of each stage."""
        self.live: LiveStage | None = None

    def manifests(self) -> dict[int, Manifest]:
        live = [self.live.manifest] if self.live else []
        return {manifest.stage: manifest for manifest in (*(stored.manifest for stored in self.stored.values()), *live)}

    def look(self) -> None:
        before = len(self.stored)
        with contextlib.suppress(DamagedError):  # it has been pruned since it was the newest
            if latest := self._directory.latest():
                self._find(latest, self._directory.manifest(latest).earlier)
        if len(self.stored) != before:
            self._course.reload()

    def _find(self, newest: CheckpointName | None, earlier: tuple[str, ...]) -> None:
        known = {stored.name for stored in self.stored.values()}
        for name in filter(None, (*map(CheckpointName.parse, earlier), newest)):
            if name not in known:
                stored = StoredCheckpoint(self._directory, name, self._session.folders.scratch())
                self.stored[stored.manifest.stage] = stored

    def is_behind(self, stage: int) -> bool:
        """Whether the others are known to be in a later stage, so that the record has all that led there."""
        return max(self.manifests(), default=0) > stage

    def wait(self, stage: int) -> Iterator[SavedStage]:
        """Until it is to be taken in, or the others have left the stage. Yields each new checkpoint within that."""
        session, orders = self._session, self._session.line.orders
        seen = None
        while session.is_understudy and not (self.is_behind(stage) or orders.is_assigned):
            if (stored := self.stored.get(stage)) and stored is not seen and not stored.manifest.finished:
                with contextlib.suppress(DamagedError), (seen := stored):
                    yield SavedStage(stored, 0, stored.manifest.workers)
            session.line.send(Ready())
            orders.wait_for_assignment_up_to(_LOOK_SECONDS)
            self.look()

    def stage(self, stage: int) -> SavedState | None:
        """A survivor's state if the others are in this stage, or else its checkpoint."""
        session = self._session
        if not (self.live or self.is_behind(stage)):
            self.live = LiveStage(self._healer.arrive())
            self._find(None, self.live.manifest.earlier)
            self._course.reload()
        if self.live and self.live.manifest.stage == stage:
            return self.live
        if stored := self.stored.get(stage):
            stored.verify()
            return SavedStage(stored, session.rank if self._course.knows_rank else 0, session.workers)
        return None

    def own_checkpoint(self, stage: int) -> SavedStage | None:
        """The newest of the live stage, which has this rank's own iterator. The others take none while they wait."""
        self.look()
        if not (stored := self.stored.get(stage)) or stored.manifest.workers != self._session.workers:
            return None
        self._directory.verify(stored.name)
        return SavedStage(stored, self._session.rank, self._session.workers)
