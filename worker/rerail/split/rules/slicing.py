"""Ops that join, pad or take ranges of some axes. They can be cut along the axes that they leave whole."""

from collections.abc import Sequence

from rerail.split import sizes, values
from rerail.split.graph import Dims, Node, Tensor
from rerail.split.rules.empty import never_empty
from rerail.split.rules.table import Cut, Slice, Ways, keeping, linear, rule, with_own_shape
from rerail.split.sizes import Size

linear("ConcatV2", slice(-1))
linear("Pad Slice StridedSlice", 0)
linear("StridedSliceGrad", 4)


def _beside(node: Node, places: Sequence[int], axis: int, lengths: Sequence[Size | None]) -> Ways:
    """The ways of an op that changes only the length of one axis."""
    given = node.inputs[places[0]].shape
    axis %= len(given)
    shapes = [[*given[:axis], length, *given[axis + 1 :]] for length in lengths]
    return keeping(node, places, [other for other in range(len(given)) if other != axis], shapes)


@rule("ConcatV2")
def _concat(node: Node) -> Ways | None:
    *parts, named = node.inputs
    if (axis := values.numbers(named)) is None or len({part.rank for part in parts}) > 1 or not parts[0].rank:
        return None
    return _beside(node, range(len(parts)), axis[0], [sum(part.shape[axis[0]] for part in parts)])


@rule("Split")
def _split(node: Node) -> Ways | None:
    if (axis := values.numbers(node.inputs[0])) is None:
        return None
    length = sizes.floor_divided(node.inputs[1].shape[axis[0]], len(node.outputs))
    return _beside(node, [1], axis[0], [length] * len(node.outputs))


@rule("SplitV")
def _split_unevenly(node: Node) -> Ways | None:
    if (axis := values.numbers(node.inputs[2])) is None:
        return None
    lengths = values.elements(node.inputs[1]) or [-1] * len(node.outputs)
    return _beside(node, [0], axis[0], [length if sizes.is_natural(length) else None for length in lengths])


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(node: Node) -> Ways | None:
    if (paddings := values.elements(node.inputs[1])) is None:
        return None
    added = [before + after for before, after in zip(paddings[::2], paddings[1::2], strict=True)]
    sign = -1 if node.op == "MirrorPadGrad" else 1
    shape = [dim + sign * more for dim, more in zip(node.inputs[0].shape, added, strict=True)]
    kept = [axis for axis, more in enumerate(added) if more == 0]
    return keeping(node, [0], kept, [shape], never_empty if node.op.startswith("Mirror") else None)


@rule("Slice")
def _slice(node: Node) -> Ways | None:
    given, begins, lengths = node.inputs[0].shape, values.elements(node.inputs[1]), values.elements(node.inputs[2])
    if begins is None or lengths is None:
        return None
    shape = [
        dim - begin if length == -1 else length if sizes.is_natural(length) else None
        for dim, begin, length in zip(given, begins, lengths, strict=True)
    ]

    def local(part: Slice) -> Sequence[Tensor]:
        own = tuple(-1 if axis == part.cut.inputs[0] else length for axis, length in enumerate(lengths))
        return part.copy({2: part.measures.shape(own, None, node.inputs[2].dtype)})

    kept = [axis for axis, dim in enumerate(given) if begins[axis] == 0 and shape[axis] == dim]
    return keeping(node, [0], kept, [shape], local)


@rule("StridedSlice")
def _strided_slice(node: Node) -> Ways | None:
    if (found := _strided(node, node.inputs[0].shape)) is None:
        return None
    shape, kept = found
    return Ways([shape], [Cut({0: old}, [new]) for old, new in kept.items()])


@rule("StridedSliceGrad")
def _strided_slice_gradient(node: Node) -> Ways | None:
    if (shape := values.elements(node.inputs[0])) is None:
        return None
    _, kept = _strided(node, tuple(shape)) or ([], {})
    return Ways([shape], [Cut({4: new}, [old]) for old, new in kept.items()], with_own_shape(0))


def _strided(node: Node, given: Dims) -> tuple[list[Size | None], dict[int, int]] | None:
    """The shape of a strided slice, and where it puts each axis that it takes in full.

    An end that lies beyond an axis is moved back to the axis's end, so the whole batch's bounds fit a slice too.
    """
    begins, ends, strides = (values.elements(tensor) for tensor in node.inputs[1:4])
    if begins is None or ends is None or strides is None:
        return None
    places = range(len(begins))
    named = sum(
        not (values.flagged(node, "ellipsis", place) or values.flagged(node, "new_axis", place)) for place in places
    )
    shape: list[Size | None] = []
    kept: dict[int, int] = {}
    axis = 0

    def keep(count: int) -> None:
        nonlocal axis
        for _ in range(count):
            kept[axis] = len(shape)
            shape.append(given[axis])
            axis += 1

    for place in places:
        if values.flagged(node, "ellipsis", place):
            keep(len(given) - named)
        elif values.flagged(node, "new_axis", place):
            shape.append(1)
        elif values.flagged(node, "shrink_axis", place):
            axis += 1
        else:
            begin = None if values.flagged(node, "begin", place) else begins[place]
            end = None if values.flagged(node, "end", place) else ends[place]
            if strides[place] == 1 and begin in (None, 0) and (end is None or sizes.is_natural(end - given[axis])):
                keep(1)
            else:
                shape.append(_length(given[axis], begin, end, strides[place]))
                axis += 1
    keep(len(given) - axis)
    return shape, kept


def _length(dim: Size, begin: Size | None, end: Size | None, stride: Size) -> Size | None:
    if (
        isinstance(dim, int)
        and isinstance(begin, int | None)
        and isinstance(end, int | None)
        and isinstance(stride, int)
    ):
        return len(range(dim)[begin:end:stride]) if stride else None
    if stride == -1 and begin is None and end is None:
        return dim
    first, last = 0 if begin is None else begin, dim if end is None else end
    inside = all(map(sizes.is_natural, (first, last - first, dim - last)))
    return last - first if stride == 1 and inside else None
