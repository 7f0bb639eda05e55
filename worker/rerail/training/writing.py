"""Writing one rank's files of a checkpoint. This runs beside the training thread, on a snapshot."""

import base64
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rerail.private import iterators
from rerail.rundir import stores
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName, shard_name
from rerail.rundir.records import FileRecord, Manifest
from rerail.session import identity as session
from rerail.training import tensors

_RETRY_DELAYS = (0.1, 0.5, 2.0)
_ONE_SHARD = shard_name(0, 1).removeprefix("model")
T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    manifest: Manifest
    """Still without its files."""
    part: dict[str, Any]
    """This rank's share of the model's tensors."""
    own: dict[str, Any]
    record: dict[str, Any]
    iterator: Any

    @property
    def name(self) -> CheckpointName:
        return CheckpointName.of(self.manifest.step, self.manifest.session)


def _is_finite(array: np.ndarray) -> bool:
    """Without TensorFlow, whose first op of each kind takes tens of milliseconds, and without a temporary array."""
    return not array.size or bool(np.isfinite(array.min()) and np.isfinite(array.max()))


def _retrying(attempt: Callable[[], T]) -> T:
    for delay in _RETRY_DELAYS:
        try:
            return attempt()
        except OSError:
            time.sleep(delay)
    return attempt()


def write(directory: RunDirectory, snapshot: Snapshot, rank: int) -> dict[str, Any]:
    """Returns a receipt for rank 0, once the files are synced.

    TensorFlow writes to local scratch: it renames its files and never syncs them, and it knows few kinds of storage.
    """
    started, worker = time.thread_time(), f"worker-{rank}"
    with session.current().folders.temporary() as scratch:
        # No part may be empty, or the merged index would number the shards differently.
        tensors.save(scratch / "part", {**snapshot.part, f"rerail/rank-{rank}": rank})
        tensors.save(scratch / worker, {**snapshot.own, "rerail/rank": rank})
        finite = all(_is_finite(np.asarray(it)) for it in snapshot.part.values() if it.dtype.is_floating)
        snapshot.part.clear()  # or the next update would copy each variable for nothing
        (scratch / f"{worker}.json").write_text(json.dumps(snapshot.record))
        if snapshot.iterator is not None:
            (scratch / f"{worker}.iterator").write_bytes(iterators.encode(snapshot.iterator))
        sources = {path.name: path for path in scratch.glob(f"{worker}.*")}
        sources[shard_name(rank, snapshot.manifest.workers)] = scratch / f"part{_ONE_SHARD}"

        def upload() -> dict[str, FileRecord]:
            return {
                name: stores.upload(directory.store, path, f"{snapshot.name}/{name}") for name, path in sources.items()
            }

        files = _retrying(upload)
        _retrying(session.current().push_files)
        return {
            "files": {name: record.model_dump() for name, record in files.items()},
            "index": base64.b64encode((scratch / "part.index").read_bytes()).decode(),
            "finite": finite,
            "cost": time.thread_time() - started,  # waiting for storage takes nothing from training
        }


def commit(directory: RunDirectory, manifest: Manifest, receipts: list[dict[str, Any]]) -> Manifest:
    name = CheckpointName.of(manifest.step, manifest.session)
    files = {file: FileRecord(**record) for receipt in receipts for file, record in receipt["files"].items()}
    with session.current().folders.temporary() as scratch:
        index = scratch / "model.index"
        index.write_bytes(tensors.merge_indexes([base64.b64decode(it["index"]) for it in receipts], scratch))
        files[index.name] = _retrying(lambda: stores.upload(directory.store, index, f"{name}/{index.name}"))
    whole = manifest.model_copy(update={"files": files, "finite": all(receipt["finite"] for receipt in receipts)})
    _retrying(lambda: directory.commit(whole))
    return whole
