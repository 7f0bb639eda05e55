"""Following the arithmetic that a graph does on shapes, with sizes in place of numbers."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from rerail.split import sizes
from rerail.split.graph import Node, Tensor
from rerail.split.sizes import Size

SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank", "TensorListElementShape"})
_FOLLOWED_TYPES = (tf.int32, tf.int64, tf.bool)
_MOST_ELEMENTS = 512
"""Enough for the stacked shapes in the gradient of a concatenation of many tensors."""
_MOST_SYMBOLS = 32
_LIMIT = 2**31

Array = np.ndarray


class _UnknownError(Exception):
    """An evaluation needs a number where there is only a symbol."""


def elements(tensor: Tensor) -> list[Size] | None:
    """The elements of a small integer tensor. Those of which nothing is known get symbols of their own."""
    array = _array(tensor)
    return None if array is None else list(array.flat)


def described(tensor: Tensor, count: int) -> Sequence[Size | None]:
    """The elements of a tensor that has that many, or else None for each."""
    found = elements(tensor)
    return [None] * count if found is None else found


def numbers(tensor: Tensor) -> list[int] | None:
    """The elements, if they are all constants."""
    if tensor.value is None or not all(isinstance(element, int) for element in tensor.value.flat):
        return None
    return list(tensor.value.flat)


def are_equal(left: Array | None, right: Array | None) -> bool:
    return left is not None and right is not None and left.shape == right.shape and list(left.flat) == list(right.flat)


def evaluate(node: Node) -> None:
    """Sets the values of the outputs that can be followed."""
    if not node.outputs or node.output.dtype not in _FOLLOWED_TYPES:
        return
    for tensor, result in zip(node.outputs, _results(node), strict=False):
        array = np.asarray(result, object)
        # A number that 32 bits cannot hold may have wrapped round in TensorFlow, as in a hash.
        if array.size <= _MOST_ELEMENTS and all(abs(item) < _LIMIT for item in array.flat if isinstance(item, int)):
            tensor.value = array


def _results(node: Node) -> Sequence[object]:
    if node.op == "Const":
        proto = node.attrs["value"].tensor
        small = np.prod([dim.size for dim in proto.tensor_shape.dim]) <= _MOST_ELEMENTS
        return [tf.make_ndarray(proto).astype(object)] if small else []
    if node.op in SHAPE_OPS:
        of_list = node.op == "TensorListElementShape"
        if any(tensor.dims is None or (tensor.dtype == tf.variant) != of_list for tensor in node.inputs):
            return []
        shapes = [tensor.shape for tensor in node.inputs]
        if node.op in ("Size", "Rank"):
            return [sizes.product(shapes[0]) if node.op == "Size" else len(shapes[0])]
        return shapes
    if node.op not in _EVALUATORS or all(tensor.value is None for tensor in node.inputs):
        return []
    arrays = [_array(tensor) for tensor in node.inputs]
    if any(array is None for array in arrays):
        return []
    try:
        result = _EVALUATORS[node.op](node, *arrays)
    except (_UnknownError, IndexError, ValueError):  # An op with invalid inputs is left to fail at run time.
        return []
    return result if isinstance(result, list) else [result]


def _array(tensor: Tensor) -> Array | None:
    if tensor.dtype not in _FOLLOWED_TYPES:
        return None
    if tensor.value is not None:
        return tensor.value
    count = sizes.product(tensor.dims) if tensor.dims is not None else None
    if tensor.dtype == tf.bool or not isinstance(count, int) or count > _MOST_SYMBOLS:
        return None
    symbols = [sizes.Symbol(f"{tensor}#{place}", "element", False, (), tensor, place) for place in range(count)]
    return np.array([sizes.of(symbol) for symbol in symbols], object).reshape(_ints(np.array(tensor.dims, object)))


def _ints(array: Array) -> list[int]:
    if not all(isinstance(element, int) for element in array.flat):
        raise _UnknownError
    return list(array.flat)


def _each(function: Callable[..., object], inputs: int = 2) -> Callable[..., object]:
    return lambda _, *arrays: np.frompyfunc(function, inputs, 1)(*arrays)


def _less(left: Size, right: Size) -> bool:
    if sizes.is_natural(right - left - 1):
        return True
    if sizes.is_natural(left - right):
        return False
    raise _UnknownError


def _equal(left: Size, right: Size) -> bool:
    return left == right or not (_less(left, right) or _less(right, left))


def _cast(node: Node, array: Array) -> Array:
    if tf.bool in (node.inputs[0].dtype, node.output.dtype):
        raise _UnknownError
    return array


def _strided_slice(node: Node, array: Array, *bounds: Array) -> object:
    index: list[object] = []
    for place, (begin, end, stride) in enumerate(zip(*map(_ints, bounds), strict=True)):
        if flagged(node, "ellipsis", place):
            index.append(...)
        elif flagged(node, "new_axis", place):
            index.append(None)
        elif flagged(node, "shrink_axis", place):
            index.append(begin)
        else:
            first = None if flagged(node, "begin", place) else begin
            last = None if flagged(node, "end", place) else end
            index.append(slice(first, last, stride))
    return array[tuple(index)]  # type: ignore[arg-type]


def flagged(node: Node, mask: str, place: int) -> bool:
    """Whether one of a StridedSlice's masks has this bit."""
    return bool(node.attrs[f"{mask}_mask"].i >> place & 1)


