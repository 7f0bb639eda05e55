"""Ops that look values up, or add them up, by index."""

from collections.abc import Hashable, Sequence

from rerail.split import sizes, values
from rerail.split.graph import Combine, Node, Tensor
from rerail.split.rules import empty
from rerail.split.rules.table import RANKLESS, Cut, Local, Slice, Ways, inserting, keeping, labelled, rule
from rerail.split.sizes import Size

_SMALL = 1 << 16
"""The elements up to which a dense sum over all slices is always cheap enough to exchange."""


@rule("GatherV2")
def _gather(node: Node) -> Ways | None:
    table, indices, named = node.inputs
    if (axes := values.numbers(named)) is None or not table.rank:
        return None
    axis, shared = axes[0] % table.rank, node.attrs["batch_dims"].i
    shared += indices.rank if shared < 0 else 0
    own: list[Hashable] = [("index", place) for place in range(shared, indices.rank)]
    before, after = range(axis), range(axis + 1, table.rank)
    return labelled(node, {0: [*before, None, *after], 1: [*range(shared), *own]}, [[*before, *own, *after]])


@rule("ResourceGather", RANKLESS)
def _gather_from_variable(node: Node) -> Ways | None:
    indices, traced = node.inputs[1].dims, node.output.traced
    if indices is None or traced is None or node.attrs["batch_dims"].i:
        return None
    return keeping(node, [1], range(len(indices)), [[*indices, *traced[len(indices) :]]])


@rule("LookupTableFindV2", RANKLESS)
def _look_up(node: Node) -> Ways | None:
    """The default value is a scalar exactly where the table's values are."""
    keys, traced = node.inputs[1].dims, node.output.traced
    if keys is None or node.inputs[2].dims != () or (traced is not None and len(traced) != len(keys)):
        return None
    return keeping(node, [1], range(len(keys)), [keys])


@rule("GatherNd")
def _gather_nd(node: Node) -> Ways | None:
    table, indices = node.inputs
    *leading, depth = indices.shape
    if not isinstance(depth, int):
        return None
    return keeping(node, [1], range(len(leading)), [[*leading, *table.shape[depth:]]])


@rule("OneHot")
def _one_hot(node: Node) -> Ways:
    (depth,) = values.described(node.inputs[1], 1)
    return inserting(node, [0], node.attrs["axis"].i, depth)


def _is_worth_summing(shape: Sequence[Size], data: Tensor) -> bool:
    """Whether a dense result is no larger than its data. An embedding's gradient is better gathered as rows."""
    size, given = sizes.product(shape), sizes.product(data.shape)
    return isinstance(size, int) and (size <= _SMALL or sizes.is_natural(given - size))


def _summed_widely(place: int) -> Local:
    def local(part: Slice) -> Sequence[Tensor]:
        widened = {place: part.build.widened(part.input(place))} if part.cut.outputs[0] is Combine.SUM else {}
        return [part.build.op(part.node.op, *part.inputs(widened))]

    return local


def _is_gradient_of_gather_by_rows(segments: Tensor) -> bool:
    """Whether these are the segments of the gradient of a gather with `batch_dims`, where each row has its own run.

    It is known by the very ops with which TensorFlow adds each row's offset to the indices.
    """

    def leads(*path: tuple[str, int]) -> bool:
        tensor = segments
        for op, place in path:
            if tensor.node.op != op or place >= len(tensor.node.inputs):
                return False
            tensor = tensor.node.inputs[place]
        return True

    offsets = ("Reshape", 0), ("AddV2", 1)
    return (
        "gradient" in segments.node.name
        and leads(*offsets, ("Reshape", 0), ("Mul", 0), ("Range", 0))
        and leads(*offsets, ("Reshape", 1), ("ConcatV2", 0), ("Tile", 0))
    )


def _own_segments(part: Slice) -> Sequence[Tensor]:
    (first, count), segments = part.measures.span(part.node.output.shape[0]), part.input(1)
    own = part.build.op("Sub", segments, part.build.cast(first, segments.dtype))
    return [part.build.op(part.node.op, part.input(0), own, count)]


@rule("UnsortedSegmentSum")
def _segment_sum(node: Node) -> Ways | None:
    data, segments, count = node.inputs
    if (counts := values.elements(count)) is None:
        return None
    shape = [*counts, *data.shape[segments.rank :]]
    if _is_gradient_of_gather_by_rows(segments) and (indices := segments.node.inputs[0].dims):
        return Ways([shape], [Cut({0: 0, 1: 0}, [0], indices[:1])], _own_segments)
    axes = range(segments.rank) if _is_worth_summing(shape, data) else []
    cuts = [Cut({0: axis, 1: axis}, [Combine.SUM]) for axis in axes]
    cuts += [Cut({0: axis}, [axis - segments.rank + 1]) for axis in range(segments.rank, data.rank)]
    return Ways([shape], cuts, _summed_widely(0))


@rule("ScatterNd")
def _scatter(node: Node) -> Ways | None:
    indices, updates, wanted = node.inputs
    if (shape := values.elements(wanted)) is None:
        return None
    axes = range(indices.rank - 1) if updates.dtype.is_numeric and _is_worth_summing(shape, updates) else []
    return Ways([shape], [Cut({0: axis, 1: axis}, [Combine.SUM]) for axis in axes], _summed_widely(1))


@rule("DenseBincount")
def _count_in_rows(node: Node) -> Ways | None:
    """The weights are empty where there are none."""
    given, bins, weights = node.inputs
    if given.rank != 2 or weights.shape not in (given.shape, (0,)):
        return None
    shape = [given.shape[0], *values.described(bins, 1)]
    return keeping(node, [0, 2] if weights.rank == 2 else [0], [0], [shape])


@rule("TensorScatterUpdate TensorScatterAdd TensorScatterMax TensorScatterMin")
def _scatter_into(node: Node) -> Ways:
    """The axes that the indices leave alone can be cut."""
    table, indices, updates = node.inputs
    if not isinstance(depth := indices.shape[-1], int):
        return Ways([table.shape])
    shift = updates.rank - table.rank
    cuts = [Cut({0: axis, 2: axis + shift}, [axis]) for axis in range(depth, table.rank)]
    return Ways([table.shape], cuts, empty.never_empty)


@rule("SparseToDense")
def _sparse_to_dense(node: Node) -> Ways:
    """A sparse input is gathered. This rule lets what is computed from it be cut again."""
    return Ways([values.elements(node.inputs[1])])


@rule("SparseTensorDenseMatMul")
def _sparse_product(node: Node) -> Ways | None:
    if (shape := values.elements(node.inputs[2])) is None:
        return None
    return Ways([[shape[node.attrs["adjoint_a"].b], node.inputs[3].shape[not node.attrs["adjoint_b"].b]]])


@rule("RaggedTensorToTensor")
def _ragged_to_dense(node: Node) -> Ways | None:
    """A ragged tensor is gathered. This rule lets what is computed from it be cut again."""
    wanted, traced = values.elements(node.inputs[0]), node.output.traced
    if traced is None or not wanted:
        return None
    rows: Size | None = wanted[0] if sizes.is_natural(wanted[0]) else None
    if wanted[0] == -1 and node.attrs["row_partition_types"].list.s[0] == b"ROW_SPLITS":
        rows = node.inputs[3].shape[0] - 1
    elif wanted[0] == -1 and (first := values.elements(node.inputs[3])):
        rows = first[0]
    return Ways([[rows, *traced[1:]]])
