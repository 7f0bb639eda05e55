"""Writing an op that no rule fits with other ops that rules do fit."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from rerail.split import sizes, values
from rerail.split.building import Builder
from rerail.split.graph import Graph, Node, Tensor

Rewrite = Callable[[Builder, Node], Sequence[Tensor] | None]


def _undone_broadcast(build: Builder, reshape: Node) -> Sequence[Tensor] | None:
    """Rewrites the sum and reshape by which a gradient undoes a broadcast, whose axes it finds only at run time.

    Those axes include the batch's where the batch has one row, so they cannot be used on a slice as they are.
    """
    summed, shape = reshape.inputs
    if summed.node.op != "Sum":
        return None
    gradient, axes = summed.node.inputs
    if gradient.dims is None or (target := values.elements(shape)) is None:
        return None
    if (offset := _first_broadcast_axis(axes, gradient, target)) is None:
        return None
    padded = [*target[:offset], *[1] * (gradient.rank - len(target)), *target[offset:]]
    differing = [axis for axis, dim in enumerate(gradient.shape) if padded[axis] != dim]
    if not all(isinstance(padded[axis], int) for axis in differing):
        return [build.sum_to(gradient, shape)] if not offset or gradient.rank == len(target) else None
    if reduced := [axis for axis in differing if padded[axis] == 1]:
        gradient = build.op("Sum", gradient, build.constant(reduced))
    return [gradient if gradient.dims == tuple(target) else build.op("Reshape", gradient, shape)]


def _first_broadcast_axis(axes: Tensor, gradient: Tensor, target: list[sizes.Size]) -> int | None:
    """None unless `axes` undo a broadcast from `target` to the gradient's shape."""
    offset = 0
    if axes.node.op == "AddV2" and (first := values.numbers(axes.node.inputs[0])) and len(first) == 1:
        offset, axes = first[0], axes.node.inputs[1]  # An einsum broadcasts only the axes of its ellipsis.
    if axes.node.op != "BroadcastGradientArgs" or offset < 0:
        return None
    own, other = (values.elements(axes.node.inputs[place]) for place in (axes.index, 1 - axes.index))
    if own is None or other is None or target[offset : offset + len(own)] != own:
        return None
    return offset if gradient.rank - len(target) == max(len(other) - len(own), 0) else None


class _Channels:
    """The arithmetic of a fused batch normalization, in float32."""

    def __init__(self, build: Builder, node: Node, images: Tensor) -> None:
        self._build, self._node = build, node
        channels = 1 if node.attrs["data_format"].s.startswith(b"NC") else images.rank - 1
        self._axes = [axis for axis in range(images.rank) if axis != channels]
        self._trailing = images.rank - 1 - channels
        shape = build.op("Shape", images)
        count = build.op(
            "Prod", build.op("GatherV2", shape, build.constant(self._axes), build.constant(0)), build.constant([0])
        )
        self.count = build.cast(count, tf.float32)

    def reduced(self, op: str, images: Tensor) -> Tensor:
        return self._build.op(op, images, self._build.constant(self._axes))

    def applied(self, op: str, images: Tensor, vector: Tensor) -> Tensor:
        if self._trailing:
            vector = self._build.op("Reshape", vector, self._build.constant([-1, *[1] * self._trailing]))
        return self._build.op(op, images, vector)

    def inverse_deviation(self, variance: Tensor) -> Tensor:
        epsilon = self._build.constant(self._node.attrs["epsilon"].f, tf.float32)
        return self._build.op("Rsqrt", self._build.op("AddV2", variance, epsilon))