def _slice(_: Node, array: Array, begin: Array, size: Array) -> Array:
    bounds = zip(_ints(begin), _ints(size), strict=True)
    return array[tuple(slice(first, None if length < 0 else first + length) for first, length in bounds)]


def _gather(node: Node, array: Array, indices: Array, axis: Array) -> object:
    if node.attrs["batch_dims"].i:
        raise _UnknownError
    return np.take(array, np.array(_ints(indices), int).reshape(indices.shape), _ints(axis)[0])


def _stitch(_: Node, *arrays: Array) -> Array:
    half = len(arrays) // 2
    found: dict[int, Size] = {}
    for indices, data in zip(arrays[:half], arrays[half:], strict=True):
        found.update(zip(_ints(indices), data.flat, strict=True))
    if sorted(found) != list(range(len(found))):
        raise _UnknownError
    return np.array([found[place] for place in range(len(found))], object)


def _concat_offsets(_: Node, axis: Array, *shapes: Array) -> list[Array]:
    (place,), offsets = _ints(axis), [np.zeros(len(shape), object) for shape in shapes]
    for earlier, shape, later in zip(offsets, shapes, offsets[1:], strict=False):
        later[place] = earlier[place] + shape[place]
    return offsets


def _list_difference(_: Node, array: Array, removed: Array) -> list[Array]:
    kept = [place for place, element in enumerate(_ints(array)) if element not in _ints(removed)]
    return [array[kept], np.array(kept, object)]


def _reduce(function: Callable[[Size, Size], Size], identity: Size) -> Callable[..., object]:
    def reduced(node: Node, array: Array, axes: Array) -> object:
        if array.ndim > 1 or len(_ints(axes)) != array.ndim:
            raise _UnknownError
        result = functools.reduce(function, array.flat, identity)
        return np.full([1] * array.ndim, result, object) if node.attrs["keep_dims"].b else result

    return reduced


def _fill(_: Node, shape: Array, element: Array) -> Array:
    if np.prod(_ints(shape), dtype=float) > _MOST_ELEMENTS:
        raise _UnknownError
    return np.broadcast_to(element, _ints(shape))


def _range(_: Node, *bounds: Array) -> Array:
    return np.array(range(*(_ints(bound)[0] for bound in bounds))[: _MOST_ELEMENTS + 1], object)


def _split(node: Node, array: Array, lengths: Array, axis: Array) -> list[Array]:
    if min(_ints(lengths)) < 0:
        raise _UnknownError
    return list(np.split(array, np.cumsum(_ints(lengths))[:-1], _ints(axis)[0]))


_EVALUATORS: dict[str, Callable[..., object]] = {
    "Add": _each(operator.add),
    "AddV2": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Neg": _each(operator.neg, 1),
    "FloorDiv": _each(sizes.floor_divided),
    "FloorMod": _each(sizes.remainder),
    "Maximum": _each(sizes.maximum),
    "Minimum": _each(sizes.minimum),
    "Equal": _each(_equal),
    "NotEqual": _each(lambda left, right: not _equal(left, right)),
    "Less": _each(_less),
    "Greater": _each(lambda left, right: _less(right, left)),
    "LessEqual": _each(lambda left, right: not _less(right, left)),
    "GreaterEqual": _each(lambda left, right: not _less(left, right)),
    "SelectV2": _each(lambda condition, chosen, other: chosen if condition else other, 3),
    "Cast": _cast,
    "StopGradient": lambda _, array: array,
    "ZerosLike": lambda _, array: np.zeros_like(array),
    "OnesLike": lambda _, array: np.ones_like(array),
    "Pack": lambda node, *arrays: np.stack(arrays, node.attrs["axis"].i),
    "Unpack": lambda node, array: list(np.moveaxis(array, node.attrs["axis"].i, 0)),
    "ConcatV2": lambda _, *arrays: np.concatenate(arrays[:-1], _ints(arrays[-1])[0]),
    "Reshape": lambda _, array, shape: array.reshape(_ints(shape)),
    "ExpandDims": lambda _, array, axis: np.expand_dims(array, _ints(axis)[0]),
    "Squeeze": lambda node, array: np.squeeze(array, tuple(node.attrs["squeeze_dims"].list.i) or None),
    "Transpose": lambda _, array, order: np.transpose(array, _ints(order)),
    "ReverseV2": lambda _, array, axes: np.flip(array, tuple(_ints(axes))),
    "InvertPermutation": lambda _, order: np.argsort(_ints(order)).astype(object),
    "BroadcastArgs": lambda _, *shapes: np.array(sizes.broadcast_shapes([list(shape) for shape in shapes]), object),
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "SplitV": _split,
    "GatherV2": _gather,
    "DynamicStitch": _stitch,
    "ConcatOffset": _concat_offsets,
    "ListDiff": _list_difference,
    "Prod": _reduce(operator.mul, 1),
    "Sum": _reduce(operator.add, 0),
    "Fill": _fill,
    "Range": _range,
}
