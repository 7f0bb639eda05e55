"""Finding each tensor's dims and each node's ways to be cut, in one pass over the graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from rerail.split import reading, rewrites, sizes, values
from rerail.split.building import Builder
from rerail.split.graph import Dims, Graph, Node, Tensor, needed
from rerail.split.rules.table import CONTAINERS, DRAWS, RANKLESS, RULES, Cut, Shape, Ways
from rerail.split.sizes import Size

LOOPS, BRANCHES = ("While", "StatelessWhile"), ("If", "StatelessIf")


@dataclass(frozen=True)
class Setting:
    """What holds for a traced step and for all the functions inside it."""

    rows: Size
    compiled: bool

    def divides(self, size: Size) -> bool:
        return sizes.for_each_row(size, self.rows) is not None


@dataclass
class Inferred:
    graph: Graph
    setting: Setting
    ways: dict[Node, Ways] = field(default_factory=dict)
    """Each node's ways, with only the cuts that fit its sizes."""
    bodies: "dict[Node, dict[str, Inferred]]" = field(default_factory=dict)
    """The functions of each loop and conditional, by the attributes that name them."""

    def has_stateful_draws(self) -> bool:
        inner = (body for bodies in self.bodies.values() for body in bodies.values())
        own = any(node.stateful and node.op in DRAWS for node in self.graph.nodes)
        return own or any(body.has_stateful_draws() for body in inner)


@dataclass(frozen=True, eq=False)
class _Facts:
    """What is known of a tensor that can come from several places, such as a loop's variable."""

    dims: Shape | None
    value: np.ndarray | None
    blank: bool

    def same(self, other: "_Facts") -> bool:
        valued = (self.value is None) == (other.value is None)
        return valued and (self.dims, self.blank) == (other.dims, other.blank)

    def joined(self, other: "_Facts") -> "_Facts":
        """The facts that hold of both."""
        if self.blank or other.blank:
            return self if other.blank else other
        dims = None
        if self.dims is not None and other.dims is not None and len(self.dims) == len(other.dims):
            dims = tuple(left if left == right else None for left, right in zip(self.dims, other.dims, strict=True))
        return _Facts(dims, self.value if values.are_equal(self.value, other.value) else None, False)


def infer(graph: Graph, setting: Setting) -> Inferred:
    """Infers dims and ways from the arguments' dims. It rewrites nodes in place, and keeps those that are needed."""
    inferred = Inferred(Graph(graph.arguments, [], []), setting)
    replaced: dict[Tensor, Tensor] = {}
    kept = rewrites.fused_to_keep(graph)

    def add(node: Node) -> None:
        inferred.graph.nodes.append(node)
        _annotate(node, inferred)

    for node in graph.nodes:
        node.inputs = [replaced.get(tensor, tensor) for tensor in node.inputs]
        rewrite = None if node in kept else rewrites.REWRITES.get(node.op)
        if rewrite and (results := rewrite(Builder(add, node), node)):
            replaced.update(zip(node.outputs, results, strict=True))
        else:
            add(node)
    inferred.graph.results = [replaced.get(tensor, tensor) for tensor in graph.results]
    inferred.graph.nodes = needed(inferred.graph.nodes, inferred.graph.results)
    return inferred


def _annotate(node: Node, inferred: Inferred) -> None:
    setting = inferred.setting
    values.evaluate(node)
    if node.op in LOOPS or node.op in BRANCHES:
        inferred.bodies[node], results = (_loop if node.op in LOOPS else _branches)(node, setting)
        for tensor, facts in zip(node.outputs, results, strict=True):
            _assume(tensor, facts, setting)
        return
    ways = (RULES[node.op](node) if _has_rule(node) else None) or Ways()
    for index, tensor in enumerate(node.outputs):
        if index < len(ways.values):
            tensor.value = ways.values[index]
        tensor.blank = index < len(ways.blank) and ways.blank[index]
        tensor.arrangement = ways.arrangements[index] if ways.arrangements else None
        shape = ways.shapes[index] if index < len(ways.shapes) else None
        tensor.dims = settled(tensor, shape if tensor.value is None else tensor.value.shape, setting)
    if any(tensor.arrangement for tensor in node.inputs) and not ways.arrangements:
        return
    if not (setting.compiled and node.op in DRAWS):  # XLA fills a tensor in another order than the kernels do.
        ways.cuts = [cut for cut in ways.cuts if _fits(node, cut, setting)]
        inferred.ways[node] = ways


