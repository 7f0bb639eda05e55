"""Running a kernel that fails on a slice without rows, or that leaves its result unset there."""

from collections.abc import Sequence

import tensorflow as tf

from rerail.split import sizes
from rerail.split.graph import Node, Tensor
from rerail.split.rules.table import Cut, Slice, inputs_of

_SPARE_ROWS = sizes.maximum(1 - sizes.OWN_ROWS, 0)


def filled(part: Slice, node: Node, cut: Cut) -> dict[int, Tensor]:
    """The cut inputs, each with one element more along its cut axis if the slice has no rows."""
    build, found = part.build, {}
    for place, axis in cut.inputs.items():
        tensor = node.inputs[place]
        added = tuple(size for other in range(tensor.rank) for size in (0, _SPARE_ROWS if other == axis else 0))
        paddings = build.op("Reshape", part.shape(added, None, tf.int32), build.constant([-1, 2]))
        found[place] = build.op("Pad", part.input(place), paddings)
    return found


def trimmed(part: Slice, node: Node, cut: Cut, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs without what `filled` has added."""
    build, found = part.build, list(outputs)
    for index, (tensor, axis) in enumerate(zip(node.outputs, cut.outputs, strict=True)):
        if isinstance(axis, int):
            size = tuple(dim if other == axis else -1 for other, dim in enumerate(tensor.shape))
            begin = build.constant([0] * tensor.rank)
            found[index] = build.op("Slice", outputs[index], begin, part.shape(size, axis, tf.int32))
    return found


def never_empty(part: Slice, node: Node, cut: Cut) -> Sequence[Tensor]:
    return trimmed(part, node, cut, part.build.copy(node, inputs_of(part, node, filled(part, node, cut))).outputs)
