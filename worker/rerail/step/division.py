"""How a global batch is divided between the ranks, and putting it together again."""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rerail.aliases import Leaf, Nest
from rerail.exchange import parcels
from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.group import Group
from rerail.feeds import rows
from rerail.feeds.rows import Batch


class Division(NamedTuple):
    """Each rank has some units of the batch."""

    counts: tuple[int, ...]
    """The units of each rank."""
    multiples: tuple[int, ...]
    """For each part of the batch, its rows in one unit, or 0 for a scalar."""


def of(batch: Batch, workers: int) -> Division | None:
    """The same on every rank. None if the batch has to be computed whole."""
    sizes = rows.sizes(batch.data)
    if batch.shards:
        return None if batch.shards.uneven else Division(tuple(batch.shards.rows), (1,) * len(sizes))
    own = rows.leading(batch.data)
    wholes = [(size or 0) * batch.total // own for size in sizes]
    if own == batch.total or 0 in sizes:
        return None
    units = math.gcd(*wholes)
    counts = tuple(len(rows.span(units, rank, workers)) for rank in range(workers))
    return Division(counts, tuple(size // units for size in wholes))


def own_rows(batch: Batch) -> Nest:
    """Without the stand-in of a rank that has none."""
    return batch.data if batch.rows else rows.take(batch.data, range(0))


def whole(batch: Batch, ballot: Ballot, group: Group) -> tuple[Nest, Tally]:
    """All ranks' rows, in their order. The ballots travel with them."""
    if group.workers == 1 or not (batch.shards or rows.leading(batch.data) < batch.total):
        return batch.data, group.tally(ballot)
    data = rows.as_tensors(batch.data)
    pieces = [np.asarray(piece) for piece in tf.nest.flatten(rows.leaves(data), expand_composites=True)]
    own = [ballot.vector(group.rank, group.workers), pieces if batch.rows else None]
    votes, shares = zip(*map(parcels.unpack, group.gather_packed(own)), strict=True)
    ranks = [_leaves_like(rows.leaves(data), share) for share in shares if share is not None]
    joined = iter(map(_joined, zip(*ranks, strict=True)))
    return rows.each(lambda _: next(joined), data), Tally.of(np.sum(votes, axis=0))


def _leaves_like(leaves: list[Leaf], pieces: list[np.ndarray]) -> list[Leaf]:
    like = tf.nest.flatten(leaves, expand_composites=True)
    tensors = [tf.constant(piece, own.dtype) for piece, own in zip(pieces, like, strict=True)]
    return list(tf.nest.pack_sequence_as(rows.spec_of(leaves), tensors, expand_composites=True))


def _joined(parts: tuple[Leaf, ...]) -> Leaf:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return tf.concat(parts, 0) if parts[0].shape.rank else parts[0]
