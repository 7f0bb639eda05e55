"""Writing a loop or a conditional for one slice. Its functions are planned like the step, but may hold no exchange."""

from collections.abc import Sequence

import tensorflow as tf

from rerail.split import sizes
from rerail.split.building import types_attr, unknown_shapes_attr
from rerail.split.graph import EXCHANGE, Graph, Layout, Node, Tensor, argument
from rerail.split.inference import LOOPS
from rerail.split.layouts import Layouts
from rerail.split.lowering import Lowering, UncuttableError
from rerail.split.rules.lists import own_blank
from rerail.split.rules.table import Cut, Slice
from rerail.split.sizes import Symbol


def write(outer: Lowering, part: Slice) -> Sequence[Tensor]:
    """Writes the op for one slice. The sizes that its functions need from outside become further inputs."""
    node, is_loop = part.node, part.node.op in LOOPS
    told: dict[str, dict[Symbol, Tensor]] = {}
    graphs = {
        attr: _function(node, layouts, [None] if attr == "cond" else part.cut.outputs, told.setdefault(attr, {}))
        for attr, layouts in outer.layouts.bodies[node].items()
    }
    symbols = sorted({symbol for arguments in told.values() for symbol in arguments})
    for attr, graph in graphs.items():
        added = [told[attr].get(symbol) or argument(symbol.name, tf.int64) for symbol in symbols]
        graph.arguments += added
        if attr == "body":
            graph.results += added

    inputs = [
        _in_layout(part, tensor, node.outputs[place] if is_loop else tensor, part.cut.inputs.get(place))
        for place, tensor in enumerate(node.inputs)
    ]
    inputs += [part.measures.tensor(sizes.of(symbol)) for symbol in symbols]
    results = inputs if is_loop else graphs["then_branch"].results
    attrs = {"T": types_attr(inputs)} if is_loop else {"Tin": types_attr(inputs[1:]), "Tout": types_attr(results)}
    attrs["output_shapes"] = unknown_shapes_attr(len(results))
    made = part.build.copy(node, inputs, attrs).produce(tensor.dtype for tensor in results)
    made.callees = dict(graphs)
    return made.outputs[: len(node.outputs)]


def _function(node: Node, layouts: Layouts, wanted: Sequence[Layout], told: dict[Symbol, Tensor]) -> Graph:
    def outside(symbol: Symbol) -> Tensor:
        return told.setdefault(symbol, argument(symbol.name, tf.int64))

    lowering = Lowering(layouts, outside, write)
    lowering.run()
    inner = lowering.part(node, Cut({}, []))
    results = zip(layouts.inferred.graph.results, node.outputs, wanted, strict=False)
    try:
        graph = lowering.finish([_in_layout(inner, *result) for result in results])
    except UncuttableError:
        raise UncuttableError({node.name}) from None
    if any(made.op == EXCHANGE for made in graph.nodes):
        raise UncuttableError({node.name})
    return graph


def _in_layout(part: Slice, tensor: Tensor, filled: Tensor, layout: Layout) -> Tensor:
    """The tensor in this layout. A container that is still blank gets its dims from `filled`, which it will become."""
    if tensor.blank and isinstance(layout, int):
        return own_blank(part, tensor, filled.shape, layout)
    return part.form(tensor, layout)
