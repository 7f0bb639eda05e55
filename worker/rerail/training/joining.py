"""A session's first agreement: where it resumes from. Rank 0 proposes, each rank verifies its part, and all vote."""

import hashlib
import os
import sys
import time
import uuid
from pathlib import Path

import keras
import tensorflow as tf

from rerail.errors import DamagedError, RerailError
from rerail.protocol import Settings, session_number
from rerail.rundir import resuming
from rerail.rundir.directory import POINTER, RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import SessionRecord
from rerail.session.identity import Session
from rerail.training.group import Group
from rerail.training.stored import StoredCheckpoint


def join(
    session: Session, identity: str, code: str, directory: RunDirectory, group: Group
) -> tuple[SessionRecord, list[StoredCheckpoint]]:
    """Returns this session's record, and the checkpoint of each stage up to the one that it resumes."""
    settings = session.settings
    assert settings
    verifier = _Verifier(directory, group, session.folders.scratch())
    if group.rank == 0:
        record = _lead(session, identity, code, settings, directory, group, verifier)
        group.gather({"joined": identity})
    else:
        while "verify" in (proposal := group.gather(None)[0]):
            group.gather(verifier.damage(proposal["verify"]))
        try:
            record = directory.session(proposal["joined"])
        except DamagedError:
            raise _not_shared(settings, group.rank) from None
        if record.session != identity:
            raise RuntimeError(f"session {identity} met rank 0 of session {record.session}")
    return record, verifier.stages if record.ancestors else []


def run_id_after(head: SessionRecord | None, session: Session) -> str:
    """A first session takes the controller's, so the id holds even if it dies before it has written anything."""
    return head.run_id if head else (session.assignment and session.assignment.run_id) or uuid.uuid4().hex


def _not_shared(settings: Settings, rank: int) -> RerailError:
    return RerailError(
        f"rank {rank} does not see the files that rank 0 wrote to {settings.volume or settings.directory}: "
        "all workers need the same storage, such as a ReadWriteMany claim"
    )


class _Verifier:
    """Checks this rank's share of a checkpoint, and of the earlier stages' that it needs."""

    def __init__(self, directory: RunDirectory, group: Group, scratch: Path | None) -> None:
        self._directory, self._share, self._scratch = directory, {"part": group.rank, "parts": group.workers}, scratch
        self.stages: list[StoredCheckpoint] = []

    def damage(self, proposed: str) -> str | None:
        for stored in self.stages:
            stored.close()
        self.stages = []
        try:
            latest = CheckpointName.parse(proposed)
            assert latest
            for name in (*filter(None, map(CheckpointName.parse, self._directory.manifest(latest).earlier)), latest):
                self._directory.verify(name, **self._share)
                self.stages.append(stored := StoredCheckpoint(self._directory, name, self._scratch))
                stored.read_every_tensor(**self._share)
                if name != latest:
                    stored.close()  # or a run of many stages would need room for a download of each
        except DamagedError as error:
            return str(error)
        return None


def _lead(
    session: Session,
    identity: str,
    code: str,
    settings: Settings,
    directory: RunDirectory,
    group: Group,
    verifier: _Verifier,
) -> SessionRecord:
    def verify(name: CheckpointName) -> None:
        directory.manifest(name)
        group.gather({"verify": str(name)})
        found = group.gather(verifier.damage(str(name)))
        if (unseen := f"{name}/manifest.json is missing") in found:
            raise _not_shared(settings, found.index(unseen))
        if any(found):
            raise DamagedError(", and ".join(list(dict.fromkeys(filter(None, found)))[:3]))

    number = session_number(identity)
    acknowledged = CheckpointName.parse(session.assignment.acknowledged if session.assignment else None)
    origin = resuming.choose(directory, number=number, acknowledged=acknowledged, verify=verify)
    head = origin.head
    record = SessionRecord(
        session=identity,
        run_id=run_id_after(head, session),
        created=time.time(),
        root=head.root if head else number,
        ancestors=origin.ancestors,
        workers=group.workers,
        seed=settings.seed,
        threads=tf.config.threading.get_intra_op_parallelism_threads() or None,
        args=tuple(sys.argv[1:]),
        code=code,
        versions={"tensorflow": tf.__version__, "keras": keras.__version__},
    )
    directory.write_session(record)

    for damage in origin.damage:
        session.announce(
            "CheckpointDamaged", f"{damage}: falling back to step {origin.checkpoint.step if origin.checkpoint else 0}"
        )
    if not head and not directory.owns_pointer():
        message = f"{directory}/{POINTER} is not rerail's and stays, so tf.train.latest_checkpoint will miss this run"
        session.announce("NameTaken", message)
    if head and origin.checkpoint:
        for field, words in _EDITS.items():
            old, new = getattr(head, field), getattr(record, field)
            if old not in (None, {}) and old != new:
                session.announce("Edited", f"resuming with {words.format(old=old, new=new)}")
    return record


_EDITS = {
    "code": "changed code",
    "args": "the arguments {new}, not {old}",
    "seed": "seed {new}, not {old}",
    "workers": "{new} workers, not {old}: the batches stay the same, the last bits do not",
    "versions": "{new}, not {old}: the last bits may differ",
}


def code_hash() -> str:
    """Of the script and the modules that it has imported from its own folder."""
    main = getattr(sys.modules["__main__"], "__file__", None)
    if not main:
        return ""
    folder = os.path.dirname(os.path.realpath(main)) + os.sep
    paths = {
        os.path.realpath(main),
        *(vars(it).get("__file__") for it in list(sys.modules.values()) if hasattr(it, "__dict__")),
    }
    digest = hashlib.sha256()
    for path in sorted(it for it in paths if isinstance(it, str) and it.startswith(folder) and "-packages" not in it):
        if os.path.isfile(path):
            digest.update(Path(path).read_bytes())
    return digest.hexdigest()[:16]
