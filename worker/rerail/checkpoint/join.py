"""A session's first agreement: the checkpoint that it resumes from.

Rank 0 proposes the newest, each rank verifies a part, and all fall back to an older one if any finds damage.
"""

import contextlib
from dataclasses import dataclass

from rerail.checkpoint.recorder import Recorder
from rerail.checkpoint.stored import StoredCheckpoint
from rerail.errors import DamagedError, MissingError, RerailError
from rerail.exchange.group import Group
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import SessionRecord
from rerail.session.identity import Session
from rerail.typed import Typed


@dataclass(frozen=True)
class Joined:
    """What the ranks have agreed on."""

    run_id: str
    recovers: bool
    """Whether the same job, script and arguments have written the checkpoint, so that only a fault lies between."""
    stages: list[StoredCheckpoint]
    """The checkpoint to resume from, after the last of each earlier stage. Empty in a new run."""


class _Verdict(Typed):
    """One rank's answer to a proposal."""

    damage: str | None = None
    unseen: bool = False
    """The manifest that rank 0 has just read is not there."""


def join(session: Session, recorder: Recorder, group: Group) -> Joined:
    """Rank 0 also writes the session's record."""
    directory = recorder.directory
    verifier = _Verifier(session, directory, group)
    if group.rank == 0:
        record = recorder.record(verifier.propose)
        word = group.from_rank_zero({"joined": session.id, "recovers": _recovers(directory, record)})
    else:
        while "verify" in (word := group.from_rank_zero(None)):
            verifier.verify_with_all(word["verify"])
        try:
            record = directory.session(word["joined"])
        except DamagedError:
            raise _not_shared(session, group.rank) from None
        if record.session != session.id:
            raise RuntimeError(f"session {session.id} met rank 0 of session {record.session}")
        if record.seed != session.seeding.seed:
            raise RuntimeError(f"rank {group.rank} has not seen the session whose seed rank 0 goes on with")
    return Joined(record.run_id, word["recovers"], verifier.stages if record.ancestors else [])


def _recovers(directory: RunDirectory, now: SessionRecord) -> bool:
    with contextlib.suppress(DamagedError, IndexError):
        before = directory.session(now.ancestors[0].session)
        return bool(now.job) and (before.job, before.code, before.args) == (now.job, now.code, now.args)
    return False


class _Verifier:
    """Checks this rank's part of a checkpoint, and of the earlier stages' that a resume from it needs."""

    def __init__(self, session: Session, directory: RunDirectory, group: Group) -> None:
        self._session, self._directory, self._group = session, directory, group
        self.stages: list[StoredCheckpoint] = []

    def propose(self, name: CheckpointName) -> None:
        """On rank 0. Raises `DamagedError` if any rank finds damage."""
        self._directory.manifest(name)
        verdicts = self.verify_with_all(self._group.from_rank_zero({"verify": str(name)})["verify"])
        if unseen := [rank for rank, verdict in enumerate(verdicts) if verdict.unseen]:
            raise _not_shared(self._session, unseen[0])
        if damage := list(dict.fromkeys(verdict.damage for verdict in verdicts if verdict.damage)):
            raise DamagedError(", and ".join(damage[:3]))

    def verify_with_all(self, proposed: str) -> list[_Verdict]:
        name = CheckpointName.parse(proposed)
        assert name
        return self._group.gather_records(self._verdict(name))

    def _verdict(self, latest: CheckpointName) -> _Verdict:
        for stored in self.stages:
            stored.close()
        self.stages, manifest = [], None
        try:
            manifest = self._directory.manifest(latest)
            for name in (*filter(None, map(CheckpointName.parse, manifest.earlier)), latest):
                self.stages.append(stored := StoredCheckpoint(self._directory, name, self._session.folders.scratch()))
                stored.verify(part=self._group.rank, parts=self._group.workers)
                if name != latest:
                    stored.close()  # or a run of many stages would need room for a download of each
        except DamagedError as error:
            return _Verdict(damage=str(error), unseen=not manifest and isinstance(error, MissingError))
        return _Verdict()


def _not_shared(session: Session, rank: int) -> RerailError:
    settings = session.settings
    return RerailError(
        f"rank {rank} does not see the files that rank 0 wrote to {settings.volume or settings.directory}: "
        "all workers need the same storage, such as a ReadWriteMany claim"
    )
