"""Joining a round's many small sums into one tensor. Each would cost more in Python than it does on the links."""

import math
from collections.abc import Iterator, Sequence

import tensorflow as tf

from rerail.split.building import Builder, type_attr
from rerail.split.graph import EXCHANGE, Combine, Graph, Node, Tensor
from rerail.split.graph_protos import AttrValue
from rerail.split.schedule import Exchanges, Phase
from rerail.split.undivided import Transfer

_FEWEST, _SMALL_ELEMENTS = 2, 1 << 16


def packed(exchanges: Exchanges, transfers: Sequence[Transfer]) -> Iterator[Phase | Exchanges]:
    """The stages that take the place of a round. Its exchanges get their layouts."""
    layouts = {node: transfer.layout for node, transfer in zip(exchanges.nodes, transfers, strict=True)}
    found = zip(exchanges.nodes, map(_small_shape, transfers), strict=True)
    shapes = {node: shape for node, shape in found if shape is not None}
    if len(shapes) < _FEWEST:
        yield Exchanges(exchanges.nodes, list(layouts.values()))
        return
    joining = _joining(list(shapes))
    exchange = Node("small sums", EXCHANGE, joining.results).produce([tf.float32])
    layouts = {node: layout for node, layout in layouts.items() if node not in shapes} | {exchange: Combine.SUM}
    yield Phase(joining, per_slice=True)
    yield Exchanges(list(layouts), list(layouts.values()))
    yield Phase(_parting(exchange.output, shapes), per_slice=False)


def _small_shape(transfer: Transfer) -> list[int] | None:
    dims = transfer.tensor.dims
    if transfer.layout is not Combine.SUM or transfer.dtype != tf.float32 or dims is None:
        return None
    shape = [dim for dim in dims if isinstance(dim, int)]
    return shape if len(shape) == len(dims) and math.prod(shape) < _SMALL_ELEMENTS else None


def _joining(exchanges: list[Node]) -> Graph:
    nodes: list[Node] = []
    build, terms = Builder(nodes.append, exchanges[0]), [node.inputs[0] for node in exchanges]
    flat = build.constant([-1])
    joined = build.op("ConcatV2", *(build.op("Reshape", term, flat) for term in terms), build.constant(0))
    return Graph(list(dict.fromkeys(terms)), nodes, [joined])


def _parting(total: Tensor, shapes: dict[Node, list[int]]) -> Graph:
    """The graph that parts the joined sum into the very tensors that the single exchanges would have given."""
    nodes: list[Node] = []
    build = Builder(nodes.append, total.node)
    inputs = [total, build.constant(list(map(math.prod, shapes.values()))), build.constant(0)]
    attrs = {"T": type_attr(tf.float32), "Tlen": type_attr(tf.int32), "num_split": AttrValue(i=len(shapes))}
    nodes.append(parts := Node("parts", "SplitV", inputs, attrs).produce([tf.float32] * len(shapes)))
    for part, (exchange, shape) in zip(parts.outputs, shapes.items(), strict=True):
        build.node("Reshape", part, build.constant(shape)).outputs = [exchange.output]
    return Graph([total], nodes, [exchange.output for exchange in shapes])
