"""How a global batch is divided between the slices, and putting it together again."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rerail.aliases import Leaf, Nest
from rerail.exchange import collectives, parcels
from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.group import Group
from rerail.feeds import rows
from rerail.feeds.rows import Batch
from rerail.split.slices import Portion, span


class Division(NamedTuple):
    """How a batch is divided: each slice has some of its units, and a unit is a fixed number of rows of each part."""

    counts: tuple[int, ...]
    """The units of each slice."""
    multiples: tuple[int, ...]
    """For each part of the batch, its rows in one unit, or 0 for a scalar."""

    def shares(self, batch: Batch, portion: Portion) -> dict[int, Nest]:
        """The rows of each of this worker's slices. A stand-in row is left out."""
        if len(portion.own) == 1 and batch.rows:
            return {portion.own.start: batch.data}
        edges = itertools.accumulate((self.counts[number] for number in portion.own), initial=0)
        return dict(
            zip(portion.own, (self._take(batch.data, *bounds) for bounds in itertools.pairwise(edges)), strict=True)
        )

    def _take(self, data: Nest, start: int, stop: int) -> Nest:
        multiples = iter(self.multiples)
        return rows.each(
            lambda leaf: rows.take(leaf, range(start * (per_unit := next(multiples)), stop * per_unit)), data
        )


def of(batch: Batch, portion: Portion) -> Division | None:
    """The batch's division, which is the same on every rank. None if the batch has to be computed whole."""
    sizes = rows.sizes(batch.data)
    if portion.slices == 1:
        return None
    if batch.shards:
        return None if batch.shards.uneven else Division(tuple(batch.shards.rows), (1,) * len(sizes))
    if batch.units <= 1 or 0 in sizes:
        return None
    own = len(portion.rows(batch.units)) or 1
    counts = tuple(len(span(batch.units, number, portion.slices)) for number in range(portion.slices))
    return Division(counts, tuple((size or 0) // own for size in sizes))


def whole(batch: Batch, ballot: Ballot, group: Group) -> tuple[Nest, Tally]:
    """Gathers all workers' rows, in their order, and the tally of the ballots that travel with them."""
    if group.workers == 1 or not (batch.shards or batch.units > 1):
        return batch.data, group.tally(ballot)
    data = rows.as_tensors(batch.data)
    pieces = [np.asarray(piece) for piece in tf.nest.flatten(rows.leaves(data), expand_composites=True)]
    own = parcels.pack([ballot.vector(group.seat, group.workers), pieces if batch.rows else None])
    gathered = group.make(functools.partial(collectives.gather, own=own))
    votes, shares = zip(*map(parcels.unpack, gathered), strict=True)
    members = [_leaves_like(rows.leaves(data), share) for share in shares if share is not None]
    joined = iter(map(_joined, zip(*members, strict=True)))
    return rows.each(lambda _: next(joined), data), Tally.of(np.sum(votes, axis=0))


def _leaves_like(leaves: list[Leaf], pieces: list[np.ndarray]) -> list[Leaf]:
    like = tf.nest.flatten(leaves, expand_composites=True)
    tensors = [tf.constant(piece, own.dtype) for piece, own in zip(pieces, like, strict=True)]
    return list(tf.nest.pack_sequence_as(rows.spec_of(leaves), tensors, expand_composites=True))


def _joined(parts: tuple[Leaf, ...]) -> rows.Array:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.concat(parts, 0) if parts[0].shape.rank else parts[0]
