"""All ranks' snapshots of one moment, which every rank holds in memory."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf
from pydantic import TypeAdapter

from rerail.exchange import parcels
from rerail.exchange.group import Group
from rerail.feeds.rows import Shards
from rerail.private import iterators
from rerail.rundir.records import Manifest
from rerail.state.snapshot import RankRecord, Snapshot
from rerail.state.variable_set import VariableSet

_RECORD = TypeAdapter(RankRecord)


@dataclass(frozen=True)
class Backup:
    """What all ranks have alike is this rank's own, uncopied. The rest was gathered."""

    manifest: Manifest
    shared: dict[str, tf.Tensor]
    iterator: list[tf.Tensor] | bytes | None
    """Of an input that all ranks read alike."""
    ranks: list[np.ndarray]
    """Each rank's other state, packed. It names its large arrays by their digests."""
    arrays: dict[str, np.ndarray]
    """By digest."""
    next_shards: Shards | None
    """Those of the next batch."""

    @classmethod
    def gathered(
        cls, group: Group, manifest: Manifest, snapshot: Snapshot, next_shards: Shards | None, iterator: bytes | None
    ) -> Self:
        """Every rank must call this. A large array that all hold, as `EarlyStopping`'s best weights, stays here.

        `iterator` is the snapshot's, encoded, if this rank's input is its own.
        """
        digests = {name: _digest(array) for name, array in snapshot.arrays.items()}
        arrays = {digests[name]: array for name, array in snapshot.arrays.items()}
        own = {
            "record": json.dumps(dataclasses.replace(snapshot.record, architecture=None), default=vars),
            "variables": {name: np.asarray(it) for name, it in snapshot.own.items()},
            "arrays": digests,
            "iterator": iterator and np.frombuffer(iterator, "uint8"),
        }
        ranks, held = group.gather_packed(own), group.gather(list(arrays))
        if rare := set().union(*held) - set(arrays).intersection(*held):
            first_here = (rare & set(arrays)).difference(*held[: group.rank])
            for packed in group.gather_packed({it: arrays[it] for it in first_here}):
                arrays |= parcels.unpack(packed)
        return cls(manifest, snapshot.shared, None if iterator else snapshot.iterator, ranks, arrays, next_shards)

    def to_send(self) -> object:
        iterator = iterators.encode(self.iterator) if isinstance(self.iterator, list) else self.iterator
        return {
            "manifest": self.manifest.model_dump(mode="json"),
            "shared": {name: np.asarray(it) for name, it in self.shared.items()},
            "iterator": iterator and np.frombuffer(iterator, "uint8"),
            "ranks": self.ranks,
            "arrays": self.arrays,
            "next_shards": self.next_shards and [list(self.next_shards.rows), self.next_shards.uneven],
        }

    @classmethod
    def received(cls, sent: dict[str, Any]) -> Self:
        shared = {name: tf.convert_to_tensor(sent["shared"].pop(name)) for name in list(sent["shared"])}
        manifest = Manifest.model_validate(sent["manifest"])
        shards = sent["next_shards"] and Shards(tuple(sent["next_shards"][0]), sent["next_shards"][1])
        return cls(manifest, shared, _bytes(sent["iterator"]), sent["ranks"], sent["arrays"], shards)


class HeldStage:
    """One rank's view of a backup, as `SavedStage` is of a checkpoint."""

    resized = False

    def __init__(self, backup: Backup, rank: int) -> None:
        self._backup, self.manifest, self.next_shards = backup, backup.manifest, backup.next_shards
        self._own = parcels.unpack(backup.ranks[rank])
        self.record = _RECORD.validate_python(json.loads(self._own["record"]))

    def iterator(self) -> bytes | None:
        shared = self._backup.iterator
        return shared if isinstance(shared, bytes) else _bytes(self._own["iterator"])

    def arrays(self) -> dict[str, np.ndarray]:
        """Copies, since the script will change them."""
        return {name: self._backup.arrays[digest].copy() for name, digest in self._own["arrays"].items()}

    def snapshot(self, variables: VariableSet) -> Snapshot:
        own = {name: tf.constant(it) for name, it in self._own["variables"].items()}
        return Snapshot(self.record, self._backup.shared, own, self.arrays())

    def close(self) -> None:
        """Lets go of the backup's memory."""
        vars(self).pop("_backup", None)


def _digest(array: np.ndarray) -> str:
    return f"{hashlib.sha256(np.ravel(array).view('uint8').data).hexdigest()}-{array.dtype}{array.shape}"


def _bytes(array: np.ndarray | None) -> bytes | None:
    return None if array is None else array.tobytes()
