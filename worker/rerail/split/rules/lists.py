"""TensorLists, which carry a loop's inputs and outputs, and Optionals, which carry a branch's values to its gradient.

Such a container has the dims of its elements, and it is cut where they are. It can be neither gathered nor cut once it
is filled, so the planner runs whole the ops that would need that.
"""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from rerail.split import sizes, values
from rerail.split.building import unknown_shapes_attr
from rerail.split.graph import Dims, Layout, Node, Tensor
from rerail.split.rules.table import CONTAINERS, RANKLESS, Cut, Slice, Ways, keeping, rule, with_own_shape


def own_blank(part: Slice, blank: Tensor, dims: Dims, layout: Layout) -> Tensor:
    """A container like `blank`, for one slice's parts of elements that have these dims."""
    maker = blank.node
    if maker.op not in ("EmptyTensorList", "TensorListReserve"):
        return part.form(blank, None)
    shape = part.measures.shape(dims, layout, maker.inputs[0].dtype)
    return part.build.copy(maker, [shape, part.form(maker.inputs[1], None)]).output


def _declared(shape: Tensor) -> Dims | None:
    """The dims that an `element_shape` input gives, if it gives them all."""
    dims = values.elements(shape)
    return tuple(dims) if dims is not None and shape.rank == 1 and all(map(sizes.is_natural, dims)) else None


@rule("EmptyTensorList TensorListReserve", CONTAINERS, RANKLESS)
def _new_list(node: Node) -> Ways:
    def local(part: Slice) -> Sequence[Tensor]:
        return [own_blank(part, node.output, node.output.shape, part.cut.outputs[0])]

    dims = _declared(node.inputs[0])
    return Ways([dims], [Cut({}, [axis]) for axis in range(len(dims or ()))], local, blank=[True])


@rule("TensorListFromTensor", CONTAINERS)
def _list_of_rows(node: Node) -> Ways:
    dims = node.inputs[0].shape[1:]
    return Ways([dims], [Cut({0: axis + 1}, [axis]) for axis in range(len(dims))], with_own_shape(1))


@rule("TensorListPushBack TensorListSetItem", CONTAINERS, RANKLESS)
def _put(node: Node) -> Ways | None:
    container, item, last = node.inputs[0], node.inputs[-1], len(node.inputs) - 1
    if item.dims is None or not (container.blank or container.dims == item.dims):
        return None

    def local(part: Slice) -> Sequence[Tensor]:
        return part.copy({0: own_blank(part, container, item.shape, part.cut.outputs[0])} if container.blank else {})

    same = node.op == "TensorListPushBack" and (container.blank or values.are_equal(container.value, item.value))
    ways = keeping(node, [last] if container.blank else [0, last], range(item.rank), [item.dims], local)
    return replace(ways, values=[item.value if same else None])


@rule("TensorListGetItem TensorListPopBack TensorListStack", CONTAINERS, RANKLESS)
def _take(node: Node) -> Ways | None:
    """The last input is the shape of the zeros that stand for an element that was never set."""
    container = node.inputs[0]
    if (dims := container.dims) is None:
        return None

    def local(part: Slice) -> Sequence[Tensor]:
        return part.copy({len(node.inputs) - 1: part.measures.shape(dims, part.cut.inputs[0], tf.int32)})

    if node.op == "TensorListStack":
        return Ways([[None, *dims]], [Cut({0: axis}, [axis + 1]) for axis in range(len(dims))], local)
    ways = keeping(node, [0], range(len(dims)), [dims] * len(node.outputs), local)
    return replace(ways, values=[container.value] * len(node.outputs))


@rule("TensorListLength", CONTAINERS)
def _length(node: Node) -> Ways:
    return Ways([()], [Cut({0: axis}, [None]) for axis in range(node.inputs[0].rank)])


@rule("OptionalNone", CONTAINERS)
def _nothing(node: Node) -> Ways:
    return Ways(blank=[True])


@rule("OptionalFromValue OptionalGetValue", CONTAINERS)
def _optional(node: Node) -> Ways | None:
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        return None

    def local(part: Slice) -> Sequence[Tensor]:
        return part.copy(attrs={"output_shapes": unknown_shapes_attr(1)} if "output_shapes" in node.attrs else None)

    (given,) = node.inputs
    return replace(keeping(node, [0], range(given.rank), [given.shape], local), values=[given.value])
