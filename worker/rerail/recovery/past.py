"""What the run had done before this process came: as its checkpoints tell, or as a survivor does."""

from collections.abc import Iterator, Sequence

from rerail.checkpoint import join
from rerail.checkpoint.reader import SavedStage, SavedState
from rerail.checkpoint.recorder import Recorder
from rerail.checkpoint.stored import StoredCheckpoint
from rerail.exchange.group import Group
from rerail.outside.course import Course
from rerail.protocol import session_number
from rerail.recovery.arrival import Arrival
from rerail.rundir.directory import RunDirectory
from rerail.rundir.records import Call, Manifest
from rerail.session.code_hash import code_hash
from rerail.session.identity import Session
from rerail.state import upgrades
from rerail.state.snapshot import RankRecord, VariableSpec


class Past:
    """After a restart the ranks agree on it once, in `join`. A newcomer follows it as an `Arrival`, since it grows."""

    def __init__(self, session: Session, group: Group, course: Course) -> None:
        self._session, self._group, self._course = session, group, course
        self.recorder: Recorder | None = None
        """Set by `join`, if there is a run directory."""
        self.recovers = False
        """Whether only a fault lies between the checkpoint and this session, and no edit or new start."""
        self.arrival: Arrival | None = None
        """A newcomer's, until it has taken its place."""
        self._agreed: dict[int, StoredCheckpoint] = {}
        self._code: str | None = None

    @property
    def directory(self) -> RunDirectory | None:
        return self.recorder.directory if self.recorder else None

    def note_code(self) -> None:
        """At the script's first call, so that the same modules count in every session."""
        if self._code is None and (self._group.alone or self._group.rank == 0):
            self._code = code_hash()

    def join(self) -> None:
        """Agrees with the other ranks, once, on the checkpoints to resume from. A newcomer only looks at those."""
        session, group = self._session, self._group
        if not group.alone:
            session.wait_until_begun()
        if self.directory or not session.settings.directory:
            return
        directory = RunDirectory.at(session.settings.directory)
        self.recorder = Recorder(session, directory, self._code or "")
        if group.healer and group.alone:
            head, _ = directory.head(before=session_number(session.id))
            if head and head.code != self._code:
                session.give_up("the script has been edited, or imports other files on this rank than on rank 0")
            self.arrival, self.recovers = Arrival(session, directory, group.healer, self._course), True
            return
        self._course.reload()
        joined = join.join(session, self.recorder, group)
        self._agreed = {stored.manifest.stage: stored for stored in joined.stages}
        session.run_id, self.recovers = joined.run_id, joined.recovers
        step = joined.stages[-1].name.step if joined.stages else 0
        if joined.stages and not session.assignment:
            session.announce("Resumed", f"resuming {directory} from step {step}", warning=False)
        session.line.report(resumed_step=step, step=step)

    def note_arrived(self) -> None:
        self.arrival = None

    def note_retry(self, stage: int, step: int) -> None:
        """An attempt that has trained on from the stage's checkpoint leaves the next one its own state instead."""
        if stage in self._agreed and self._agreed[stage].manifest.step < step:
            del self._agreed[stage]

    def manifests(self) -> dict[int, Manifest]:
        """Of the checkpoints that this session resumes from, by stage."""
        if self.arrival:
            return self.arrival.manifests()
        return {stage: stored.manifest for stage, stored in self._agreed.items()}

    def calls(self) -> Sequence[Call | None]:
        """By stage, as the newest checkpoint has them."""
        return manifests[max(manifests)].calls if (manifests := self.manifests()) else ()

    def look_at_calls(self) -> Sequence[Call | None]:
        """`calls`, for a process that has not joined."""
        if self.arrival:
            self.arrival.look()
            return self.calls()
        directory = RunDirectory.at(self._session.settings.directory)
        return upgrades.manifest(directory.manifest(name)).calls if (name := directory.latest()) else ()

    def newest_record(self) -> RankRecord | None:
        return self._agreed[max(self._agreed)].record() if self._agreed else None

    def skipped_variables(self, stage: int) -> list[VariableSpec] | None:
        """The stage's, if it has finished and a later one has a checkpoint. Otherwise None."""
        manifests = self.manifests()
        if not (stage in manifests and manifests[stage].finished and max(manifests) > stage):
            return None
        return (self.arrival.stored if self.arrival else self._agreed)[stage].record().variables

    def while_waiting(self, stage: int) -> Iterator[SavedStage]:
        """Holds a newcomer until it is to be taken in, and meanwhile gives each new checkpoint of the stage."""
        return self.arrival.wait(stage) if self.arrival else iter(())

    def saved(self, stage: int) -> SavedState | None:
        """What the stage goes on from, if it is not new."""
        if self.arrival:
            return self.arrival.stage(stage)
        stored = self._agreed.get(stage)
        return SavedStage(stored, self._group.rank, self._group.size) if stored else None
