"""Ranks that take turns to make whole batches, and hand each other their shares of them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import tensorflow as tf

from rerail.aliases import Leaf, Nest, Parsed
from rerail.exchange import parcels
from rerail.feeds import rows
from rerail.feeds.reader import Reader
from rerail.split.slices import Portion

Cut = Callable[[Nest, int], rows.Batch]
"""Gives a seat's share of a whole batch."""


def is_own(number: int, reader: Reader) -> bool:
    return number % reader.group.workers == reader.group.seat


def hand_round(
    numbers: range, made: Mapping[int, Nest], cut: Cut, like: Nest, reader: Reader
) -> dict[int, rows.Batch | None]:
    """This rank's share of each of those batches, of which it has `made` its own. Every rank must call this.

    A batch that no rank has made, or that is nested otherwise than `like` and so cannot be sent, is None on every rank.
    """
    made = {number: whole for number, whole in made.items() if _is_nested_like(whole, like)}
    group, portion, seats = reader.group, reader.portion(), range(reader.group.workers)
    shares = [{number: cut(whole, seat) for number, whole in made.items()} for seat in seats]
    samples = {number: rows.sample(whole) for number, whole in made.items()}
    own = {number: replace(share, whole=None, identity=samples[number]) for number, share in shares[group.seat].items()}
    messages = reader.deal([b"" if seat == group.seat else _encode(shares[seat], samples) for seat in seats])
    if not messages:  # the members have changed
        return dict.fromkeys(numbers)
    for message in filter(None, messages):
        own |= _decode(message, like)
    return {number: replace(own[number], portion=portion) if number in own else None for number in numbers}


def encode_whole(batch: rows.Batch) -> bytes:
    """All of a batch, for a rank that has not read it."""
    assert batch.all_rows
    whole = batch.all_rows()
    return _encode({0: rows.in_units(whole, Portion(), batch.units)}, {0: rows.sample(whole)})


def decode_whole(message: bytes, like: Nest) -> rows.Batch:
    batch = _decode(message, like)[0]
    return replace(batch, all_rows=lambda: batch.data)


def _is_nested_like(data: Nest, like: Nest) -> bool:
    try:
        tf.nest.assert_same_structure(data, like)
    except (TypeError, ValueError):
        return False
    return True


def _encode(shares: Mapping[int, rows.Batch], samples: Mapping[int, np.ndarray]) -> bytes:
    facts = []
    for number, share in shares.items():
        leaves = list(map(_describe, tf.nest.flatten(share.data)))
        facts.append([number, leaves, share.rows, share.total, share.lopsided, samples[number], share.units])
    return cast(bytes, parcels.pack(facts).data) if facts else b""  # a view serves as well, and spares a copy


def _decode(message: bytes, like: Nest) -> dict[int, rows.Batch]:
    shares = {}
    for number, leaves, own, total, lopsided, sample, units in parcels.unpack(np.frombuffer(message, "uint8")):
        data = tf.nest.pack_sequence_as(like, list(map(_build, leaves)))
        shares[number] = rows.Batch(data, own, total, lopsided=lopsided, identity=sample, units=units)
    return shares


def _describe(leaf: Leaf) -> object:
    """A dense array of numbers stays one. Any other leaf becomes a list of its kind and its parts."""
    if leaf is None:
        return None
    if isinstance(leaf, tf.RaggedTensor):
        if leaf.uniform_row_length is None:
            return ["ragged", *map(_describe, (leaf.values, leaf.row_splits))]
        return ["uniform", *map(_describe, (leaf.values, leaf.uniform_row_length, leaf.nrows()))]
    if isinstance(leaf, tf.SparseTensor):
        return ["sparse", *map(_describe, (leaf.indices, leaf.values, leaf.dense_shape))]
    if isinstance(leaf, np.ndarray):
        leaf = leaf.astype(leaf.dtype.newbyteorder("="), copy=False)
    if tf.as_dtype(leaf.dtype) == tf.string:
        return ["text", tf.io.serialize_tensor(leaf).numpy()]  # as an array, each token would be a Python object
    return np.asarray(leaf)


def _build(description: Parsed) -> rows.Array:
    if not isinstance(description, list):
        return description
    return _COMPOSITES[description[0]](*map(_build, description[1:]))


_COMPOSITES: dict[str, Callable[..., Leaf]] = {
    "ragged": lambda values, splits: tf.RaggedTensor.from_row_splits(values, tf.constant(splits), validate=False),
    "uniform": lambda values, *sizes: tf.RaggedTensor.from_uniform_row_length(
        values, *map(tf.constant, sizes), validate=False
    ),
    "sparse": tf.SparseTensor,
    "text": lambda data: tf.io.parse_tensor(data, tf.string),
}
