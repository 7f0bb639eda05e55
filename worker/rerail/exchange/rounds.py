"""One round of a split step: everything that it needs whole at that point travels together."""

import collections
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from rerail.exchange import collectives, parcels
from rerail.exchange.buffers import Buffers
from rerail.exchange.group import Group
from rerail.exchange.links import Links
from rerail.exchange.nccl import NcclSums
from rerail.split import Combine, Request, combined
from rerail.split.slices import in_pairs

_ALONE_FROM_BYTES = 1 << 18
"""A term of this size is summed where it lies, which spares it two copies."""

Terms = dict[int, np.ndarray]
"""One tensor's, by the numbers of this worker's slices."""


class Rounds:
    """Answers the requests of a step whose slices are dealt out to the group's members.

    The small sums travel last. So a survivor that must finish a step for another has kept nothing large.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._buffers = collections.defaultdict[int, Buffers](Buffers)
        """By their size."""
        self._nccl = NcclSums(group) if group.nccl else None

    def __call__(self, requests: Sequence[Request], /) -> Sequence[np.ndarray | tf.Tensor]:
        wholes: dict[int, np.ndarray | tf.Tensor] = {}
        if self._nccl:
            own = [request.terms[self._group.seat] if request.layout is Combine.SUM else None for request in requests]
            wholes |= self._nccl.total_of_large(own)
        terms = {
            place: {number: np.asarray(term) for number, term in request.terms.items()}
            for place, request in enumerate(requests)
            if place not in wholes
        }
        if others := {place: terms.pop(place) for place in list(terms) if requests[place].layout is not Combine.SUM}:
            wholes |= self._gathered(others, requests)
        for pack in _packs(terms):
            wholes |= self._summed({place: terms[place] for place in pack})
        return [wholes[place] for place in range(len(requests))]

    def _gathered(self, terms: Mapping[int, Terms], requests: Sequence[Request]) -> dict[int, np.ndarray]:
        own = parcels.pack([list(each.values()) for each in terms.values()])
        members = list(map(parcels.unpack, self._group.make(functools.partial(collectives.gather, own=own))))
        return {
            place: combined(requests[place].layout, [term for member in members for term in member[order]])
            for order, place in enumerate(terms)
        }

    def _summed(self, pack: Mapping[int, Terms]) -> dict[int, np.ndarray]:
        group = self._group
        flat = {
            range(number, number + 1): _joined([each[number] for each in pack.values()]) for number in group.portion.own
        }
        blocks = group.blocks
        with np.errstate(all="ignore"):
            own = [in_pairs(np.add, flat, block) for block in blocks[group.seat]]

        def add_up(links: Links) -> list[np.ndarray]:
            return [collectives.total_of_blocks(links, own, blocks, self._buffers[own[0].nbytes])]

        (total,), sums, start = group.make(add_up), {}, 0
        for place, each in pack.items():
            like = next(iter(each.values()))
            sums[place] = total[start : (start := start + like.size)].reshape(like.shape)
        return sums


def _joined(terms: list[np.ndarray]) -> np.ndarray:
    return np.ravel(terms[0]) if len(terms) == 1 else np.concatenate(list(map(np.ravel, terms)))


def _packs(terms: Mapping[int, Terms]) -> list[list[int]]:
    """The places of the terms that are summed as one array: each large one alone, and then the others by their type."""
    large, small = [], collections.defaultdict[str, list[int]](list)
    for place, each in terms.items():
        if (term := next(iter(each.values()))).nbytes >= _ALONE_FROM_BYTES:
            large.append([place])
        else:
            small[term.dtype.char].append(place)
    return [*large, *small.values()]
