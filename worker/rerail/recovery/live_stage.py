"""The state that a survivor hands to a newcomer, at the start of a step."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rerail import typed
from rerail.checkpoint.reader import SavedState
from rerail.feeds import turns
from rerail.feeds.rows import Batch, Shards
from rerail.feeds.tfdata import iterators
from rerail.rundir.records import Manifest
from rerail.state.discovery import Entry
from rerail.state.snapshot import RankRecord, Snapshot


def parcel(manifest: Manifest, snapshot: Snapshot, batch: Batch) -> dict[str, object]:
    """`batch` is the step's, which the snapshot's input has already read. Where it is all ranks', it is sent along."""
    return {
        "manifest": manifest.to_data(),
        "record": dataclasses.replace(snapshot.record, architecture=None),
        "variables": snapshot.variables,
        "arrays": snapshot.arrays,
        "iterator": None if batch.shards or snapshot.iterator is None else iterators.encode(snapshot.iterator),
        "batch": None if batch.shards else turns.encode_whole(batch),
        "shards": batch.shards,
    }


class LiveStage(SavedState):
    """A newcomer's view of that."""

    origin = "of the other workers"

    def __init__(self, sent: Mapping[str, Any]) -> None:
        self.manifest = typed.read(Manifest, sent["manifest"])
        self.record = typed.read(RankRecord, sent["record"])
        self.shards = sent["shards"] and Shards(tuple(sent["shards"][0]), sent["shards"][1])
        self.batch: bytes = sent["batch"]
        """All rows of the step's batch, unless each rank reads `shards` of its own."""
        self.of_first: np.ndarray = sent["of first"]
        """The state of the callbacks that only rank 0 runs, as it has last shared it."""
        self.disks: list[Any] = sent["disks"]
        self._sent, self._variables = sent, sent["variables"]

    def iterator(self) -> bytes | None:
        return None if self._sent["iterator"] is None else bytes(self._sent["iterator"])

    def arrays(self) -> dict[str, np.ndarray]:
        """Copies, since the script will change them."""
        return {name: array.copy() for name, array in self._sent["arrays"].items()}

    def _values(self, entries: dict[str, Entry], in_fit: bool) -> dict[str, tf.Tensor]:
        for name, value in self._variables.items():
            self._variables[name] = tf.convert_to_tensor(value)  # one at a time, so that the memory does not double
        return {entry.name: self._variables[name] for name, entry in entries.items()}

    def close(self) -> None:
        self._variables.clear()
        self._sent["arrays"].clear()
