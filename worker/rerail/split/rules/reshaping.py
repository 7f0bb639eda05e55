"""Ops that give the same elements in another shape or order."""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from rerail.split import sizes, values
from rerail.split.graph import Dims, Node, Tensor
from rerail.split.rules.table import LIGHT, Cut, Rule, Slice, Ways, inserting, labelled, linear, rule, with_own_shape
from rerail.split.sizes import Size

linear("Reshape ExpandDims Squeeze Transpose", 0)
linear("Pack", slice(None))


def _keeps_arrangement(usual: Rule) -> Rule:
    """Wraps the rule of an op that may leave the first axis as it is, so that it passes an arrangement on."""

    def ways(node: Node) -> Ways | None:
        found, given = usual(node), node.inputs[0]
        if not (found and given.arrangement and (shape := found.shapes[0]) and shape[0] == given.shape[0]):
            return found
        cuts = [cut for cut in found.cuts if cut.inputs[0] == cut.outputs[0] == 0]
        return replace(found, cuts=cuts, arrangements=[given.arrangement])

    return ways


@rule("Reshape", LIGHT)
@_keeps_arrangement
def _reshape(node: Node) -> Ways | None:
    """A cut carries over between two axes before which there are equally many elements."""
    if (wanted := values.elements(node.inputs[1])) is None:
        return None
    given = node.inputs[0].shape
    shape = _fitted(given, wanted)
    before, after = _leading_products(given), _leading_products(shape)
    cuts = [
        Cut({0: old}, [new])
        for old, leading in enumerate(before)
        for new in range(len(shape))
        if leading == after[new] != 0
    ]
    return Ways([shape], cuts, with_own_shape(1))


def _leading_products(dims: Sequence[Size]) -> list[Size]:
    return [sizes.product(dims[:axis]) for axis in range(len(dims))]


def _fitted(given: Dims, wanted: list[Size]) -> list[Size]:
    """The shape, with the size in place of each entry that is -1 or that could be."""
    open_axes = [axis for axis, size in enumerate(wanted) if not sizes.is_natural(size)]
    shape, total = list(wanted), sizes.product(given)
    for axis in open_axes:
        others = sizes.product(size for other, size in enumerate(wanted) if other != axis)
        exact = sizes.quotient(total, others) if len(open_axes) == 1 else None
        shape[axis] = sizes.derived("fitted", (wanted[axis], total, others), natural=True) if exact is None else exact
    return shape


@rule("ExpandDims", LIGHT)
@_keeps_arrangement
def _expand_dims(node: Node) -> Ways | None:
    if (added := values.numbers(node.inputs[1])) is None:
        return None
    return inserting(node, [0], added[0], 1)


@rule("Squeeze", LIGHT)
@_keeps_arrangement
def _squeeze(node: Node) -> Ways | None:
    given = node.inputs[0].shape
    dropped = {axis % len(given) for axis in node.attrs["squeeze_dims"].list.i}
    if not dropped:
        if not all(isinstance(dim, int) for dim in given):
            return None  # The result's rank depends on the sizes at run time.
        dropped = {axis for axis, dim in enumerate(given) if dim == 1}

    def local(part: Slice) -> Sequence[Tensor]:
        """A slice of one row would lose its cut axis to a Squeeze that names no axes."""
        return [part.build.op("Reshape", part.input(0), part.own_shape(tf.int32))]

    return labelled(node, {0: range(len(given))}, [[axis for axis in range(len(given)) if axis not in dropped]], local)


@rule("Transpose", LIGHT)
def _transpose(node: Node) -> Ways | None:
    if (order := values.numbers(node.inputs[1])) is None:
        return None
    return labelled(node, {0: range(len(order))}, [[axis % len(order) for axis in order]])


@rule("Pack")
def _pack(node: Node) -> Ways:
    return inserting(node, range(len(node.inputs)), node.attrs["axis"].i, len(node.inputs))


@rule("Unpack")
def _unpack(node: Node) -> Ways:
    axes = range(node.inputs[0].rank)
    kept = [axis for axis in axes if axis != axes[node.attrs["axis"].i]]
    return labelled(node, {0: axes}, [kept] * len(node.outputs))
