"""Running a kernel that fails on a slice without rows, or that leaves its result unset there."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from rerail.split import sizes
from rerail.split.graph import Tensor
from rerail.split.rules.table import Slice

_SPARE_ROWS = sizes.maximum(1 - sizes.OWN_ROWS, 0)


def filled(part: Slice, places: Iterable[int]) -> dict[int, Tensor]:
    """These cut inputs, each with one element more along its cut axis if the slice has no rows."""
    build, found = part.build, {}
    for place in places:
        axis, rank = part.cut.inputs[place], part.node.inputs[place].rank
        added = tuple(size for other in range(rank) for size in (0, _SPARE_ROWS if other == axis else 0))
        paddings = build.op("Reshape", part.measures.shape(added, None, tf.int32), build.constant([-1, 2]))
        found[place] = build.op("Pad", part.input(place), paddings)
    return found


def never_empty(part: Slice) -> Sequence[Tensor]:
    """Gives an empty slice one row of zeros, and takes that row off the outputs again.

    A tensor with an arrangement, such as what a kernel keeps for its gradient, is passed on as it is.
    """
    node, build = part.node, part.build
    outputs = list(part.copy(filled(part, [place for place in part.cut.inputs if not node.inputs[place].arrangement])))
    for tensor, axis in zip(node.outputs, part.cut.outputs, strict=True):
        if isinstance(axis, int) and not tensor.arrangement:
            dims = tuple(dim if other == axis else -1 for other, dim in enumerate(tensor.shape))
            begin, size = build.constant([0] * tensor.rank), part.measures.shape(dims, axis, tf.int32)
            outputs[tensor.index] = build.op("Slice", outputs[tensor.index], begin, size)
    return outputs
