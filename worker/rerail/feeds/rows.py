"""Batches as nests of arrays that share their first axis."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from rerail.aliases import Leaf, Nest, NestSpec
from rerail.errors import RerailError


@dataclass(frozen=True)
class Batch:
    """This rank's share of a global batch."""

    data: Nest
    """This worker's rows. A worker without any gets a stand-in, because it must still take part in the step."""
    rows: int
    total: int
    """Rows over all workers."""
    whole: Nest = None
    """What every rank must have seen alike, where they all read the same input."""


def span(total: int, rank: int, workers: int) -> range:
    """A worker's rows of a batch. The first ranks take the odd ones."""
    size, odd = divmod(total, workers)
    start = rank * size + min(rank, odd)
    return range(start, start + size + (rank < odd))


def each(function: Callable[[Leaf], object], data: Nest) -> Nest:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), data)


def leaves(data: Nest) -> list[Leaf]:
    return [leaf for leaf in tf.nest.flatten(data) if leaf is not None]


def count(data: Nest) -> int:
    sizes = {leaf.shape[0] if len(leaf.shape) else None for leaf in leaves(data)}
    if len(sizes) != 1 or None in sizes:
        shapes = each(lambda leaf: str(tuple(leaf.shape)), data)
        raise RerailError(
            f"the parts of the input do not have the same number of rows (shapes: {shapes}): "
            "a dataset or generator must yield batches, so add `.batch(size)` if it has none"
        )
    return int(sizes.pop() or 0)


def take(data: Nest, rows: range) -> Nest:
    def cut(leaf: Leaf) -> Leaf:
        if isinstance(leaf, tf.SparseTensor):
            rest = leaf.dense_shape.numpy()[1:]
            return tf.sparse.slice(leaf, [rows.start, *(0 * rest)], [len(rows), *rest])
        if isinstance(leaf, tf.Tensor) and leaf.dtype.is_numeric:
            return np.asarray(leaf)[rows.start : rows.stop]  # no op, and no copy
        return leaf[rows.start : rows.stop]

    return each(cut, data)


def share(whole: Nest, rank: int, workers: int) -> Batch:
    total = count(whole)
    rows = span(total, rank, workers)
    return Batch(whole if workers == 1 else take(whole, rows or range(1)), len(rows), total, whole)


def as_array(leaf: Leaf) -> Leaf:
    """As Keras would feed it: floats in its float type, and text as bytes."""
    if isinstance(leaf, (tf.RaggedTensor, tf.SparseTensor, tf.Tensor)):
        return tf.cast(leaf, keras.config.floatx()) if leaf.dtype.is_floating else leaf
    if hasattr(leaf, "tocoo"):
        matrix = leaf.tocoo()
        indices = np.stack([matrix.row, matrix.col], axis=1).astype("int64")
        return tf.sparse.reorder(tf.SparseTensor(indices, as_array(matrix.data), matrix.shape))
    array = np.asarray(leaf)
    if array.dtype.kind in "USO" and all(isinstance(item, (str, bytes)) for item in array.flat):
        return tf.constant(array, tf.string)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind in "fO" else array


def with_class_weights(data: Nest, class_weight: dict[int, float]) -> Nest:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if sample_weight is not None:
        raise RerailError("class_weight and sample weights cannot be combined: multiply them into one sample weight")
    if y is None or tf.nest.is_nested(y):
        raise RerailError("class_weight needs a model with one output: pass sample weights for each output instead")
    labels = np.asarray(y)
    if labels.ndim > 1:
        labels = labels[..., 0] if labels.shape[-1] == 1 else labels.argmax(-1)
    weights = np.ones(labels.shape, keras.config.floatx())
    for label, weight in class_weight.items():
        weights[np.round(labels) == int(label)] = weight
    return x, y, weights


def spec_of(data: Nest) -> NestSpec:
    """The batch's type, with any number of rows."""

    def describe(leaf: Leaf) -> NestSpec:
        if isinstance(leaf, np.ndarray):
            return tf.TensorSpec(leaf.shape, leaf.dtype)
        return tf.type_spec_from_value(leaf)

    return with_rows(each(describe, data), None)


def with_rows(spec: NestSpec, rows: int | None) -> NestSpec:
    def resize(leaf: Leaf) -> NestSpec:
        shape = [rows, *leaf.shape[1:]]
        if isinstance(leaf, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec([None, *shape[1:]], leaf.dtype, leaf.ragged_rank, leaf.row_splits_dtype)
        return type(leaf)(shape, leaf.dtype)

    return each(resize, spec)


def fingerprint(data: Nest) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tf.nest.flatten(leaves(data), expand_composites=True):
        array = np.asarray(leaf)
        digest.update(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
    return digest.hexdigest()
