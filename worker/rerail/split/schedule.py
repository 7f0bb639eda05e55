"""Dividing a planned graph into phases, with as few rounds of exchange between them as its dependencies allow.

A node's time is its round and its turn in that round. Whole phases have the even turns, and the slices' have the odd
ones. Work on a slice's rows is done as early as it can be, which frees its inputs. All else is done as late as it can
be, so that variables are written after the last exchange unless the step reads them again.
"""

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from rerail.split.graph import EXCHANGE, READS, Combine, Graph, Node, Tensor
from rerail.split.rules.table import DRAWS, HEAVY

_TURNS = 1 << 20
"""The times in a round. The last is that of its exchange."""


@dataclass(frozen=True)
class Phase:
    """Nodes that run together, either once or for each of a worker's slices."""

    graph: Graph
    per_slice: bool

    @property
    def arguments(self) -> Sequence[Tensor]:
        return self.graph.arguments

    @property
    def can_be_compiled(self) -> bool:
        """A TensorList cannot enter or leave XLA, as it must where an exchange lies between a loop and its gradient."""
        return all(tensor.dtype != tf.variant for tensor in (*self.graph.arguments, *self.graph.results))


@dataclass(frozen=True)
class Exchanges:
    """The exchanges that travel together in one round."""

    nodes: Sequence[Node]
    layouts: Sequence[int | Combine] = ()
    """The layout of each tensor that the nodes make whole, once the round is packed."""

    @property
    def arguments(self) -> Sequence[Tensor]:
        return [node.inputs[0] for node in self.nodes]


def schedule(graph: Graph) -> list[Phase | Exchanges]:
    """The graph's phases and rounds, in order."""
    nodes = [node for node in graph.nodes if node.op != "Const"]
    times = _latest(nodes, _earliest(nodes), graph.arguments)
    groups: dict[int, list[Node]] = {}
    for node in nodes:
        groups.setdefault(times[node], []).append(node)
    crossing = {tensor for node in nodes for tensor in node.inputs if times.get(tensor.node) != times[node]}
    crossing.update(graph.results)
    stages: list[Phase | Exchanges] = []
    for time, group in sorted(groups.items()):
        if group[0].op == EXCHANGE:
            stages.append(Exchanges(group))
        else:
            stages.append(Phase(_part(group, crossing), per_slice=bool(time % 2)))
    if constants := list(dict.fromkeys(tensor for tensor in _handed_out(graph) if tensor.node.op == "Const")):
        stages.insert(0, Phase(Graph([], [tensor.node for tensor in constants], constants), per_slice=False))
    return stages


def written_early(stages: Sequence[Phase | Exchanges]) -> set[Tensor]:
    """The handles of the resources that may be written before the last exchange."""
    last = max((place for place, stage in enumerate(stages) if isinstance(stage, Exchanges)), default=0)
    written: set[Tensor] = set()
    for stage in stages[:last]:
        for node in stage.graph.nodes if isinstance(stage, Phase) and not stage.per_slice else ():
            if node.stateful and node.op not in READS:
                only_read = node.attrs.get("_read_only_resource_inputs")
                places = set(range(len(node.inputs))) - set(only_read.list.i if only_read else ())
                written.update(node.inputs[place] for place in places if node.inputs[place].dtype == tf.resource)
    return written


def _handed_out(graph: Graph) -> list[Tensor]:
    return [*graph.results, *(node.inputs[0] for node in graph.nodes if node.op == EXCHANGE)]


def _part(nodes: list[Node], crossing: set[Tensor]) -> Graph:
    """One phase's graph. It has its own copy of the constants that it uses, so that they can be folded."""
    inside = set(nodes)
    given = dict.fromkeys(tensor for node in nodes for tensor in node.inputs if tensor.node not in inside)
    constants = [tensor.node for tensor in given if tensor.node.op == "Const"]
    results = [tensor for node in nodes for tensor in node.outputs if tensor in crossing]
    return Graph([tensor for tensor in given if tensor.node.op != "Const"], [*constants, *nodes], results)


def may_repeat(node: Node) -> bool:
    """Whether a whole node may run in a slice's phase, which it must to use a length that was measured there."""
    return not (node.stateful or node.callees or node.op in HEAVY or node.op in DRAWS or "PyFunc" in node.op)


def _earliest(nodes: list[Node]) -> dict[Node, int]:
    times: dict[Node, int] = {}
    for node in nodes:
        ready = max((times.get(source, 0) + (source.op == EXCHANGE) for source in node.sources()), default=0)
        if node.op == EXCHANGE:
            times[node] = ready - ready % _TURNS + _TURNS - 1
        elif node.per_slice:
            times[node] = ready | 1
        else:
            times[node] = ready if may_repeat(node) else ready + ready % 2
    return times


def _latest(nodes: list[Node], earliest: dict[Node, int], arguments: Iterable[Tensor]) -> dict[Node, int]:
    """Moves nodes to later phases, but makes no new round and no new phase for the slices."""
    rounds = sorted({time for node, time in earliest.items() if node.op == EXCHANGE})
    sliced = sorted({time for node, time in earliest.items() if node.per_slice})
    last = max(earliest.values(), default=0)
    last += last % 2
    whole = sorted({last, *(time - 1 for time in sliced), *(time for time in earliest.values() if not time % 2)})

    on_rows = {tensor.node for tensor in arguments if tensor.node.per_slice}
    for node in nodes:
        if node.per_slice and any(tensor.node in on_rows for tensor in node.inputs):
            on_rows.add(node)

    times: dict[Node, int] = {}
    bounds: dict[Node, int] = {}
    for node in reversed(nodes):
        bound = bounds.get(node, last)
        choices = rounds if node.op == EXCHANGE else sliced if node.per_slice else whole
        # A container is made in the phase that uses it, if possible, because XLA cannot pass one on.
        follows = not node.callees and any(tensor.dtype == tf.variant for tensor in node.outputs)
        if follows and not node.per_slice and may_repeat(node):
            choices = sorted(whole + sliced)
        place = bisect.bisect_right(choices, bound)
        time = choices[place - 1] if place and (follows or node not in on_rows) else 0
        times[node] = max(time, earliest[node])
        for source in node.sources():
            bounds[source] = min(bounds.get(source, last), times[node])
    return times
