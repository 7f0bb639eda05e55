"""Batches as nests of arrays whose first axis is the rows."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, cast

import keras
import numpy as np
import tensorflow as tf

from rerail.aliases import Item, Leaf, Nest, NestOf, NestSpec
from rerail.errors import RerailError
from rerail.frameworks import adapters
from rerail.split.slices import Portion

Array: TypeAlias = np.ndarray | tf.Tensor | tf.RaggedTensor | tf.SparseTensor
"""A leaf as TensorFlow takes it."""
_SAMPLED = 4096


class Shards(NamedTuple):
    """The batches that the ranks have read, each from data of its own."""

    rows: tuple[int, ...]
    """The rows of each rank's batch."""
    uneven: bool
    """Whether the parts of one of them differ in rows."""


@dataclass(frozen=True)
class Batch:
    """This rank's share of a global batch."""

    data: Nest
    """This worker's rows. A worker without any gets a stand-in, because it must still take part in the step."""
    rows: int
    total: int
    """Rows over all workers. Where the parts of a batch differ in rows, both count those of the first."""
    whole: Nest = None
    """What every rank must have seen alike, where they all read the same input."""
    lopsided: bool = False
    """Whether the parts' sizes leave a worker without rows, though there are enough."""
    identity: Nest = None
    """What tells this batch from others, on every rank alike, where a rank need not have all of it."""
    shards: Shards | None = None
    units: int = 1
    """Where all read the same input: in how many units the batch is dealt out. With one, every worker has all of it."""
    portion: Portion | None = None
    """The slices for which it was cut."""
    all_rows: Callable[[], Nest] | None = None
    """Gives the global batch, to be cut again if this worker's slices change."""

    @property
    def signature(self) -> Nest:
        """What a position's fingerprint is taken of."""
        return self.whole if self.identity is None else self.identity


def each(function: Callable[[Any], NestOf[Item]], data: Nest) -> NestOf[Item]:
    return cast("NestOf[Item]", tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), data))


def leaves(data: Nest) -> list[Leaf]:
    return [leaf for leaf in tf.nest.flatten(data) if leaf is not None]


def sizes(data: Nest) -> list[int | None]:
    """Each leaf's rows, or None for a scalar."""
    return [int(leaf.shape[0] or 0) if len(leaf.shape) else None for leaf in leaves(data)]


def _no_batch(data: Nest) -> RerailError:
    shapes = each(lambda leaf: str(tuple(leaf.shape)), data)
    return RerailError(
        f"the parts of the input do not have the same number of rows (shapes: {shapes}): "
        "a dataset or generator must yield batches, so add `.batch(size)` if it has none"
    )


def count(data: Nest) -> int:
    """The rows of data whose parts must all have as many."""
    lengths = set(sizes(data))
    if len(lengths) != 1 or None in lengths:
        raise _no_batch(data)
    return lengths.pop() or 0


def leading(data: Nest) -> int:
    """The rows of the first part that has any."""
    lengths = sizes(data)
    if all(size is None for size in lengths):
        raise _no_batch(data)
    return next(filter(None, lengths), 0)


def require_batch(data: Nest) -> None:
    """Refuses what looks like a single row: only scalars, or a label whose shape has nothing of its features'."""
    leading(data)
    if isinstance(data, tuple) and len(data) in (2, 3) and not tf.nest.is_nested(data[1]) and data[1] is not None:
        features, (label,) = sizes(data[0]), sizes(data[1])
        agree = len(features) > 1 and len(set(features)) == 1 and None not in features
        if len(data[1].shape) < 2 and (label is None or label not in features) and not agree:
            raise _no_batch(data)


def _cut(leaf: Array, start: int, stop: int) -> Array:
    if isinstance(leaf, tf.SparseTensor):
        rest = leaf.dense_shape.numpy()[1:]
        return tf.sparse.slice(leaf, [start, *(0 * rest)], [stop - start, *rest])
    if isinstance(leaf, tf.Tensor) and leaf.dtype.is_numeric:
        return np.asarray(leaf)[start:stop]  # no op, and no copy
    return leaf[start:stop]


def take(data: Nest, rows: range) -> Nest:
    return each(lambda leaf: _cut(leaf, rows.start, rows.stop) if len(leaf.shape) else leaf, data)


def as_tensors(data: Nest) -> Nest:
    return each(lambda leaf: leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf), data)


def writable(data: Nest) -> Nest:
    """Copies read-only arrays. A share that another rank has sent is a view of its message."""
    return each(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) and not leaf.flags.writeable else leaf, data)


def share(whole: Nest, portion: Portion, *, zipped: bool = False) -> Batch:
    """A slice gets the same fraction of every part, and the scalars.

    So `zipped` batches are dealt out in the most units that all of them divide into. Other parts of unequal lengths
    may be no rows at all, like a graph's nodes and edges, and are not cut.
    """
    lengths = set(sizes(whole)) - {None}
    return in_units(whole, portion, math.gcd(*filter(None, lengths)) if zipped or len(lengths) == 1 else 1)


