"""Reading one rank's view of a checkpoint."""

from typing import Any

import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.training import tensors, values
from rerail.training.group import Group
from rerail.training.state import State
from rerail.training.stored import StoredCheckpoint


class Saved:
    """After a change in the number of workers, every rank starts from rank 0's own state."""

    def __init__(self, stored: StoredCheckpoint, group: Group) -> None:
        self.name, self.manifest, self._stored, self._group = stored.name, stored.manifest, stored, group
        self.resized = self.manifest.workers != group.workers
        self._rank = 0 if self.resized else group.rank
        self._worker = f"worker-{self._rank}"
        self.record = stored.record(self._rank)

    def close(self) -> None:
        self._stored.close()

    def iterator(self) -> bytes | None:
        return self._stored.iterator(self._rank)

    def value(self, key: str) -> Any:
        def load(name: str, dtype: str) -> np.ndarray:
            return np.array(tensors.load(self._stored.prefix(self._worker), [name], [tf.as_dtype(dtype)])[0])

        return values.decode(self.record[key], load)

    def restore(self, state: State) -> None:
        names = match(self.record["variables"], [entry.describe() for entry in state.entries], str(self.name))
        stored = dict(zip(names, state.entries, strict=True))
        own = set(self.record["own"])
        for prefix, chosen in (
            ("model", [it for it in stored if it not in own]),
            (self._worker, [it for it in stored if it in own]),
        ):
            targets = [stored[name].variable for name in chosen]
            tensors.assign(targets, tensors.load(self._stored.prefix(prefix), chosen, [it.dtype for it in targets]))
        if self.resized:
            self._pool({name: entry for name, entry in stored.items() if name in own})
            state.spread_seeds()

    def _pool(self, stored: dict[str, Any]) -> None:
        """Averages the old ranks' statistics, and gives the sum of their metrics to rank 0."""
        for role, weight in (("statistic", 1 / self.manifest.workers), ("metric", self._group.rank == 0)):
            names = [name for name, entry in stored.items() if entry.role == role]
            targets = [stored[name].variable for name in names]
            dtypes = [it.dtype for it in targets]
            ranks = [
                tensors.load(self._stored.prefix(f"worker-{rank}"), names, dtypes)
                for rank in range(self.manifest.workers)
            ]
            sums = [np.sum(parts, axis=0, dtype="float64") * weight for parts in zip(*ranks, strict=True)]
            tensors.assign(targets, [it.astype(dtype.as_numpy_dtype) for it, dtype in zip(sums, dtypes, strict=True)])


def match(saved: list[list[Any]], wanted: list[list[Any]], checkpoint: str) -> list[str]:
    """The stored name for each wanted (name, dtype, shape).

    Keras numbers unnamed layers through the whole process, so where names differ the order decides.
    """
    stored, needed = ({name: (dtype, tuple(shape)) for name, dtype, shape in it} for it in (saved, wanted))
    if stored == needed:
        return list(needed)
    if list(stored.values()) == list(needed.values()):
        return list(stored)

    def text(entry: tuple[str, tuple[int, ...]] | None) -> str:
        return f"{entry[0]}{list(entry[1])}" if entry else "nothing"

    differences = [
        f"{name}: {text(needed.get(name))} now, {text(stored.get(name))} saved"
        for name in {**needed, **stored}
        if stored.get(name) != needed.get(name)
    ]
    more = f"; and {len(differences) - 8} more" if len(differences) > 8 else ""
    raise RerailError(
        f"the model no longer fits checkpoint {checkpoint} ({'; '.join(differences[:8])}{more}): "
        "undo the edit, or start again with `rerail run --fresh` or another directory"
    )
