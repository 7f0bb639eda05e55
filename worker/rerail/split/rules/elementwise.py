"""Ops that treat each element alone, and ops that broadcast."""

from collections.abc import Sequence

import tensorflow as tf

from rerail.split import sizes, values
from rerail.split.graph import Node, Tensor
from rerail.split.graph_protos import AttrValue
from rerail.split.rules.table import (
    CONTAINERS,
    LIGHT,
    Cut,
    Slice,
    Ways,
    keeping,
    labelled,
    linear,
    rule,
    with_own_shape,
)

UNARY = """Abs Acos Acosh Angle AsString Asin Asinh Atan Atanh Bucketize Cast Ceil ComplexAbs Conj Cos Cosh Digamma
Elu Erf Erfc Erfinv Exp Expm1 Floor Imag Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Neg
OnesLike PreventGradient Real Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
Square StaticRegexReplace StopGradient StringLength StringLower StringStrip StringToHashBucketFast
StringToHashBucketStrong StringToNumber StringUpper Tan Tanh ZerosLike"""
BROADCASTING = """Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan Equal FloorDiv FloorMod Greater
GreaterEqual LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mul MulNoNan NotEqual Pow RealDiv
RightShift SelectV2 SquaredDifference Sub TruncateDiv Xdivy Xlog1py Xlogy"""
OF_ONE_SHAPE = """AddN ClipByValue EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad
SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad StringJoin TanhGrad"""

linear("AddN Add AddV2 Sub Neg Cast", slice(None))
linear("Mul", 0, 1)
CONTAINERS.update(("AddN", "ZerosLike"))


@rule(f"{UNARY} {OF_ONE_SHAPE}", LIGHT)
def _of_one_shape(node: Node) -> Ways:
    """The inputs are scalars or else have the output's shape."""
    shape = max((tensor.shape for tensor in node.inputs), key=len)
    places = [place for place, tensor in enumerate(node.inputs) if tensor.rank]
    return keeping(node, places, range(len(shape)), [shape])


@rule(BROADCASTING, LIGHT)
def _broadcasting(node: Node) -> Ways | None:
    if "incompatible_shape_error" in node.attrs and not node.attrs["incompatible_shape_error"].b:
        # `==` gives a scalar for shapes that do not fit, and then all that follows would have another rank.
        shapes = [tensor.shape for tensor in node.inputs]
        if any(left != right and 1 not in (left, right) for left, right in zip(*map(reversed, shapes), strict=False)):
            return None
    rank = max(tensor.rank for tensor in node.inputs)
    inputs = {place: range(rank - tensor.rank, rank) for place, tensor in enumerate(node.inputs)}
    return labelled(node, inputs, [range(rank)], broadcasts=True)


@rule("Select", LIGHT)
def _select(node: Node) -> Ways:
    """The condition has the others' shape, or their first axis only, or none."""
    return labelled(
        node, {place: range(tensor.rank) for place, tensor in enumerate(node.inputs)}, [range(node.inputs[1].rank)]
    )


@rule("Bitcast", LIGHT)
def _bitcast(node: Node) -> Ways | None:
    return _of_one_shape(node) if node.inputs[0].dtype.size == node.output.dtype.size else None


@rule("EnsureShape")
def _ensure_shape(node: Node) -> Ways:
    def local(part: Slice) -> Sequence[Tensor]:
        wanted = tf.TensorShape(node.attrs["shape"].shape)
        if wanted.rank is not None:
            wanted = tf.TensorShape([None if axis == part.cut.inputs[0] else dim for axis, dim in enumerate(wanted)])
        return part.copy(attrs={"shape": AttrValue(shape=wanted.as_proto())})

    shape, ensured = node.inputs[0].shape, [dim.size for dim in node.attrs["shape"].shape.dim]
    checked = [axis for axis, (dim, size) in enumerate(zip(shape, ensured, strict=False)) if size not in (-1, dim)]
    return keeping(node, [0], [axis for axis in range(len(shape)) if axis not in checked], [shape], local)


@rule("BiasAdd", LIGHT)
def _bias_add(node: Node) -> Ways:
    shape = node.inputs[0].shape
    channels = 1 if node.attrs["data_format"].s == b"NCHW" else len(shape) - 1
    return keeping(node, [0], [axis for axis in range(len(shape)) if axis != channels], [shape])


@rule("Const")
def _constant(node: Node) -> Ways:
    return Ways([[dim.size for dim in node.attrs["value"].tensor.tensor_shape.dim]])


@rule("Fill Empty")
def _fill(node: Node) -> Ways | None:
    if (shape := values.elements(node.inputs[0])) is None:
        return None
    return Ways([shape], [Cut({}, [axis]) for axis in range(len(shape))], with_own_shape(0))


@rule("BroadcastTo")
def _broadcast_to(node: Node) -> Ways | None:
    if (shape := values.elements(node.inputs[1])) is None:
        return None
    given = node.inputs[0].shape
    added = len(shape) - len(given)
    cuts = [
        Cut({} if axis < added or (given[axis - added] == 1 != shape[axis]) else {0: axis - added}, [axis])
        for axis in range(len(shape))
    ]
    return Ways([shape], cuts, with_own_shape(1))


@rule("Tile")
def _tile(node: Node) -> Ways | None:
    if (multiples := values.elements(node.inputs[1])) is None:
        return None
    given = node.inputs[0].shape

    def local(part: Slice) -> Sequence[Tensor]:
        repeated = None if part.cut.inputs else part.cut.outputs[0]
        return part.copy({1: part.measures.shape(tuple(multiples), repeated, node.inputs[1].dtype)})

    cuts = [Cut({0: axis}, [axis]) for axis, multiple in enumerate(multiples) if multiple == 1]
    cuts += [Cut({}, [axis]) for axis, dim in enumerate(given) if dim == 1]
    return Ways([[dim * multiple for dim, multiple in zip(given, multiples, strict=True)]], cuts, local)


@rule("Range")
def _range(node: Node) -> Ways | None:
    start, limit, step = (values.elements(tensor) for tensor in node.inputs)
    if not (start and limit and step == [1] and sizes.is_natural(limit[0] - start[0])):
        return None
    return Ways([[limit[0] - start[0]]])
