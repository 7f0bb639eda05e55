"""A stage's variables, and keeping them alike, or apart, between the ranks."""

import functools
import zlib
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.exchange.group import Group
from rerail.private import variables
from rerail.state import tensors
from rerail.state.discovery import Entry, Role
from rerail.state.finite import Soundness
from rerail.state.snapshot import VariableSpec

_SEED_STRIDE = 1_000_003


class VariableSet:
    """Each variable once, as this rank's `tf.Variable`, under the name that rank 0 has for it."""

    def __init__(self, found: Iterable[Entry], group: Group) -> None:
        self._group = group
        entries = _distinct(found)
        layout = zlib.crc32(repr([(entry.role, *_spec(entry)[1:]) for entry in entries]).encode())
        # Keras numbers unnamed layers through the whole process, so a rank that built one more model has other names.
        layouts, names = zip(*group.gather([layout, None if group.rank else [it.name for it in entries]]), strict=True)
        if odd := [rank for rank, other in enumerate(layouts) if other != layouts[0]]:
            raise RerailError(f"ranks 0 and {odd[0]} have different variables: build and track the same on every rank")
        self.entries = [entry._replace(name=name) for name, entry in zip(names[0], entries, strict=True)]
        self.shared = [entry for entry in self.entries if entry.role == "shared"]
        self.unshared = [entry for entry in self.entries if entry.role != "shared"]
        self.soundness = Soundness(self.entries)

    def specs(self) -> list[VariableSpec]:
        return self._specs

    @functools.cached_property
    def _specs(self) -> list[VariableSpec]:
        return list(map(_spec, self.entries))

    @functools.cached_property
    def shared_bytes(self) -> int:
        return sum(map(_size, self.shared))

    def having(self, *roles: Role) -> list[tf.Variable]:
        return [entry.variable for entry in self.entries if entry.role in roles]

    def part_of_shared(self) -> list[Entry]:
        """Those that this rank saves for all: 1/N of the bytes, as nearly as whole variables allow."""
        part, loads = [], [0] * self._group.workers
        for entry in sorted(self.shared, key=_size, reverse=True):
            lightest = loads.index(min(loads))
            loads[lightest] += _size(entry)
            if lightest == self._group.rank:
                part.append(entry)
        return part

    def align(self, *roles: Role) -> None:
        """Gives every rank rank 0's values. Usually they have them already, and only a checksum travels."""
        if self._group.workers == 1:
            return
        chosen = self.having(*roles)
        checksums = self._group.gather([_checksum(_array(variable)) for variable in chosen])
        for index, variable in enumerate(chosen):
            if len({of_rank[index] for of_rank in checksums}) > 1:
                tensors.assign([variable], [self._group.broadcast(_array(variable))])

    def diverged(self) -> list[str]:
        """The shared variables that are not the same on all ranks, by a fingerprint of each. Every rank must ask."""
        if self._group.workers == 1:
            return []
        shared = self.shared
        own = list(map(tensors.fingerprint, tensors.read(entry.variable for entry in shared)))
        if len(set(self._group.gather(zlib.crc32(repr(own).encode())))) == 1:
            return []
        return [entry.name for entry, *each in zip(shared, *self._group.gather(own), strict=True) if len(set(each)) > 1]

    def spread_seeds(self) -> None:
        """Moves the ranks' seeds apart, so that no two draw the same dropout masks."""
        self._shift_seeds(self._group.rank * _SEED_STRIDE)

    def unite_seeds(self) -> None:
        """Gives every rank rank 0's seeds. Undoing the spread usually does that, and then only a checksum travels."""
        self._shift_seeds(-self._group.rank * _SEED_STRIDE)
        self.align("seed")

    def _shift_seeds(self, amount: int) -> None:
        if amount:
            for seed in self.having("seed"):
                value = seed.numpy()
                # A generator's state begins with its counter, and ends with the key that tells streams apart.
                value[slice(-1, None) if variables.is_generator_state(seed) else slice(1)] += np.array(amount).astype(
                    value.dtype
                )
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


def _distinct(found: Iterable[Entry]) -> list[Entry]:
    """A variable that is found twice keeps its first name and role. A name that is taken gets a number."""
    entries: dict[int, Entry] = {}
    names: set[str] = set()
    for entry in found:
        if id(own := variables.local(entry.variable)) not in entries:
            name = entry.name
            unique = next(it for n in range(len(names) + 1) if (it := f"{name}_{n}" if n else name) not in names)
            names.add(unique)
            entries[id(own)] = entry._replace(name=unique, variable=own)
    return list(entries.values())


def _spec(entry: Entry) -> VariableSpec:
    return VariableSpec(entry.name, entry.variable.dtype.name, entry.variable.shape.as_list())


def _array(variable: tf.Variable) -> np.ndarray:
    """A view of a variable on the CPU, and a copy of one on a GPU."""
    return np.asarray(tensors.read([variable])[0])


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view("uint8").data)


def _size(entry: Entry) -> int:
    return int(entry.variable.shape.num_elements() * entry.variable.dtype.size)
