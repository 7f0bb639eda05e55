"""Convolutions, pooling and other ops that treat each image of a batch alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

from rerail.split import sizes, values
from rerail.split.graph import Combine, Node, Tensor
from rerail.split.rules import empty
from rerail.split.rules.products import with_headroom
from rerail.split.rules.table import HEAVY, Cut, Slice, Ways, keeping, rule, with_own_shape


def _pools_rows(node: Node) -> bool:
    return any(list(node.attrs[key].list.i[:1]) not in ([], [1]) for key in ("ksize", "strides") if key in node.attrs)


def _by_image(node: Node, places: Sequence[int]) -> Ways | None:
    """The output has as many images as the first input, in a shape that TensorFlow is left to infer."""
    rows, *rest = node.inputs[0].shape
    return None if _pools_rows(node) else keeping(node, places, [0], [[rows, *[None] * len(rest)]])


@rule("Conv2D Conv3D DepthwiseConv2dNative", HEAVY)
def _convolution(node: Node) -> Ways | None:
    ways = _by_image(node, [0])
    return ways and replace(ways, arrangements=[node.inputs[0].arrangement])


def _blocks(node: Node) -> int | None:
    sides = values.numbers(node.inputs[1])
    return None if sides is None else math.prod(sides)


@rule("SpaceToBatchND")
def _space_to_batch(node: Node) -> Ways | None:
    """A dilated convolution begins so. The result has all images' first blocks, then their second, and so on."""
    (rows, *rest), blocks = node.inputs[0].shape, _blocks(node)
    if blocks is None or node.inputs[0].arrangement:
        return None
    return Ways([[rows * blocks, *[None] * len(rest)]], [Cut({0: 0}, [0])], arrangements=[("blocks", blocks)])


@rule("BatchToSpaceND")
def _batch_to_space(node: Node) -> Ways | None:
    (rows, *rest), blocks = node.inputs[0].shape, _blocks(node)
    if blocks is None or node.inputs[0].arrangement != ("blocks", blocks):
        return None
    return Ways([[sizes.quotient(rows, blocks), *[None] * len(rest)]], [Cut({0: 0}, [0])], arrangements=[None])


@rule(
    "MaxPool MaxPool3D AvgPool AvgPool3D ExtractImagePatches DepthToSpace SpaceToDepth "
    "ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea ScaleAndTranslate"
)
def _resampling(node: Node) -> Ways | None:
    return _by_image(node, [0])


@rule("AdjustContrastv2 AdjustHue AdjustSaturation RGBToHSV HSVToRGB LRN")
def _recolouring(node: Node) -> Ways:
    shape = node.inputs[0].shape
    return keeping(node, [0], [0] if len(shape) > 3 else [], [shape])


@rule("ImageProjectiveTransformV3", HEAVY)
def _projective_transform(node: Node) -> Ways | None:
    shared = node.inputs[1].shape[0] == 1 != node.inputs[0].shape[0]
    return _by_image(node, [0] if shared else [0, 1])


@rule("MaxPoolGrad MaxPool3DGrad")
def _max_pool_gradient(node: Node) -> Ways | None:
    return None if _pools_rows(node) else keeping(node, range(3), [0], [node.inputs[0].shape])


@rule("ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad")
def _resize_gradient(node: Node) -> Ways:
    return keeping(node, [0, 1], [0], [node.inputs[1].shape])


@rule("ResizeNearestNeighborGrad")
def _nearest_gradient(node: Node) -> Ways | None:
    rows, _, _, channels = node.inputs[0].shape
    return keeping(node, [0], [0], [[rows, *values.described(node.inputs[1], 2), channels]])


@rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", HEAVY)
@rule("AvgPoolGrad AvgPool3DGrad")
def _input_gradient(node: Node) -> Ways | None:
    """The first input is the output's shape, and the last is the gradient."""
    shape, last = values.elements(node.inputs[0]), len(node.inputs) - 1
    if shape is None or len(shape) != node.inputs[last].rank or _pools_rows(node):
        return None
    return Ways([shape], [Cut({last: 0}, [0])], with_own_shape(0), arrangements=[node.inputs[last].arrangement])


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter", HEAVY)
def _filter_gradient(node: Node) -> Ways:
    def local(part: Slice) -> Sequence[Tensor]:
        return with_headroom(part, empty.filled(part, part.cut.inputs))

    cuts = [Cut({0: 0, 2: 0}, [Combine.SUM])] if node.inputs[0].arrangement == node.inputs[2].arrangement else []
    return Ways([values.elements(node.inputs[1])], cuts, local, arrangements=[None])
