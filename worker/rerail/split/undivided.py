"""What a plan leaves undivided: the tensors that it makes whole, and the work that every worker does."""

from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from rerail.split import sizes
from rerail.split.graph import EXCHANGE, Combine, Dims, Graph, Node, Tensor
from rerail.split.lowering import Lowering
from rerail.split.rules.table import DRAWS, HEAVY
from rerail.split.schedule import Exchanges


@dataclass(frozen=True)
class Sized:
    name: str
    """The traced op's name, which begins with its layers' names: `sequential/dense_1/MatMul`."""
    op: str
    dims: Dims | None

    def elements(self, rows: int) -> int | None:
        """For a batch of that many rows. None where that depends on other sizes that the trace leaves open."""
        return None if self.dims is None else sizes.evaluated(sizes.product(self.dims), rows)


@dataclass(frozen=True)
class Transfer:
    """One tensor that a round makes whole."""

    tensor: Sized
    dtype: tf.DType
    layout: int | Combine
    """The axis along which it is gathered, or how its terms are combined."""
    user: Sized
    """The first op that needs it whole."""


def _sized(node: Node, tensor: Tensor | None) -> Sized:
    return Sized(node.name, node.op, tensor.dims if tensor else None)


def _largest_output(node: Node) -> Sized:
    def size(tensor: Tensor) -> int:
        return sum(abs(factor) for _, factor in sizes.terms(sizes.product(tensor.dims or ())))

    return _sized(node, max(node.outputs, key=size, default=None))


def transfers(exchanges: Exchanges, lowering: Lowering) -> Iterator[Transfer]:
    for node in exchanges.nodes:
        tensor = lowering.exchanged[node]
        user = _largest_output(node.origin or tensor.node)
        yield Transfer(_sized(tensor.node, tensor), node.output.dtype, lowering.layouts.of[tensor], user)


def whole_work(graph: Graph, lowering: Lowering) -> Iterator[Sized]:
    """The heavy ops and the random draws that every worker makes for all of the batch's rows."""
    layouts, setting = lowering.layouts, lowering.layouts.inferred.setting
    from_gathered: set[Node] = set()
    for node in graph.nodes:
        if node.op == EXCHANGE:
            if isinstance(layouts.of[lowering.exchanged[node]], int):
                from_gathered.add(node)
            continue
        if node.per_slice or (traced := node.origin) is None:
            continue
        if any(tensor.node in from_gathered for tensor in node.inputs):
            from_gathered.add(node)
        if node.op in HEAVY or node.op in DRAWS or node.callees or "PyFunc" in node.op:
            tensors, gathered = (*traced.inputs, *traced.outputs), node in from_gathered
            has_rows = any(setting.divides(dim) for tensor in tensors for dim in tensor.dims or ())
            if setting.rows != sizes.ROWS:  # A weight's dim can be a multiple of a fixed number of rows by chance.
                has_rows = has_rows and (gathered or any(tensor in layouts.drawn for tensor in tensors))
            if has_rows or (gathered and node.op in HEAVY):
                yield _largest_output(traced)
