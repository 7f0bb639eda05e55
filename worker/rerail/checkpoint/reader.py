"""Reading a rank's snapshot."""

import abc
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from rerail.checkpoint import bundle
from rerail.checkpoint.stored import StoredCheckpoint
from rerail.errors import RerailError
from rerail.rundir.records import Manifest
from rerail.state import upgrades
from rerail.state.discovery import Entry, having
from rerail.state.snapshot import RankRecord, Snapshot, VariableSpec
from rerail.state.variable_set import VariableSet


class SavedState(abc.ABC):
    """The state that a stage goes on from, whether a checkpoint or a survivor gives it."""

    manifest: Manifest
    record: RankRecord
    origin: str
    """Follows the word "checkpoint" in errors."""
    resized = False

    def names(self, variables: VariableSet) -> list[str]:
        """What these were called when they were saved."""
        return match(self.record.variables, variables.specs(), self.origin)

    def snapshot(self, variables: VariableSet) -> Snapshot:
        """With every variable, under the name that it has now."""
        values = self._values(dict(zip(self.names(variables), variables.entries, strict=True)), variables.in_fit)
        return Snapshot(self.record, values, self.arrays(), finished=self.manifest.finished)

    @abc.abstractmethod
    def _values(self, entries: dict[str, Entry], in_fit: bool) -> dict[str, tf.Tensor]:
        """`entries` are by their saved names, and the result by their present ones."""

    @abc.abstractmethod
    def iterator(self) -> bytes | None: ...

    @abc.abstractmethod
    def arrays(self) -> dict[str, np.ndarray]: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class SavedStage(SavedState):
    """One rank's view of a stage's checkpoint. After a change in the number of workers, each has rank 0's state."""

    def __init__(self, stored: StoredCheckpoint, rank: int, workers: int) -> None:
        self.stored, self.manifest, self.origin = stored, stored.manifest, str(stored.name)
        self.resized = stored.manifest.workers != workers
        self._rank, self._stored_rank = rank, 0 if self.resized else rank
        self.record = stored.record(self._stored_rank)

    def iterator(self) -> bytes | None:
        return self.stored.iterator(self._stored_rank)

    def arrays(self) -> dict[str, np.ndarray]:
        return self.stored.arrays(self._stored_rank)

    def close(self) -> None:
        self.stored.close()

    def _values(self, entries: dict[str, Entry], in_fit: bool) -> dict[str, tf.Tensor]:
        unshared = set(self.record.own)
        own_entries = {name: entry for name, entry in entries.items() if name in unshared}
        shared = self._load("model", {name: entry for name, entry in entries.items() if name not in unshared})
        own = self._load(f"worker-{self._stored_rank}", own_entries)
        if in_fit:
            first = functools.partial(self._load, "worker-0")
            own |= upgrades.variables_of_fit(self.record, own_entries, self.manifest.workers, first, self._pooled)
        if self.resized:
            own |= self._pooled(having(own_entries, "metric"), self._rank == 0)
        return shared | own

    def _load(self, part: str, entries: dict[str, Entry]) -> dict[str, tf.Tensor]:
        """`entries` are by their stored names."""
        values = bundle.load(self.stored.prefix(part), {name: entry.variable.dtype for name, entry in entries.items()})
        return {entry.name: value for entry, value in zip(entries.values(), values, strict=True)}

    def _pooled(self, entries: dict[str, Entry], weight: float) -> dict[str, tf.Tensor]:
        """The sums over the stored ranks, times a weight."""
        ranks = [self._load(f"worker-{rank}", entries) for rank in range(self.manifest.workers if entries else 0)]
        pooled = {}
        for name, variable, *_ in entries.values():
            total = np.sum([of_rank[name] for of_rank in ranks], axis=0, dtype="float64") * weight
            pooled[name] = tf.constant(total.astype(variable.dtype.as_numpy_dtype))
        return pooled


def match(saved: Sequence[VariableSpec], wanted: Sequence[VariableSpec], checkpoint: str) -> list[str]:
    """The stored name of each wanted variable.

    Keras numbers unnamed layers through the whole process, so where names differ the order decides.
    """
    stored, needed = ({spec.name: f"{spec.dtype}{spec.shape}" for spec in specs} for specs in (saved, wanted))
    if stored == needed:
        return list(needed)
    if list(stored.values()) == list(needed.values()):
        return list(stored)
    differences = [
        f"{name}: {needed.get(name, 'nothing')} now, {stored.get(name, 'nothing')} saved"
        for name in {**needed, **stored}
        if stored.get(name) != needed.get(name)
    ]
    more = f"; and {len(differences) - 8} more" if len(differences) > 8 else ""
    raise RerailError(
        f"the model no longer fits checkpoint {checkpoint} ({'; '.join(differences[:8])}{more}): "
        "undo the edit, or start again with `rerail run --fresh` or another directory"
    )