def _batch_norm(build: Builder, node: Node) -> Sequence[Tensor] | None:
    """Writes a fused batch normalization as plain ops. Its reserved outputs become the mean and the variance."""
    images, scale, offset, mean, variance = node.inputs
    if images.dims is None:
        return None
    channels, wide, moving = _Channels(build, node, images), build.widened(images), [mean, variance]
    if training := node.attrs["is_training"].b:
        mean = channels.reduced("Mean", wide)
    centred = channels.applied("Sub", wide, mean)
    if training:
        variance = channels.reduced("Mean", build.op("Square", centred))
        one = build.constant(1, tf.float32)
        correction = build.op("RealDiv", channels.count, build.op("Maximum", build.op("Sub", channels.count, one), one))
        latest, weight = [mean, build.op("Mul", variance, correction)], node.attrs["exponential_avg_factor"].f
        moving = (
            latest if weight == 1 else [_blended(build, *pair, weight) for pair in zip(moving, latest, strict=True)]
        )
    scaled = channels.applied("Mul", centred, build.op("Mul", scale, channels.inverse_deviation(variance)))
    result = build.cast(channels.applied("AddV2", scaled, offset), images.dtype)
    return [result, *moving, mean, variance, build.constant(0, tf.float32)]


def _blended(build: Builder, old: Tensor, new: Tensor, weight: float) -> Tensor:
    shares = [
        build.op("Mul", term, build.constant(share, tf.float32)) for term, share in ((old, 1 - weight), (new, weight))
    ]
    return build.op("AddV2", *shares)


def _batch_norm_gradient(build: Builder, node: Node) -> Sequence[Tensor] | None:
    gradient, images, scale, mean, variance, _ = node.inputs
    if images.dims is None or mean.node.op == "FusedBatchNormV3":
        return None
    channels, gradient = _Channels(build, node, images), build.widened(gradient)
    centred, inverse = channels.applied("Sub", build.widened(images), mean), channels.inverse_deviation(variance)
    for_offset = channels.reduced("Sum", gradient)
    for_scale = build.op("Mul", channels.reduced("Sum", build.op("Mul", gradient, centred)), inverse)
    if node.attrs["is_training"].b:
        slope = build.op("RealDiv", build.op("Mul", for_scale, inverse), channels.count)
        gradient = channels.applied("Sub", gradient, build.op("RealDiv", for_offset, channels.count))
        gradient = build.op("Sub", gradient, channels.applied("Mul", centred, slope))
    for_images = build.cast(channels.applied("Mul", gradient, build.op("Mul", scale, inverse)), images.dtype)
    return [for_images, for_scale, for_offset, *[build.constant([], tf.float32)] * 2]


def _filled_diagonals(build: Builder, node: Node) -> Sequence[Tensor] | None:
    """The gradient of `set_diag` clears diagonals with zeros whose rank only a conditional tells, at run time.

    They must have the shape of the diagonals that they replace, so this takes it from those.
    """
    matrices, diagonals, offsets = node.inputs
    if diagonals.dims is not None or diagonals.node.op != "Fill" or matrices.dims is None:
        return None
    value = diagonals.node.inputs[1]
    shape = build.op("Shape", build.op("MatrixDiagPartV3", matrices, offsets, value))
    return build.copy(node, [matrices, build.op("Fill", shape, value), offsets]).outputs


REWRITES: dict[str, Rewrite] = {
    "Reshape": _undone_broadcast,
    "FusedBatchNormV3": _batch_norm,
    "FusedBatchNormGradV3": _batch_norm_gradient,
    "MatrixSetDiagV3": _filled_diagonals,
}


def fused_to_keep(graph: Graph) -> set[Node]:
    """The fused batch normalizations whose reserved outputs go where no rewrite follows them, and such gradients.

    What those outputs hold differs from one kind of device to another, so a pair is rewritten together or not at all.
    """
    kept = {tensor.node for tensor in graph.results if _is_reserved(tensor)}
    for node in graph.nodes:
        if node.op != "FusedBatchNormGradV3":
            kept.update(tensor.node for tensor in node.inputs if _is_reserved(tensor))
        elif node.attrs["is_training"].b and not _is_reserved(node.inputs[4]):
            kept.add(node)
    return kept


def _is_reserved(tensor: Tensor) -> bool:
    return tensor.node.op == "FusedBatchNormV3" and tensor.index > 2
