"""A phase's graph for a slice without rows, which oneDNN's kernels cannot take.

TensorFlow chooses those by itself on many processors. Their convolutions then give the input's shape, and their max
pooling's gradient ends the process. The usual graph is left alone, since padding would keep its ops from being fused.
"""

import dataclasses

from rerail.split.building import Builder
from rerail.split.graph import Graph, Node, Tensor

_NEED_A_ROW = {"Conv2D": 1, "Conv3D": 1, "DepthwiseConv2dNative": 1, "MaxPoolGrad": 3, "MaxPool3DGrad": 3}
"""For each op, how many of its first inputs are images."""


def are_needed(graph: Graph) -> bool:
    inner = (callee for node in graph.nodes for callee in node.callees.values() if isinstance(callee, Graph))
    return any(node.op in _NEED_A_ROW for node in graph.nodes) or any(map(are_needed, inner))


def added(graph: Graph) -> Graph:
    """A copy in which each such op gets one more row, which is then taken off its output."""
    nodes: list[Node] = []
    copies: dict[Node, Node] = {}
    tensors: dict[Tensor, Tensor] = {argument: argument for argument in graph.arguments}
    for node in graph.nodes:
        build, inputs = Builder(nodes.append, node), [tensors[tensor] for tensor in node.inputs]
        images = _NEED_A_ROW.get(node.op, 0)
        inputs[:images] = [_with_a_row(build, tensor) for tensor in inputs[:images]]
        callees = {key: added(each) if isinstance(each, Graph) else each for key, each in node.callees.items()}
        after = [copies[earlier] for earlier in node.after if earlier in copies]
        copies[node] = dataclasses.replace(node, inputs=inputs, after=after, callees=callees)
        nodes.append(copies[node].produce(tensor.dtype for tensor in node.outputs))
        tensors.update(zip(node.outputs, copies[node].outputs, strict=True))
        if images:
            bounds = (build.constant([number]) for number in (0, -1, 1))
            tensors[node.output] = build.op("StridedSlice", tensors[node.output], *bounds)
    return Graph(graph.arguments, nodes, [tensors[tensor] for tensor in graph.results])


def _with_a_row(build: Builder, images: Tensor) -> Tensor:
    """A `Pad` would be fused into the convolution, which pads no rows."""
    axis = build.constant(0)
    return build.op("ConcatV2", images, build.op("Sum", images, axis, keep_dims=True), axis)
