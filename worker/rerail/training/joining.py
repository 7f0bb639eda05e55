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
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import SessionRecord
from rerail.trainer.session import Session
from rerail.training.group import Group


def join(session: Session, identity: str, code: str, directory: RunDirectory, group: Group) -> SessionRecord:
    settings = session.settings
    assert settings
    if group.rank == 0:
        record = _lead(session, identity, code, settings, directory, group)
        group.gather({"joined": identity})
    else:
        while "verify" in (proposal := group.gather(None)[0]):
            group.gather(_damage(directory, proposal["verify"], group))
        try:
            record = directory.session(proposal["joined"])
        except DamagedError:
            raise _not_shared(settings, group.rank) from None
        if record.session != identity:
            raise RuntimeError(f"session {identity} met rank 0 of session {record.session}")
    return record


def run_id_after(head: SessionRecord | None, session: Session) -> str:
    """A first session takes the controller's, so the id holds even if it dies before it has written anything."""
    return head.run_id if head else (session.assignment and session.assignment.run_id) or uuid.uuid4().hex


def _not_shared(settings: Settings, rank: int) -> RerailError:
    return RerailError(
        f"rank {rank} does not see the files that rank 0 wrote to {settings.volume or settings.directory}: "
        "all workers need the same storage, such as a ReadWriteMany claim"
    )


def _damage(directory: RunDirectory, text: str, group: Group) -> str | None:
    name = CheckpointName.parse(text)
    assert name
    try:
        manifest = directory.verify(name, part=group.rank, parts=group.workers)
        for earlier in filter(None, map(CheckpointName.parse, manifest.earlier)):
            directory.verify(earlier, part=group.rank, parts=group.workers)
    except DamagedError as error:
        return str(error)
    return None


def _lead(
    session: Session, identity: str, code: str, settings: Settings, directory: RunDirectory, group: Group
) -> SessionRecord:
    def verify(name: CheckpointName) -> None:
        directory.manifest(name)
        group.gather({"verify": str(name)})
        for rank, damage in enumerate(group.gather(_damage(directory, str(name), group))):
            if damage == f"{name}/manifest.json is missing":
                raise _not_shared(settings, rank)
            if damage:
                raise DamagedError(damage)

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
