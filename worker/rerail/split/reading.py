"""Reading a traced function into a `Graph`, with the functions that it calls inlined.

Control dependencies are kept only between stateful nodes. One that leads to a pure op is passed on to the stateful ops
that use its result, so that an assertion about the whole batch does not hold up the slices' work for a round.
"""

import functools
from collections.abc import Iterator

import tensorflow as tf

from rerail.split import graph_protos
from rerail.split.graph import Graph, Node, Tensor, argument, needed

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_KEPT_PRIVATE_ATTRS = (
    "_lower_using_switch_merge",
    "_read_only_resource_inputs",
    "_kernel",
    "_xla_propagate_compile_time_consts",
    "_input_hostmem",
    "_output_hostmem",
    graph_protos.MUST_COMPILE,
)
_NOTHING: frozenset[Node] = frozenset()

Guarded = tuple[Tensor, frozenset[Node]]
"""A tensor, with the stateful nodes that must run before any stateful node that uses it."""


def read(traced: tf.Graph, prefix: str = "") -> Graph:
    arguments = [argument(prefix + slot.op.name, slot.dtype) for slot in traced.inputs]
    for tensor, slot in zip(arguments, traced.inputs, strict=True):
        tensor.traced = _traced_shape(slot)
    reader = _Reader()
    guarded = reader.inline(traced, prefix, [(tensor, _NOTHING) for tensor in arguments], _NOTHING)
    results = [tensor for tensor, _ in guarded]
    return Graph(arguments, needed(reader.nodes, results), results)


def read_body(node: Node, attr: str) -> Graph:
    """A fresh copy of the function that this attribute names. Its nodes' names begin with `body_prefix`."""
    function: graph_protos.Registered = node.callees[node.attrs[attr].func.name]
    return read(graph_protos.graph_of(function), body_prefix(node, attr))


def body_prefix(node: Node, attr: str) -> str:
    return f"{node.name}/<{attr}>/"


class _Reader:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def inline(self, traced: tf.Graph, prefix: str, arguments: list[Guarded], outer: frozenset[Node]) -> list[Guarded]:
        """Adds a function's nodes and returns its results. Its stateful nodes run after those in `outer`."""
        results = {slot.op: [given] for slot, given in zip(traced.inputs, arguments, strict=True)}
        awaited = dict.fromkeys(results, _NOTHING)
        for op in _in_order(traced):
            if op in results:
                continue
            inputs = [results[tensor.op][tensor.value_index] for tensor in op.inputs]
            controls = _union([outer, *(awaited[control] for control in op.control_inputs)])
            results[op], awaited[op] = self._add(op, prefix + op.name, inputs, controls)
        return [results[tensor.op][tensor.value_index] for tensor in traced.outputs]

    def _add(
        self, op: tf.Operation, name: str, inputs: list[Guarded], controls: frozenset[Node]
    ) -> tuple[list[Guarded], frozenset[Node]]:
        """Returns the op's results, and what an op with a control dependency on it must wait for."""
        guards = _union([controls, *(guard for _, guard in inputs)])
        if op.type in ("Identity", "IdentityN", "NoOp"):
            for (tensor, _), output in zip(inputs, op.outputs, strict=True):
                _refine(tensor, output)
            return [(tensor, guards) for tensor, _ in inputs], guards
        if inlined := _inlined(op):
            function, skipped = inlined
            first = len(self.nodes)
            results = self.inline(function, f"{name}/", inputs[skipped:], controls)
            for (tensor, _), output in zip(results, op.outputs, strict=True):
                _refine(tensor, output)
            return results, guards.union(node for node in self.nodes[first:] if node.stateful)
        node = _node(op, name, [tensor for tensor, _ in inputs])
        self.nodes.append(node)
        if not node.stateful:
            return [(tensor, guards) for tensor in node.outputs], guards
        node.after = sorted(guards, key=lambda guard: guard.name)
        results, itself = [(tensor, _NOTHING) for tensor in node.outputs], frozenset([node])
        for place in _handles_passed_on(op):
            results[place] = node.inputs[place], itself
        return results, itself


