"""Every variable that a stage depends on, and which of them all ranks hold alike."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.private import variables
from rerail.training import tensors
from rerail.training.group import Group

Role = Literal["shared", "statistic", "seed", "metric", "own"]
"""shared: the same on all ranks. statistic: each rank's estimate of one thing, as BatchNorm's. own: anything else."""

_SEED_STRIDE = 1_000_003
_SMALL = 1024


@dataclass(frozen=True)
class Entry:
    name: str
    variable: Any
    role: Role

    def describe(self) -> list[Any]:
        return [self.name, self.variable.dtype.name, self.variable.shape.as_list()]


class State:
    def __init__(self, found: Iterable[tuple[str, Any, Role]], group: Group) -> None:
        """A variable that is found twice keeps its first name and role."""
        self._group = group
        self.entries: list[Entry] = []
        seen: set[int] = set()
        names: set[str] = set()
        for name, variable, role in found:
            if id(own := variables.local(variable)) not in seen:
                seen.add(id(own))
                unique = next(it for n in range(len(names) + 1) if (it := f"{name}_{n}" if n else name) not in names)
                names.add(unique)
                self.entries.append(Entry(unique, own, role))
        # Keras numbers unnamed layers through the whole process, so a rank that built one more model has other names.
        layout = zlib.crc32(repr([(entry.role, *entry.describe()[1:]) for entry in self.entries]).encode())
        known = group.gather([layout, None if group.rank else [entry.name for entry in self.entries]])
        if odd := [rank for rank, other in enumerate(known) if other[0] != known[0][0]]:
            raise RerailError(f"ranks 0 and {odd[0]} have different variables: build and track the same on every rank")
        self.entries = [Entry(name, it.variable, it.role) for name, it in zip(known[0][1], self.entries, strict=True)]

    def having(self, *roles: Role) -> list[Any]:
        return [entry.variable for entry in self.entries if entry.role in roles]

    def unshared(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.role != "shared"]

    def part(self) -> list[Entry]:
        """What this rank writes of the model's checkpoint: 1/N of the bytes, as nearly as whole variables allow."""
        own = self.unshared() if self._group.rank == 0 else []
        loads = [0] * self._group.workers
        for entry in sorted((it for it in self.entries if it.role == "shared"), key=_size, reverse=True):
            lightest = loads.index(min(loads))
            loads[lightest] += _size(entry)
            if lightest == self._group.rank:
                own.append(entry)
        return own

    def align(self, *roles: Role) -> None:
        """Gives every rank rank 0's values. Usually they have them already, and only a checksum travels."""
        if self._group.workers == 1:
            return
        entries = [entry for entry in self.entries if entry.role in roles]
        arrays = [np.asarray(value) for value in tensors.snapshot(entry.variable for entry in entries)]
        seen = self._group.gather([zlib.crc32(np.ascontiguousarray(it).view("uint8").data) for it in arrays])
        for index, (entry, array) in enumerate(zip(entries, arrays, strict=True)):
            if len({other[index] for other in seen}) > 1:
                tensors.assign([entry.variable], [self._group.broadcast(array)])

    def spread_seeds(self, sign: int = 1) -> None:
        """Moves each rank's seeds apart, or back, so that no two ranks draw the same dropout masks."""
        if self._group.rank:
            for seed in self.having("seed"):
                value = seed.numpy()
                value[:1] += np.array(sign * self._group.rank * _SEED_STRIDE).astype(value.dtype)
                tensors.assign([seed], [value])

    def average_statistics(self, rows: int) -> None:
        """Weighted by the rows that each rank has seen."""
        statistics = self.having("statistic")
        if statistics and self._group.workers > 1:
            total, *sums = self._group.total(
                [np.array(rows), *(it.numpy().astype("float64") * rows for it in statistics)]
            )
            if total:
                means = [(it / total).astype(v.dtype.as_numpy_dtype) for it, v in zip(sums, statistics, strict=True)]
                tensors.assign(statistics, means)


def _size(entry: Entry) -> int:
    return int(entry.variable.shape.num_elements() * entry.variable.dtype.size)


def of_model(model: Any, optimizers: list[Any], used: list[tuple[Any, bool]]) -> Iterator[tuple[str, Any, Role]]:
    """`used` is what the traced step touches, which also finds variables that the model does not know of."""
    written = {id(variable) for variable, writes in used if writes}
    pooled = {
        id(v) for layer in variables.layers_of(model) if getattr(layer, "synchronized", False) for v in layer.weights
    }
    for variable in model.variables:
        role: Role = "statistic" if "float" in variable.dtype else "own"
        if variables.is_seed(variable):
            role = "seed"
        elif variable.trainable or id(variable) in pooled or id(variable.value) not in written:
            role = "shared"
        yield f"model/{variable.path}", variable, role
    for optimizer in optimizers:
        yield from ((f"optimizer/{variable.path}", variable, "shared") for variable in optimizer.variables)
    yield from ((f"metrics/{variable.path}", variable, "metric") for variable in model.metrics_variables)
    yield "seeds/keras", variables.global_seed(), "seed"


def of_step(used: list[tuple[Any, bool]]) -> Iterator[tuple[str, Any, Role]]:
    for variable, writes in used:
        # One that the step only reads may be set by a callback, as a loss's weight or a target network is.
        role: Role = "own" if writes or variable.shape.num_elements() <= _SMALL else "shared"
        yield f"step/{variable.name.removesuffix(':0')}", variable, "seed" if variables.is_seed(variable) else role


def of_tracked(tracked: dict[str, Any]) -> Iterator[tuple[str, Any, Role]]:
    for name, thing in tracked.items():
        if isinstance(thing, (tf.Variable, keras.Variable)):
            yield f"tracked/{name}", thing, "own"
        elif isinstance(thing, tf.random.Generator):
            yield f"tracked/{name}", thing.state, "own"
        elif not hasattr(thing, "get_state"):
            optimizer = isinstance(thing, keras.optimizers.Optimizer)
            for variable in thing.variables:
                role: Role = "shared" if optimizer or variable.trainable else "own"
                if variables.is_seed(variable) or isinstance(thing, keras.Metric):
                    role = "seed" if variables.is_seed(variable) else "metric"
                yield f"tracked/{name}/{getattr(variable, 'path', variable.name)}", variable, role
