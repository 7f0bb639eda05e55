"""Choosing how each node runs: whole, or for each slice by one of its cuts.

A first pass follows the batch's rows forward. A second goes backward, and finds the whole tensors that are only ever
used cut, such as a mean's gradient or a dropout mask, so that each slice makes just its own part of them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import tensorflow as tf

from rerail.split import sizes, values
from rerail.split.building import WIDENED
from rerail.split.graph import READS, Combine, Layout, Node, Tensor
from rerail.split.inference import LOOPS, Inferred
from rerail.split.rules.table import DRAWS, LIGHT, LINEAR, Cut

RESULTS = Node("the step's results", "", [])
"""A node that stands for the caller, as the user of what a function returns."""


@dataclass
class Layouts:
    inferred: Inferred
    banned: set[str]
    """The names of the nodes that must run whole."""
    of: dict[Tensor, int | Combine] = field(default_factory=dict)
    """The layouts in which tensors are computed. The others are whole."""
    cuts: dict[Node, Cut] = field(default_factory=dict)
    """The nodes that run only for each slice."""
    parts: dict[Node, list[Cut]] = field(default_factory=dict)
    """The whole nodes that also make parts of their outputs directly."""
    wanted: dict[Tensor, dict[Layout, None]] = field(default_factory=dict)
    """The layouts in which tensors are used, in a fixed order."""
    users: dict[Tensor, Node] = field(default_factory=dict)
    """For each tensor that is used whole, the first node that is the reason."""
    late: set[Node] = field(default_factory=set)
    """The nodes that must wait for an exchange."""
    drawn: dict[Tensor, int] = field(default_factory=dict)
    """The whole tensors that have random numbers for each row, such as a generator's images, with the rows' axes."""
    bodies: "dict[Node, dict[str, Layouts]]" = field(default_factory=dict)


_CutBodies: TypeAlias = tuple[dict[str, Layouts], Cut]
"""The layouts in a loop's or a conditional's functions, and its own cut."""


def choose(inferred: Inferred, arguments: Sequence[Layout], banned: set[str]) -> Layouts:
    """The nodes whose names are `banned` run whole."""
    layouts = _forward(inferred, arguments, banned, nested=False)
    _backward(layouts, [None] * len(inferred.graph.results))
    return layouts


def _forward(inferred: Inferred, arguments: Sequence[Layout], banned: set[str], *, nested: bool) -> Layouts:
    graph, layouts = inferred.graph, Layouts(inferred, banned)
    _note(layouts.of, graph.arguments, arguments)
    uses = Counter(graph.results)
    uses.update(tensor for node in graph.nodes if node.op not in values.SHAPE_OPS for tensor in node.inputs)
    for node in graph.nodes:
        if node.name in banned:
            continue
        if node in inferred.bodies:
            cut = _control_flow(node, layouts)
        else:
            cut = _best(node, layouts, layouts.of) or _linear(node, layouts, None if nested else uses)
            cut = cut or (None if nested else _on_draws(node, layouts))
        if cut:
            layouts.cuts[node] = cut
            _note(layouts.of, node.outputs, cut.outputs)
        if any(
            tensor.node in layouts.late or layouts.of.get(tensor) not in (None, cut.inputs.get(place) if cut else None)
            for place, tensor in enumerate(node.inputs)
            if node.op not in values.SHAPE_OPS
        ):
            layouts.late.add(node)
    return layouts


def _on_draws(node: Node, layouts: Layouts) -> Cut | None:
    """The cut for an op that sums over random rows. Other work on such rows stays whole, to be cut on demand."""
    if node.op in DRAWS and node.output.dims and node.output.dims[0] == layouts.inferred.setting.rows != 1:
        layouts.drawn[node.output] = 0
    elif cut := _best(node, layouts, layouts.drawn):
        if any(isinstance(layout, Combine) for layout in cut.outputs):
            return cut
        layouts.drawn.update(
            (tensor, axis) for tensor, axis in zip(node.outputs, cut.outputs, strict=True) if isinstance(axis, int)
        )
    return None


def _control_flow(node: Node, layouts: Layouts) -> Cut | None:
    """A loop or a conditional runs for each slice if its functions write nothing and need no exchange."""
    bodies = layouts.inferred.bodies[node]
    given = [axis if isinstance(axis := layouts.of.get(tensor), int) else None for tensor in node.inputs]
    if all(axis is None for axis in given) or not all(map(_writes_nothing, bodies.values())):
        return None
    crossing = [*node.inputs, *(tensor for body in bodies.values() for tensor in body.graph.results)]
    if any(tensor.arrangement for tensor in crossing):
        return None
    found = (_loop if node.op in LOOPS else _branches)(bodies, given, layouts.banned)
    if found is None:
        return None
    layouts.bodies[node], cut = found
    for tensor, layout in zip(node.outputs, cut.outputs, strict=True):
        if isinstance(layout, int) and not (tensor.dims and layouts.inferred.setting.divides(tensor.dims[layout])):
            return None
    return cut


def _loop(bodies: dict[str, Inferred], given: Sequence[Layout], banned: set[str]) -> _CutBodies | None:
    state, graph = list(given), bodies["body"].graph
    while True:
        body = _forward(bodies["body"], state, banned, nested=True)
        if (joined := _joined(state, [body.of.get(tensor) for tensor in graph.results])) is None:
            return None
        if joined == state:
            # What the loop hands on unchanged, and uses only cut, is cut once before it.
            passed = [result is tensor for tensor, result in zip(graph.arguments, graph.results, strict=True)]
            _backward(body, state, skipped=passed)
            for place, tensor in enumerate(graph.arguments):
                wanted = list(body.wanted.get(tensor, ()))
                if passed[place] and state[place] is None and tensor.dtype != tf.variant and len(wanted) == 1:
                    joined[place] = wanted[0] if isinstance(wanted[0], int) else None
        if joined == state:
            break
        state = joined
    condition = _forward(bodies["cond"], state, banned, nested=True)
    _backward(condition, [None])
    inputs = {place: layout for place, layout in enumerate(state) if layout is not None}
    return {"body": body, "cond": condition}, Cut(inputs, state)


def _branches(bodies: dict[str, Inferred], given: Sequence[Layout], banned: set[str]) -> _CutBodies | None:
    chosen = {attr: _forward(body, given[1:], banned, nested=True) for attr, body in bodies.items()}
    first, second = ([body.of.get(tensor) for tensor in body.inferred.graph.results] for body in chosen.values())
    if (results := _joined(first, second)) is None:
        return None
    for body in chosen.values():
        _backward(body, results)
    return chosen, Cut({place: axis for place, axis in enumerate(given) if place and axis is not None}, results)


def _note(known: dict[Tensor, int | Combine], tensors: Sequence[Tensor], layouts: Sequence[Layout]) -> None:
    known.update((tensor, layout) for tensor, layout in zip(tensors, layouts, strict=True) if layout is not None)


def _joined(first: Sequence[Layout], second: Sequence[Layout]) -> list[Layout] | None:
    """The layouts that both sides can take with no exchange, or None. Only a whole tensor can change its layout: it can
    be cut, or be one slice's term of a sum."""
    pairs = list(zip(first, second, strict=True))
    if any(None not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    joined = [right if left is None else left for left, right in pairs]
    return None if Combine.MAX in joined or Combine.MIN in joined else joined


def _writes_nothing(body: Inferred) -> bool:
    return all(
        all(map(_writes_nothing, body.bodies[node].values()))
        if node in body.bodies
        else node.op in READS or node.op == "Assert"
        for node in body.graph.nodes
        if node.stateful
    )


def _best(node: Node, layouts: Layouts, known: Mapping[Tensor, int | Combine]) -> Cut | None:
    """The cut that takes the most inputs as they are. Any other input that is cut will be gathered."""
    given = {place: known[tensor] for place, tensor in enumerate(node.inputs) if tensor in known}
    if not given or node not in layouts.inferred.ways:
        return None

    def agreeing(cut: Cut) -> int:
        return sum(cut.inputs.get(place) == layout for place, layout in given.items())

    return max(filter(agreeing, layouts.inferred.ways[node].cuts), key=agreeing, default=None)


def _linear(node: Node, layouts: Layouts, uses: Counter[Tensor] | None) -> Cut | None:
    """Keeps partial sums partial where that leaves less to exchange, or always if there are no `uses` to judge by."""
    given = {place: layouts.of[tensor] for place, tensor in enumerate(node.inputs) if tensor in layouts.of}
    if node.op not in LINEAR or not given or any(layout is not Combine.SUM for layout in given.values()):
        return None
    if node.op == "Cast" and not (uses is None and node.inputs[0].dtype.is_floating and node.output.dtype.is_floating):
        return None
    for run in LINEAR[node.op]:
        places = range(len(node.inputs))[run]
        if set(given) <= set(places) and (uses is None or _saves(node, list(given), places, uses)):
            return Cut(dict.fromkeys(places, Combine.SUM), [Combine.SUM])
    return None


def _saves(node: Node, partial: Sequence[int], places: range, uses: Counter[Tensor]) -> bool:
    """Whether keeping the sum partial through this op leaves less to exchange. Never in half precision, where a sum
    must be rounded, and may overflow, just where one process's would."""
    if node.op not in LIGHT or node.output.dtype in WIDENED or len(partial) < len(places) or node.output.dims is None:
        return False
    return all(
        uses[tensor] == 1 and _are_as_large(tensor, node.output) if place in places else tensor.value is not None
        for place, tensor in enumerate(node.inputs)
    )


def _are_as_large(left: Tensor, right: Tensor) -> bool:
    return left.dims is not None and right.dims is not None and sizes.product(left.dims) == sizes.product(right.dims)


def _backward(layouts: Layouts, results: Sequence[Layout], skipped: Sequence[bool] = ()) -> None:
    graph, wanted = layouts.inferred.graph, layouts.wanted

    def want(node: Node, cut: Cut | None, reason: Node | None = None) -> None:
        for place, tensor in enumerate(node.inputs[:1] if node.op == "Assert" else node.inputs):
            layout = cut.inputs.get(place) if cut else None
            wanted.setdefault(tensor, {})[layout] = None
            if layout is None:
                layouts.users[tensor] = reason or node

    for place, (tensor, layout) in enumerate(zip(graph.results, results, strict=True)):
        if not (skipped and skipped[place]):
            wanted.setdefault(tensor, {})[layout] = None
    for node in reversed(graph.nodes):
        uses = [(tensor.index, layout) for tensor in node.outputs for layout in wanted.get(tensor, ())]
        if (node.op in values.SHAPE_OPS and node.output.value is not None) or not (uses or node.stateful):
            continue
        if node in layouts.cuts and node in layouts.late and _gathers_better_before(node, layouts):
            del layouts.cuts[node], layouts.of[node.output]
            want(node, None, layouts.users.get(node.output, RESULTS))
            continue
        if node in layouts.cuts:
            want(node, layouts.cuts[node])
            continue
        parts = [_making(node, layouts, index, layout) for index, layout in uses]
        needs_whole = not parts or None in parts
        # Parts are taken from a tensor that is made whole anyway, but they cannot be taken from a container.
        if not needs_whole or any(tensor.dtype == tf.variant or tensor.arrangement for tensor in node.outputs):
            layouts.parts[node] = [cut for place, cut in enumerate(parts) if cut and cut not in parts[:place]]
        for cut in [*layouts.parts.get(node, ()), *[None] * needs_whole]:
            want(node, cut)


def _making(node: Node, layouts: Layouts, index: int, layout: Layout) -> Cut | None:
    """A cut by which a whole node makes this output in this layout."""
    ways = layouts.inferred.ways.get(node)
    if ways is None or node.name in layouts.banned or not isinstance(layout, int):
        return None
    return next((cut for cut in ways.cuts if cut.outputs[index] == layout), None)


def _gathers_better_before(node: Node, layouts: Layouts) -> bool:
    """Whether the node's output is only gathered, and gathering its input costs the same.

    That saves a round where its other inputs come from an exchange, as when a sparse gradient is clipped by its norm.
    """
    inputs = layouts.cuts[node].inputs
    if node.op not in LIGHT or len(inputs) != 1 or list(layouts.wanted.get(node.output, ())) != [None]:
        return False
    (place,) = inputs
    plain = isinstance(layouts.of.get(node.output), int) and node.output.dtype != tf.variant
    return plain and _are_as_large(node.inputs[place], node.output)
