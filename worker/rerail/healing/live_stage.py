"""The state that a survivor hands to a newcomer, at the start of a step."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rerail import typed
from rerail.aliases import NestSpec
from rerail.checkpoint.reader import match
from rerail.feeds import turns
from rerail.feeds.rows import Batch, Shards
from rerail.feeds.tfdata import iterators
from rerail.rundir.records import Manifest
from rerail.state.snapshot import RankRecord, Snapshot
from rerail.state.variable_set import VariableSet


def parcel(manifest: Manifest, snapshot: Snapshot, batch: Batch) -> dict[str, object]:
    """`batch` is the step's, which the snapshot's input has already read. Where it is all ranks', it is sent along."""
    iterator = None if batch.shards or snapshot.iterator is None else iterators.encode(snapshot.iterator)
    return {
        "manifest": manifest.to_data(),
        "record": json.dumps(dataclasses.replace(snapshot.record, architecture=None), default=vars),
        "variables": {name: np.asarray(value) for name, value in (snapshot.shared | snapshot.own).items()},
        "arrays": snapshot.arrays,
        "iterator": iterator and np.frombuffer(iterator, "uint8"),
        "batch": None if batch.shards else np.frombuffer(turns.encode_whole(batch), "uint8"),
        "shards": batch.shards,
    }


class LiveStage:
    """A newcomer's view of that, as `SavedStage` is of a checkpoint."""

    resized = False

    def __init__(self, sent: Mapping[str, Any]) -> None:
        self.manifest = typed.read(Manifest, sent["manifest"])
        self.record = typed.read(RankRecord, json.loads(sent["record"]))
        self.shards = sent["shards"] and Shards(tuple(sent["shards"][0]), sent["shards"][1])
        self.of_first: np.ndarray = sent["of first"]
        """The state of the callbacks that only rank 0 runs, as it has last shared it."""
        self.disks: list[Any] = sent["disks"]
        self._sent, self._variables = sent, sent["variables"]

    def iterator(self) -> bytes | None:
        return None if self._sent["iterator"] is None else bytes(self._sent["iterator"])

    def whole_batch(self, like: NestSpec) -> Batch:
        return turns.decode_whole(bytes(self._sent["batch"]), like)

    def arrays(self) -> dict[str, np.ndarray]:
        """Copies, since the script will change them."""
        return {name: array.copy() for name, array in self._sent["arrays"].items()}

    def names(self, variables: VariableSet) -> list[str]:
        """What the other ranks call these."""
        return match(self.record.variables, variables.specs(), "of the other workers")

    def snapshot(self, variables: VariableSet) -> Snapshot:
        for name, value in self._variables.items():
            self._variables[name] = tf.convert_to_tensor(value)  # one at a time, so that the memory does not double
        values = {
            entry.name: self._variables[name]
            for entry, name in zip(variables.entries, self.names(variables), strict=True)
        }
        return Snapshot(self.record, values, {}, self.arrays())

    def close(self) -> None:
        self._variables.clear()
        self._sent["arrays"].clear()
