"""One round of a split step: everything that it needs whole at that point travels together."""

import collections
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from rerail.exchange import collectives, parcels
from rerail.exchange.buffers import Buffers
from rerail.exchange.group import Group
from rerail.exchange.links import Links
from rerail.exchange.nccl import NcclSums
from rerail.split import Combine, Request, combined

_ALONE_FROM_BYTES = 1 << 18
"""A term of this size is summed where it lies, which spares it two copies."""

Term = tuple[int | Combine, np.ndarray]


class Rounds:
    """The `Exchange` of a step whose slices are the ranks."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._buffers = collections.defaultdict[int, Buffers](Buffers)
        """By their size."""
        self._nccl = NcclSums(group) if group.nccl else None

    def __call__(self, requests: Sequence[Request], /) -> Sequence[np.ndarray | tf.Tensor]:
        own = [(request.layout, request.terms[self._group.rank]) for request in requests]
        on_device = (
            self._nccl.total_of_large([term if layout is Combine.SUM else None for layout, term in own])
            if self._nccl
            else {}
        )
        terms = [(layout, np.asarray(term)) for place, (layout, term) in enumerate(own) if place not in on_device]
        packs = _packs(terms)
        made = self._group.make("step", functools.partial(self._exchange, terms, packs))
        wholes = iter(_unpacked(terms, packs, made))
        return [on_device[place] if place in on_device else next(wholes) for place in range(len(own))]

    def _exchange(self, terms: list[Term], packs: list[list[int]], links: Links) -> list[np.ndarray]:
        """The sum of each pack, and then each of the other tensors."""
        sums = []
        for pack in packs:
            parts = [np.ravel(terms[place][1]) for place in pack]
            own = parts[0] if len(parts) == 1 else np.concatenate(parts)
            sums.append(collectives.total(links, own, self._buffers[own.nbytes]))
        if not (others := [(layout, term) for layout, term in terms if layout is not Combine.SUM]):
            return sums
        ranks = map(parcels.unpack, collectives.gather(links, parcels.pack([term for _, term in others])))
        return [*sums, *(combined(layout, parts) for (layout, _), *parts in zip(others, *ranks, strict=True))]


def _packs(terms: list[Term]) -> list[list[int]]:
    """The places of the terms that are summed as one array: each large one alone, and the others by their type."""
    packs = collections.defaultdict[object, list[int]](list)
    for place, (layout, term) in enumerate(terms):
        if layout is Combine.SUM:
            packs[place if term.nbytes >= _ALONE_FROM_BYTES else term.dtype.name].append(place)
    return list(packs.values())


def _unpacked(terms: list[Term], packs: list[list[int]], made: list[np.ndarray]) -> list[np.ndarray]:
    sums = {}
    for pack, total in zip(packs, made, strict=False):
        start = 0
        for place in pack:
            own = terms[place][1]
            sums[place] = total[start : (start := start + own.size)].reshape(own.shape)
    others = iter(made[len(packs) :])
    return [sums[place] if place in sums else next(others) for place in range(len(terms))]
