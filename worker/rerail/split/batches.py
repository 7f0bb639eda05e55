"""How a batch's parts enter a planned step.

A dense part is cut along its first axis. A ragged or a sparse one enters as pieces that make the whole when the slices'
pieces are joined: values, rows' lengths in place of splits, and indices that count from the batch's first row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.split import inference, sizes
from rerail.split.building import Builder
from rerail.split.graph import Graph, Layout, Node, Tensor, argument
from rerail.split.sizes import Size


@dataclass(frozen=True)
class BatchPart:
    spec: tf.TypeSpec
    multiple: int
    """The part's rows for each row that the slices count, or 0 if every worker is given all of it."""

    def pieces(self, leaf: tf.Tensor, first_row: int, own_rows: int, rows: int) -> list[tf.Tensor]:
        """One slice's arguments for this part."""
        if not tf.is_tensor(leaf):
            leaf = tf.constant(leaf, self.spec.dtype)
        if not self.multiple:
            return list(tf.nest.flatten(leaf, expand_composites=True))
        if isinstance(self.spec, tf.RaggedTensorSpec):
            return [leaf.flat_values, *leaf.nested_row_lengths()]
        if isinstance(self.spec, tf.SparseTensorSpec):
            is_first = tf.one_hot(0, self.spec.shape.rank, dtype=tf.int64)
            shape = tf.concat([[rows * self.multiple], leaf.dense_shape[1:]], 0)
            return [leaf.indices + is_first * first_row * self.multiple, leaf.values, shape]
        if len(leaf) != own_rows * self.multiple:  # which would else spoil each mean in silence
            raise ValueError(f"a slice of {own_rows * self.multiple} rows was given {len(leaf)}")
        return [leaf]


def parts_of(function: tf.types.experimental.ConcreteFunction, multiples: Sequence[int] | None) -> list[BatchPart]:
    specs = [leaf for leaf in tf.nest.flatten(function.structured_input_signature) if isinstance(leaf, tf.TypeSpec)]
    for spec in specs:
        if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec) or spec.shape.rank is None:
            raise RerailError(f"a batch cannot be cut into slices if it has a part of this type: {spec}")
    if multiples is None:
        multiples = [int(spec.shape.rank > 0) for spec in specs]
    return [BatchPart(spec, multiple) for spec, multiple in zip(specs, multiples, strict=True)]


def rows_of(parts: Sequence[BatchPart]) -> Size:
    """The rows that the slices count: a number if the trace fixes it."""
    fixed = {part.spec.shape[0] / part.multiple for part in parts if part.multiple and part.spec.shape[0] is not None}
    if len(fixed) > 1 or any(rows % 1 for rows in fixed):
        shapes = [str(part.spec.shape) for part in parts]
        raise RerailError(f"the parts of a batch differ in rows (shapes: {shapes}), so say how each is to be cut")
    return int(fixed.pop()) if fixed else sizes.ROWS


def attach(graph: Graph, parts: Sequence[BatchPart], setting: inference.Setting) -> list[Layout]:
    """Makes the parts' pieces the graph's arguments, gives all arguments their dims, and returns their layouts."""
    layouts: list[Layout] = [None] * len(graph.arguments)
    for tensor in graph.arguments:
        tensor.dims = inference.settled(tensor, None, setting)
    place = 0
    for part in parts:
        is_ragged, is_sparse = isinstance(part.spec, tf.RaggedTensorSpec), isinstance(part.spec, tf.SparseTensorSpec)
        count = part.spec.ragged_rank + 1 if is_ragged else 3 if is_sparse else 1
        if part.multiple:
            layouts[place : place + count] = [0, 0, None] if is_sparse else [0] * count
            rows, tensor = setting.rows * part.multiple, graph.arguments[place]
            if is_ragged:
                for level in range(1, count):
                    _take_lengths(graph, place + level, rows if level == 1 else None)
            elif is_sparse:
                _describe_shape(graph.arguments[place + 2], rows, part.spec)
            else:
                tensor.dims = (rows, *tensor.shape[1:])
            if is_ragged or is_sparse:
                # How many values a row has is not known, whatever their number is a multiple of.
                for piece in graph.arguments[place : place + 1 + is_sparse]:
                    piece.dims = (piece.dim_symbol(0), *piece.shape[1:])
        place += count
    return layouts


def _take_lengths(graph: Graph, place: int, rows: Size | None) -> None:
    """Puts an argument for the rows' lengths in place of one for their splits."""
    splits = graph.arguments[place]
    lengths = graph.arguments[place] = argument(f"{splits.node.name}/lengths", splits.dtype)
    lengths.dims = (lengths.dim_symbol(0) if rows is None else rows,)
    added: list[Node] = []
    build = Builder(added.append, splits.node)
    ends = build.op("Cumsum", lengths, build.constant(0))
    joined = build.op("ConcatV2", build.constant([0], splits.dtype), ends, build.constant(0))
    for tensors in (graph.results, *(node.inputs for node in graph.nodes)):
        tensors[:] = [joined if tensor is splits else tensor for tensor in tensors]
    graph.nodes[:0] = added


def _describe_shape(shape: Tensor, rows: Size, spec: tf.SparseTensorSpec) -> None:
    dims = [
        sizes.of(sizes.Symbol(f"{shape}#{axis}", "element", source=shape, place=axis)) if dim is None else dim
        for axis, dim in enumerate(spec.shape)
    ]
    shape.value = np.array([rows, *dims[1:]], object)