def _node(op: tf.Operation, name: str, inputs: list[Tensor]) -> Node:
    proto = op.node_def
    attrs = {key: value for key, value in proto.attr.items() if key[0] != "_" or key in _KEPT_PRIVATE_ATTRS}
    node = Node(name, op.type, inputs, attrs, stateful=_is_stateful(op.type), device=proto.device)
    node.callees.update(graph_protos.callees(op))
    node.outputs = [Tensor(node, index, made.dtype, _traced_shape(made)) for index, made in enumerate(op.outputs)]
    return node


@functools.cache
def _is_stateful(op: str) -> bool:
    """`Empty` claims state only to get new memory."""
    definition = graph_protos.op_def(op)
    assert definition is not None, op
    return bool(definition.is_stateful) and op != "Empty"


def _inlined(op: tf.Operation) -> tuple[tf.Graph, int] | None:
    """The function whose ops take the place of this op, and how many of the op's inputs precede its arguments."""
    if op.type in _CALLS:
        function = _called_graph(op, "f")
        if graph_protos.stays_whole(graph_protos.callees(op)[op.get_attr("f").name].cached_definition):
            return None
        if graph_protos.MUST_COMPILE in op.node_def.attr and _gains_by_compiling(function):
            return None
        return function, 0
    if graph_protos.op_def(op.type) is None:
        return graph_protos.graph_of(graph_protos.callees(op)[op.type]), 0
    if op.type == "If" and op.name.endswith("AssertGuard"):
        # `tf.debugging.Assert` makes this op, whose second branch asserts the predicate. The first does nothing.
        return _called_graph(op, "else_branch"), 1
    return None


def _handles_passed_on(op: tf.Operation) -> Iterator[int]:
    """The places at which a loop returns the variable that it was given. Later ops can use it directly."""
    if op.type == "While":
        body = _called_graph(op, "body")
        for place, (given, result) in enumerate(zip(body.inputs, body.outputs, strict=True)):
            while result.op.type == "Identity":
                result = result.op.inputs[0]
            if result is given and given.dtype == tf.resource:
                yield place


def _called_graph(op: tf.Operation, attr: str) -> tf.Graph:
    return graph_protos.graph_of(graph_protos.callees(op)[op.get_attr(attr).name])


def _gains_by_compiling(function: tf.Graph) -> bool:
    """Whether a compiled function should stay a call. It should if it draws random numbers, which would differ outside
    XLA, or updates variables, which have no rows to cut."""
    return any(
        "Random" in op.type
        or "Assign" in op.type
        or "TruncatedNormal" in op.type
        or (op.type in _CALLS and _gains_by_compiling(_called_graph(op, "f")))
        for op in function.get_operations()
    )


def _in_order(traced: tf.Graph) -> Iterator[tf.Operation]:
    """The graph's ops, each after its inputs. They are not made in that order: a loop's gradient adds inputs to it."""
    done: set[tf.Operation] = set()
    waiting = traced.get_operations()[::-1]
    while waiting:
        op = waiting[-1]
        if op in done:
            waiting.pop()
        elif missing := [
            source for source in (*(tensor.op for tensor in op.inputs), *op.control_inputs) if source not in done
        ]:
            waiting += missing
        else:
            done.add(op)
            yield op


def _union(sets: list[frozenset[Node]]) -> frozenset[Node]:
    filled = [nodes for nodes in sets if nodes]
    return filled[0] if len(filled) == 1 else _NOTHING.union(*filled)


def _traced_shape(tensor: tf.Tensor) -> list[int | None] | None:
    shape = tensor.shape
    return None if shape.rank is None else list(shape.as_list())


def _refine(tensor: Tensor, same: tf.Tensor) -> None:
    """Keeps what a script has said with `set_shape` about a tensor that is dropped in favour of an equal one."""
    if (tensor.traced is None or None in tensor.traced) and (shape := _traced_shape(same)) is not None:
        known = tensor.traced if tensor.traced is not None and len(tensor.traced) == len(shape) else shape
        tensor.traced = [new if old is None else old for old, new in zip(known, shape, strict=True)]
