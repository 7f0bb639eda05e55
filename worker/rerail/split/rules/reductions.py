"""Ops that reduce axes, or that work along one axis and leave the others alone."""

from collections.abc import Sequence

import tensorflow as tf

from rerail.split import sizes, values
from rerail.split.building import Builder, type_attr
from rerail.split.graph import SUM_TO, Combine, Layout, Node, Tensor
from rerail.split.rules.table import Cut, Slice, Ways, keeping, labelled, linear, rule

_COMBINED = {
    "Sum": Combine.SUM,
    "Mean": Combine.SUM,
    "Max": Combine.MAX,
    "Any": Combine.MAX,
    "Min": Combine.MIN,
    "All": Combine.MIN,
}

linear(f"Sum {SUM_TO}", 0)


def _axes_in(tensor: Tensor, rank: int) -> set[int] | None:
    """The axes that a constant names, counted from the first."""
    axes = values.numbers(tensor)
    return None if axes is None else {axis % max(rank, 1) for axis in axes}


@rule("Sum Mean Max Min Any All Prod EuclideanNorm ArgMax ArgMin")
def _reduction(node: Node) -> Ways | None:
    given = node.inputs[0].shape
    if (reduced := _axes_in(node.inputs[1], len(given))) is None:
        return None
    keep = "keep_dims" in node.attrs and node.attrs["keep_dims"].b
    labels = [None if axis in reduced else axis for axis in range(len(given)) if keep or axis not in reduced]
    rounded = node.op == "Mean" and node.output.dtype.is_integer
    ways = labelled(node, {0: range(len(given))}, [labels], combine=None if rounded else _COMBINED.get(node.op))

    def local(part: Slice) -> Sequence[Tensor]:
        build = part.build
        if part.cut.outputs[0] is not Combine.SUM:
            return part.copy()
        term = build.op("Sum", build.widened(part.input(0)), part.input(1), keep_dims=keep)
        if node.op == "Sum":
            return [term]
        count = part.measures.size(sizes.product(given[axis] for axis in sorted(reduced)))
        return [build.op("RealDiv", term, build.scalar(count, term.dtype))]

    return Ways([[1 if label is None else given[label] for label in labels]], ways.cuts, local)


@rule(SUM_TO)
def _sum_to(node: Node) -> Ways | None:
    if (target := values.elements(node.inputs[1])) is None:
        return None
    given = node.inputs[0].shape
    dropped = len(given) - len(target)

    def local(part: Slice) -> Sequence[Tensor]:
        summed = part.build.widened(part.input(0)) if part.cut.outputs[0] is Combine.SUM else part.input(0)
        return [sum_to(part.build, summed, part.measures.shape(tuple(target), part.cut.outputs[0], tf.int32))]

    def layout(axis: int) -> Layout:
        return Combine.SUM if axis < dropped or target[axis - dropped] == 1 != given[axis] else axis - dropped

    return Ways([target], [Cut({0: axis}, [layout(axis)]) for axis in range(len(given))], local)


def sum_to(build: Builder, tensor: Tensor, shape: Tensor) -> Tensor:
    """Writes the op `SUM_TO` with TensorFlow's ops."""
    axes = build.op("BroadcastGradientArgs", shape, build.op("Shape", tensor, out_type=shape.dtype))
    return build.op("Reshape", build.op("Sum", tensor, axes), shape)


@rule("BiasAddGrad")
def _bias_gradient(node: Node) -> Ways:
    def local(part: Slice) -> Sequence[Tensor]:
        widened = part.build.widened(part.input(0))
        term = part.build.copy(node, [widened], {"T": type_attr(widened.dtype)})
        return term.produce([widened.dtype]).outputs

    shape = node.inputs[0].shape
    channels = 1 if node.attrs["data_format"].s == b"NCHW" else len(shape) - 1
    cuts = [Cut({0: axis}, [Combine.SUM]) for axis in range(len(shape)) if axis != channels]
    return Ways([[shape[channels]]], cuts, local)


@rule("L2Loss")
def _half_sum_of_squares(node: Node) -> Ways:
    return labelled(node, {0: range(node.inputs[0].rank)}, [[]], combine=Combine.SUM)


@rule("Softmax LogSoftmax")
def _softmax(node: Node) -> Ways:
    return keeping(node, [0], range(node.inputs[0].rank - 1), [node.inputs[0].shape])


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_axes(node: Node) -> Ways:
    """The last input names the axes."""
    shape = node.inputs[0].shape
    mixed = _axes_in(node.inputs[-1], len(shape))
    return keeping(node, [0], [] if mixed is None else sorted(set(range(len(shape))) - mixed), [shape])


@rule("TopKV2")
def _top_k(node: Node) -> Ways:
    *leading, _ = node.inputs[0].shape
    (count,) = values.described(node.inputs[1], 1)
    return keeping(node, [0], range(len(leading)), [[*leading, count]] * 2)


@rule("InTopKV2")
def _in_top_k(node: Node) -> Ways:
    return labelled(node, {0: ["rows", None], 1: ["rows"]}, [["rows"]])


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node) -> Ways | None:
    if any(tensor.rank != 2 for tensor in node.inputs):
        return None
    ways = labelled(node, {0: "rc", 1: "rc"}, ["r", "rc"], broadcasts=True)
    return Ways(ways.shapes, [cut for cut in ways.cuts if len(cut.inputs) == 2])


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(node: Node) -> Ways:
    return labelled(node, {0: "rc", 1: "r"}, ["r", "rc"])