def in_units(whole: Nest, portion: Portion, units: int) -> Batch:
    total = leading(whole)
    if portion.is_all or not total:
        return Batch(whole, total, total, whole, units=units, portion=portion, all_rows=lambda: whole)
    own = portion.rows(units)
    taken = own or range(1)

    def cut(leaf: Leaf) -> Leaf:
        if not len(leaf.shape):
            return leaf
        unit = int(leaf.shape[0]) // units
        return _cut(leaf, taken.start * unit, taken.stop * unit)

    data, lopsided = each(cut, whole), units < min(portion.slices, total)
    count = len(own) * total // units
    return Batch(data, count, total, whole, lopsided, units=units, portion=portion, all_rows=lambda: whole)


def lists_as_arrays(data: Any) -> Any:
    """Puts an array in place of each list of numbers or of text, and of each list of such lists."""

    def is_values(item: object, depth: int = 0) -> bool:
        if type(item) is list or (type(item) is tuple and depth):
            return bool(item) and is_values(item[0], depth + 1) and is_values(item[-1], depth + 1)
        return bool(depth) and isinstance(item, (int, float, str, bytes, np.generic))

    if is_values(data) or (type(data) is tuple and data and all(isinstance(item, (str, bytes)) for item in data)):
        try:
            return np.asarray(data)
        except ValueError:
            raise RerailError("a list's rows differ in length: pad them, or pass a tf.RaggedTensor") from None
    if type(data) in (list, tuple):
        return type(data)(map(lists_as_arrays, data))
    return {key: lists_as_arrays(value) for key, value in data.items()} if type(data) is dict else data


def as_array(leaf: Leaf) -> Array:
    """Converts a leaf as Keras would: floats to its float type, and text to bytes."""
    if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor, tf.Tensor)):
        return tf.cast(leaf, adapters.floatx()) if leaf.dtype.is_floating else leaf
    if hasattr(leaf, "tocoo"):
        matrix = leaf.tocoo()
        indices = np.stack([matrix.row, matrix.col], axis=1).astype("int64")
        return tf.sparse.reorder(tf.SparseTensor(indices, as_array(matrix.data), matrix.shape))
    array = np.asarray(leaf)
    if array.dtype.kind in "USO" and all(isinstance(item, (str, bytes)) for item in array.flat):
        return tf.constant(array, tf.string)
    return array.astype(adapters.floatx(), copy=False) if array.dtype.kind in "fO" else array


def standard(made: object) -> Nest:
    """Converts a batch that the script's code has made to arrays, and refuses a single row."""
    batch = lists_as_arrays(made)
    batch = each(as_array, tuple(batch) if isinstance(batch, list) else batch)
    require_batch(batch)
    return batch


def with_class_weights(data: Nest, class_weight: dict[int, float]) -> tuple[Nest, Nest, np.ndarray]:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if sample_weight is not None:
        raise RerailError("class_weight and sample weights cannot be combined: multiply them into one sample weight")
    if y is None or tf.nest.is_nested(y):
        raise RerailError("class_weight needs a model with one output: pass sample weights for each output instead")
    labels = np.asarray(y)
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(-1)
    weights = np.ones(labels.shape, adapters.floatx())
    for label, weight in class_weight.items():
        weights[np.round(labels) == int(label)] = weight
    return x, y, weights


def spec_of(data: Nest) -> NestSpec:
    """The batch's type, with any number of rows."""

    def describe(leaf: Leaf) -> tf.TypeSpec:
        if isinstance(leaf, np.ndarray):
            return tf.TensorSpec(leaf.shape, leaf.dtype)
        return tf.type_spec_from_value(leaf)

    return with_rows(each(describe, data), None)


def with_rows(spec: NestSpec, rows: int | None) -> NestSpec:
    def resize(leaf: tf.TypeSpec) -> tf.TypeSpec:
        if leaf.shape.rank == 0:
            return leaf
        shape = [rows, *leaf.shape[1:]]
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec([None, *shape[1:]], leaf.dtype, leaf.ragged_rank, leaf.row_splits_dtype)
        return type(leaf)(shape, leaf.dtype)

    return each(resize, spec)


def sample(data: Nest) -> np.ndarray:
    """A fingerprint of some values of each leaf, as bytes. It costs next to nothing however large they are."""
    arrays = map(np.asarray, tf.nest.flatten(leaves(data), expand_composites=True))
    return np.frombuffer(fingerprint([array.flat[:: array.size // _SAMPLED | 1] for array in arrays]).encode(), "uint8")


def fingerprint(data: Nest) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tf.nest.flatten(leaves(data), expand_composites=True):
        array = np.asarray(leaf)
        digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
    return digest.hexdigest()
