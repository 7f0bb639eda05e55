"""Writing a snapshot to the run directory, and committing all ranks' as a checkpoint. This runs beside training."""

import json
import tempfile
import time
from dataclasses import field
from pathlib import Path

import tensorflow as tf

from rerail.checkpoint import bundle, heap
from rerail.feeds.tfdata import iterators
from rerail.outside.course import Course
from rerail.rundir import outages, stores
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import shard_name
from rerail.rundir.records import FileRecord, Manifest
from rerail.session.identity import Session
from rerail.state.snapshot import Snapshot
from rerail.text import plain
from rerail.typed import Typed

WRITE_ERRORS = (OSError, tf.errors.OpError)


class Receipt(Typed):
    """What a rank tells rank 0 once its files are synced, or have failed."""

    files: dict[str, FileRecord] = field(default_factory=dict)
    index: bytes = b""
    """TensorFlow's index of this rank's shard of the model."""
    finite: bool = True
    cpu_seconds: float = 0
    """What the write took from training. Waiting for storage takes nothing."""
    store_seconds: float = 0
    met_outage: bool = False
    error: str | None = None
    scratch: str | None = None
    """The folder for temporary files, if the error came from there and not from the run directory."""


def write(
    directory: RunDirectory, session: Session, course: Course, manifest: Manifest, snapshot: Snapshot, seat: int
) -> Receipt:
    """TensorFlow writes to local scratch first: it renames files, never syncs them, and knows few kinds of storage."""
    started, uploading = time.thread_time(), None
    try:
        with session.folders.temporary() as scratch:
            finite = _write_locally(snapshot, seat, scratch)
            sources = {path.name: path for path in scratch.glob(f"worker-{seat}.*")}
            sources[shard_name(seat, manifest.workers)] = bundle.only_shard(scratch / "part")
            uploading = time.monotonic()
            files = _upload(directory, manifest, sources)
            course.push_files()
            store_seconds = time.monotonic() - uploading
            index = (scratch / "part.index").read_bytes()
    except WRITE_ERRORS as error:
        local = uploading is None or str(session.folders.scratch()) in str(error)
        return Receipt(error=plain(f"rank {session.rank}: {error}"), scratch=tempfile.gettempdir() if local else None)
    return Receipt(
        files=files,
        index=index,
        finite=finite,
        cpu_seconds=time.thread_time() - started,
        store_seconds=store_seconds,
        met_outage=outages.waited_since(uploading),
    )


def _write_locally(snapshot: Snapshot, rank: int, scratch: Path) -> bool:
    """Returns whether this rank's part of the model is finite."""
    own = {name: snapshot.variables[name] for name in snapshot.record.own}
    # Rank 0's own variables go into the model too, so that it is a whole checkpoint for TensorFlow alone.
    part = {name: value for name, value in snapshot.variables.items() if rank == 0 or name not in own}
    # No shard may be empty, or the merged index would number the shards differently.
    bundle.save(scratch / "part", part | {f"rerail/rank-{rank}": rank})
    bundle.save(scratch / f"worker-{rank}", own | snapshot.arrays | {"rerail/rank": rank})
    finite, large = snapshot.are_sound(part), heap.is_large(snapshot)
    for held in own, part, snapshot.variables:
        held.clear()  # while these are held, each update of a variable has to copy it
    if large:
        heap.trim()
    (scratch / f"worker-{rank}.json").write_text(json.dumps(snapshot.record, default=vars))
    if snapshot.iterator is not None:
        (scratch / f"worker-{rank}.iterator").write_bytes(iterators.encode(snapshot.iterator))
    return finite


def commit(directory: RunDirectory, session: Session, manifest: Manifest, receipts: list[Receipt]) -> Manifest:
    """On rank 0: writes the model's index and, last of all, the manifest, which it returns with its files."""
    files = {name: record for receipt in receipts for name, record in receipt.files.items()}
    with session.folders.temporary() as scratch:
        index = bundle.merge_indexes([receipt.index for receipt in receipts], scratch)
        files |= _upload(directory, manifest, {"model.index": index})
    whole = manifest.but(files=files, finite=all(receipt.finite for receipt in receipts))
    directory.commit(whole)
    return whole


def _upload(directory: RunDirectory, manifest: Manifest, sources: dict[str, Path]) -> dict[str, FileRecord]:
    return {name: stores.upload(directory.store, path, f"{manifest.name}/{name}") for name, path in sources.items()}
