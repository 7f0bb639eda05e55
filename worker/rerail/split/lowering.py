"""Writing the planned graph: whole nodes, nodes that run for each slice, and exchanges between them.

Every form of a tensor that could be wanted is written, and what nothing needs is dropped at the end.
"""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from rerail.split import sizes, values
from rerail.split.building import WIDENED, Builder, type_attr, types_attr
from rerail.split.graph import EXCHANGE, READS, SUM_TO, Combine, Graph, Layout, Node, Tensor, argument, needed
from rerail.split.graph_protos import AttrValue
from rerail.split.layouts import Layouts
from rerail.split.measuring import Measures
from rerail.split.rules.reductions import sum_to
from rerail.split.rules.table import Cut, Slice
from rerail.split.sizes import Symbol

_IMPOSSIBLE = "rerail.Impossible"


class UncuttableError(Exception):
    """These nodes must run whole, because their cuts need something that cannot be had."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(names)
        self.names = names


class Lowering:
    """Writes the planned graph of one function."""

    def __init__(
        self,
        layouts: Layouts,
        outside: Callable[[Symbol], Tensor],
        control_flow: Callable[["Lowering", Slice], Sequence[Tensor]],
    ) -> None:
        """`outside` gives the sizes that the function is told, and `control_flow` writes a cut loop or conditional."""
        self.layouts, self._outside, self._control_flow = layouts, outside, control_flow
        self._nodes: list[Node] = []
        self._forms: dict[Tensor, dict[Layout, Tensor]] = {}
        self._awaited: dict[Node, list[Node]] = {}
        """For each traced stateful node, the planned ones that a write after it must wait for."""
        self._writes: dict[Node, list[Node]] = {}
        """For each traced stateful node, the planned ones that a read after it must wait for."""
        self.measures = Measures(self._nodes.append, layouts.inferred.setting.rows, self._find)
        self.exchanged: dict[Node, Tensor] = {}
        """The traced tensor that each exchange makes whole."""
        self.arguments = [self._argument(tensor) for tensor in layouts.inferred.graph.arguments]

    def run(self) -> None:
        for node in self.layouts.inferred.graph.nodes:
            first = len(self._nodes)
            for cut in [self.layouts.cuts[node]] if node in self.layouts.cuts else self.layouts.parts.get(node, ()):
                self._record(node, cut.outputs, self._for_each_slice(self.part(node, cut)))
            if node not in self.layouts.cuts:
                self._record(node, [None] * len(node.outputs), self._whole(node))
            if node.stateful:
                self._order(node, [made for made in self._nodes[first:] if made.stateful])

    def finish(self, results: list[Tensor]) -> Graph:
        """The graph of what these planned tensors and the function's effects need."""
        nodes = needed(self._nodes, results)
        if impossible := {node.name for node in nodes if node.op == _IMPOSSIBLE}:
            raise UncuttableError(impossible)
        return Graph(self.arguments, nodes, results)

    def part(self, node: Node, cut: Cut) -> Slice:
        build = Builder(self._nodes.append, node, per_slice=True)
        return Slice(node, cut, build, self.measures, functools.partial(self.form, user=node))

    def form(self, tensor: Tensor, layout: Layout, user: Node) -> Tensor:
        """The planned tensor that is this traced one in this layout."""
        forms = self._forms[tensor]
        if layout not in forms:
            forms[layout] = self._exchange(tensor, user) if layout is None else self._from_whole(tensor, layout, user)
        return forms[layout]

    def _argument(self, tensor: Tensor) -> Tensor:
        layout = self.layouts.of.get(tensor)
        dtype = tf.float32 if layout is Combine.SUM and tensor.dtype in WIDENED else tensor.dtype
        made = argument(tensor.node.name, dtype, per_slice=layout is not None)
        self._forms[tensor] = {layout: made}
        return made

    def _record(self, node: Node, layouts: Sequence[Layout], made: Sequence[Tensor]) -> None:
        for tensor, layout, form in zip(node.outputs, layouts, made, strict=True):
            self._forms.setdefault(tensor, {})[layout] = form

    def _order(self, node: Node, made: list[Node]) -> None:
        """Orders the planned copies of a stateful node. Reads do not wait for each other, although TensorFlow takes a
        loop's reads for writes."""
        only_reads = node.op in READS or node in self.layouts.cuts
        earlier = list(dict.fromkeys(copy for source in node.after for copy in self._awaited[source]))
        writes = list(dict.fromkeys(copy for source in node.after for copy in self._writes[source]))
        for copy in made:
            copy.after = writes if only_reads else earlier
        self._awaited[node] = [*made, *earlier] if only_reads else made
        self._writes[node] = writes if only_reads else made

    def _for_each_slice(self, part: Slice) -> Sequence[Tensor]:
        node, ways = part.node, self.layouts.inferred.ways.get(part.node)
        if node in self.layouts.inferred.bodies:
            return self._control_flow(self, part)
        if Combine.SUM in part.cut.inputs.values():
            return [_on_terms(part)]
        outputs = ways.local(part) if ways and ways.local else part.copy()
        return [
            part.build.widened(made) if layout is Combine.SUM else made
            for made, layout in zip(outputs, part.cut.outputs, strict=True)
        ]

    def _whole(self, node: Node) -> Sequence[Tensor]:
        build = Builder(self._nodes.append, node)
        if node.op != "Const" and node.outputs and not node.stateful and not node.callees:
            known = [self._from_value(build, tensor) for tensor in node.outputs]
            if len(found := [tensor for tensor in known if tensor]) == len(known):
                return found
        if node.op == "Assert":  # The rows that an assertion would print are not worth a gather.
            left_out = [
                place and isinstance(self.layouts.of.get(tensor), int) for place, tensor in enumerate(node.inputs)
            ]
            inputs = [
                build.constant(b"(rows of the batch)", tf.string) if left else self.form(tensor, None, node)
                for tensor, left in zip(node.inputs, left_out, strict=True)
            ]
            return build.copy(node, inputs, {"T": types_attr(inputs[1:])}).outputs
        inputs = [self.form(tensor, None, node) for tensor in node.inputs]
        if node.op == "While" and self.layouts.inferred.bodies[node]["body"].has_stateful_draws():
            # Iterations that overlap would take their numbers in an order that differs from worker to worker.
            return build.copy(node, inputs, {"parallel_iterations": AttrValue(i=1)}).outputs
        return [sum_to(build, *inputs)] if node.op == SUM_TO else build.copy(node, inputs).outputs

    def _from_value(self, build: Builder, tensor: Tensor) -> Tensor | None:
        """Writes a tensor whose value is known, as a constant or from sizes.
        A shape then needs no gather of its tensor."""
        if tensor.value is None or tensor.dtype == tf.variant:
            return None
        if values.numbers(tensor) is not None:
            return build.constant(tensor.value, tensor.dtype)
        if tensor.node.op in values.SHAPE_OPS and tensor.value.ndim:
            return self.measures.shape(tuple(tensor.value), None, tensor.dtype)
        if tensor.node.op in values.SHAPE_OPS:
            return build.cast(self.measures.tensor(tensor.value.item()), tensor.dtype)
        return None

    def _exchange(self, tensor: Tensor, user: Node) -> Tensor:
        own = self._forms[tensor][self.layouts.of[tensor]]
        if tensor.dtype == tf.variant or tensor.arrangement:
            return self._impossible(tensor, tensor.node)
        node = Node(tensor.node.name, EXCHANGE, [own], origin=self.layouts.users.get(tensor, user)).produce([own.dtype])
        self._nodes.append(node)
        self.exchanged[node] = tensor
        return Builder(self._nodes.append, tensor.node).cast(node.output, tensor.dtype)

    def _from_whole(self, tensor: Tensor, layout: int | Combine, user: Node) -> Tensor:
        if tensor.dtype == tf.variant or tensor.dims is None or tensor.arrangement:
            return self._impossible(tensor, user)
        whole, build = self.form(tensor, None, user), Builder(self._nodes.append, tensor.node, per_slice=True)
        if isinstance(layout, Combine):  # The first slice's term is the tensor, and the others' are zero.
            is_first = build.op("Equal", self.measures.tensor(sizes.SLICE), self.measures.tensor(0))
            return build.widened(build.op("SelectV2", is_first, whole, build.op("ZerosLike", whole)))
        if not self.layouts.inferred.setting.divides(tensor.dims[layout]):
            return self._impossible(tensor, user)
        first, count = self.measures.span(tensor.dims[layout])
        begin = build.vector([first if axis == layout else 0 for axis in range(tensor.rank)], tf.int64)
        size = build.vector([count if axis == layout else -1 for axis in range(tensor.rank)], tf.int64)
        return build.op("Slice", whole, begin, size)

    def _impossible(self, tensor: Tensor, culprit: Node) -> Tensor:
        self._nodes.append(Node(culprit.name, _IMPOSSIBLE, []).produce([tensor.dtype]))
        return self._nodes[-1].output

    def _find(self, symbol: Symbol) -> Tensor | None:
        source = symbol.source
        if symbol.operands:
            return None
        if not isinstance(source, Tensor) or source not in self._forms:
            return self._outside(symbol)
        # A dim other than the cut one is the same in each slice, so it can be measured there.
        layouts = [layout for layout in self._forms[source] if symbol.kind == "dim" and layout != symbol.place]
        layout = layouts[0] if layouts else None
        form = self.form(source, layout, source.node)
        build = Builder(self._nodes.append, source.node, per_slice=layout is not None)
        if symbol.kind == "dim":
            return build.element(build.op("Shape", form, out_type=tf.int64), symbol.place)
        return build.cast(build.element(build.op("Reshape", form, build.constant([-1])), symbol.place), tf.int64)


def _on_terms(part: Slice) -> Tensor:
    """Applies a linear op to one slice's terms, which are in float32 where the op's type is half precision."""
    node, build = part.node, part.build
    dtype = tf.float32 if node.output.dtype in WIDENED else node.output.dtype
    inputs = [build.widened(part.input(place)) for place in range(len(node.inputs))]
    if node.op == "Cast":
        return build.cast(inputs[0], dtype)
    if node.op == SUM_TO:
        return sum_to(build, *inputs)
    return build.copy(node, inputs, {"T": type_attr(dtype)}).produce([dtype]).output