def _has_rule(node: Node) -> bool:
    return (
        node.op in RULES
        and (node.op in RANKLESS or all(tensor.dims is not None for tensor in node.inputs))
        and (node.op in CONTAINERS or all(tensor.dtype != tf.variant for tensor in node.inputs))
    )


def _fits(node: Node, cut: Cut, setting: Setting) -> bool:
    cut_tensors = [(node.inputs[place], axis) for place, axis in cut.inputs.items()]
    return all(map(setting.divides, cut.multiples)) and all(
        tensor.dims is not None and setting.divides(tensor.dims[axis])
        for tensor, axis in (*cut_tensors, *zip(node.outputs, cut.outputs, strict=True))
        if isinstance(axis, int)
    )


def settled(tensor: Tensor, shape: Shape | None, setting: Setting) -> Dims | None:
    """Adds what TensorFlow knows to a rule's shape, and gives the dims that are still unknown symbols of their own."""
    if tensor.dtype == tf.variant:
        known = [dim for dim in shape or () if dim is not None]
        return None if shape is None or len(known) < len(shape) else tuple(known)
    if shape is None:
        shape = tensor.traced
    if shape is None:
        return None
    traced = tensor.traced if tensor.traced is not None and len(tensor.traced) == len(shape) else [None] * len(shape)
    dims: list[Size] = []
    for axis, (dim, static) in enumerate(zip(shape, traced, strict=True)):
        by_rows = dim is not None and setting.rows == sizes.ROWS and setting.divides(dim)
        best = dim if static is None or by_rows else static
        dims.append(tensor.dim_symbol(axis) if best is None else best)
    return tuple(dims)


def _assume(tensor: Tensor, facts: _Facts, setting: Setting) -> None:
    tensor.dims, tensor.value, tensor.blank = settled(tensor, facts.dims, setting), facts.value, facts.blank


def _facts(tensor: Tensor, inside: str | None = None) -> _Facts:
    """What is known of a tensor, less the sizes that only the nodes whose names begin with `inside` can compute."""

    def is_outside(size: Size) -> bool:
        sources = (symbol.source for symbol in sizes.symbols_in(size))
        return inside is None or not any(
            isinstance(source, Tensor) and source.node.name.startswith(inside) for source in sources
        )

    dims = None if tensor.dims is None else tuple(dim if is_outside(dim) else None for dim in tensor.dims)
    known = tensor.value is not None and all(map(is_outside, tensor.value.flat))
    return _Facts(dims, tensor.value if known else None, tensor.blank)


def _body(node: Node, attr: str, given: Sequence[_Facts], setting: Setting) -> tuple[Inferred, list[_Facts]]:
    graph = reading.read_body(node, attr)
    for tensor, facts in zip(graph.arguments, given, strict=True):
        _assume(tensor, facts, setting)
    body = infer(graph, setting)
    return body, [_facts(tensor, reading.body_prefix(node, attr)) for tensor in body.graph.results]


def _loop(node: Node, setting: Setting) -> tuple[dict[str, Inferred], list[_Facts]]:
    """Weakens what is assumed of the loop's variables until an iteration keeps it true."""
    state = [_facts(tensor) for tensor in node.inputs]
    while True:
        body, results = _body(node, "body", state, setting)
        joined = [before.joined(after) for before, after in zip(state, results, strict=True)]
        if all(before.same(after) for before, after in zip(state, joined, strict=True)):
            return {"body": body, "cond": _body(node, "cond", state, setting)[0]}, state
        state = joined


def _branches(node: Node, setting: Setting) -> tuple[dict[str, Inferred], list[_Facts]]:
    given = [_facts(tensor) for tensor in node.inputs[1:]]
    (first, firsts), (second, seconds) = (_body(node, attr, given, setting) for attr in ("then_branch", "else_branch"))
    joined = [left.joined(right) for left, right in zip(firsts, seconds, strict=True)]
    return {"then_branch": first, "else_branch": second}, joined
