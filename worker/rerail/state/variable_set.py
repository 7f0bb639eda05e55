"""A stage's variables, and keeping them alike, or apart, between the ranks."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.exchange.group import Group
from rerail.frameworks import variables
from rerail.state import seeds, tensors
from rerail.state.discovery import Entry, Role
from rerail.state.snapshot import VariableSpec


class VariableSet:
    """Each variable once, as this rank's `tf.Variable`, under the name that rank 0 has for it."""

    def __init__(self, found: Iterable[Entry], group: Group, *, in_fit: bool) -> None:
        self._group, self.in_fit = group, in_fit
        entries = _distinct(found)
        layout = zlib.crc32(repr([(entry.role, *_spec(entry)[1:]) for entry in entries]).encode())
        # Keras numbers unnamed layers through the whole process, so a rank that built one more model has other names.
        layouts, names = zip(*group.gather([layout, [entry.name for entry in entries]]), strict=True)
        if odd := [rank for rank, other in enumerate(layouts) if other != layouts[0]]:
            raise RerailError(f"ranks 0 and {odd[0]} have different variables: build and track the same on every rank")
        self.entries = entries
        self.rename(names[0])

    def rename(self, names: Sequence[str]) -> None:
        self.entries = [entry._replace(name=name) for name, entry in zip(names, self.entries, strict=True)]
        self.shared = [entry for entry in self.entries if entry.role == "shared"]
        self._specs = list(map(_spec, self.entries))

    def specs(self) -> list[VariableSpec]:
        return self._specs

    def having(self, *roles: Role) -> list[tf.Variable]:
        return [entry.variable for entry in self.entries if entry.role in roles]

    def part_of_shared(self) -> list[Entry]:
        """Those that this rank saves for all: 1/N of the bytes, as nearly as whole variables allow."""
        part, loads = [], [0] * self._group.workers
        for entry in sorted(self.shared, key=_size, reverse=True):
            lightest = loads.index(min(loads))
            loads[lightest] += _size(entry)
            if lightest == self._group.seat:
                part.append(entry)
        return part

    def align(self, *roles: Role) -> None:
        """Gives every rank rank 0's values. Usually they have them already, and only a checksum travels."""
        for entry, _ in self.differing(*roles):
            tensors.assign([entry.variable], [self.of_rank_zero(entry)])

    def of_rank_zero(self, entry: Entry) -> np.ndarray:
        """Every rank must ask."""
        return np.asarray(self._group.from_rank_zero(*tensors.arrays([entry.variable])))

    def differing(self, *roles: Role) -> list[tuple[Entry, list[int]]]:
        """Those that are not the same on all ranks, each with the ranks' checksums. Every rank must ask."""
        chosen = [entry for entry in self.entries if entry.role in roles] if self._group.workers > 1 else []
        own = [tensors.checksum(entry.variable) for entry in chosen]
        if len(set(self._group.gather(zlib.crc32(repr(own).encode())))) == 1:
            return []
        return [
            (entry, each) for entry, *each in zip(chosen, *self._group.gather(own), strict=True) if len(set(each)) > 1
        ]

    def spread_seeds(self) -> None:
        """For a hand-written loop, in which no two ranks should draw the same dropout masks."""
        if not self.in_fit:
            seeds.shift(self.having("seed"), self._group.rank)

    def unite_seeds(self) -> None:
        """Gives every rank rank 0's seeds. Undoing the spread usually does that, and then only a checksum travels."""
        if not self.in_fit:
            seeds.shift(self.having("seed"), -self._group.rank)
        self.align("seed")


def specs_of(found: Iterable[Entry]) -> list[VariableSpec]:
    return list(map(_spec, _distinct(found)))


def _distinct(found: Iterable[Entry]) -> list[Entry]:
    """A variable that is found twice keeps its first name and role. A name that is taken gets a number."""
    entries: dict[int, Entry] = {}
    names: set[str] = set()
    for entry in found:
        if id(own := variables.local(entry.variable)) not in entries:
            name = entry.name
            unique = next(free for n in range(len(names) + 1) if (free := f"{name}_{n}" if n else name) not in names)
            names.add(unique)
            entries[id(own)] = entry._replace(name=unique, variable=own)
    return list(entries.values())


def _spec(entry: Entry) -> VariableSpec:
    shape = entry.variable.shape
    return VariableSpec(entry.name, entry.variable.dtype.name, None if shape.rank is None else shape.as_list())


def _size(entry: Entry) -> int:
    """One whose shape can change counts as empty, since all ranks must get the same at any time."""
    return int((entry.variable.shape.num_elements() or 0) * entry.variable.dtype.size)
