"""Products of matrices, einsums, and other ops on batches of matrices."""

from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf

from rerail.split import values
from rerail.split.graph import Combine, Node, Tensor
from rerail.split.rules.table import HEAVY, Slice, Ways, keeping, labelled, rule

_HEADROOM = 8


def with_headroom(part: Slice, replaced: Mapping[int, Tensor] | None = None) -> Sequence[Tensor]:
    """Writes one slice's copy of an op that is linear in its first input, and that may sum over the rows.

    One slice's term of a float16 sum can overflow although the whole sum does not, and loss scaling would then skip a
    step that one process makes. So the term is computed at a fraction of its size, and enlarged in float32.
    """
    node, build, inputs = part.node, part.build, part.inputs(replaced)
    if part.cut.outputs[0] is not Combine.SUM or node.output.dtype != tf.float16:
        return build.copy(node, inputs).outputs
    inputs[0] = build.op("Mul", inputs[0], build.constant(1 / _HEADROOM, tf.float16))
    term = build.widened(build.copy(node, inputs).output)
    return [build.op("Mul", term, build.constant(_HEADROOM, tf.float32))]


def _product(node: Node, inputs: Sequence[Sequence[Hashable]], output: Sequence[Hashable]) -> Ways:
    return labelled(node, dict(enumerate(inputs)), [output], with_headroom, broadcasts=True, combine=Combine.SUM)


@rule("MatMul", HEAVY)
def _matrix_product(node: Node) -> Ways:
    return _product(
        node, ["km" if node.attrs["transpose_a"].b else "mk", "nk" if node.attrs["transpose_b"].b else "kn"], "mn"
    )


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3", HEAVY)
def _batched_product(node: Node) -> Ways:
    left, right = (range(2 - tensor.rank, 0) for tensor in node.inputs)
    inputs = [[*left, *("km" if node.attrs["adj_x"].b else "mk")], [*right, *("nk" if node.attrs["adj_y"].b else "kn")]]
    return _product(node, inputs, [*max(left, right, key=len), *"mn"])


@rule("Einsum", HEAVY)
def _einsum(node: Node) -> Ways | None:
    def spelled(term: str, implied: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *(range(-implied, 0) if dots else ()), *after]

    left, right = node.attrs["equation"].s.decode().split("->")
    terms = left.split(",")
    implied = [tensor.rank - len(term.replace("...", "")) for tensor, term in zip(node.inputs, terms, strict=True)]
    output = spelled(right, max(implied))
    if len(set(output)) < len(output):
        return None
    return _product(node, list(map(spelled, terms, implied)), output)


@rule("FFT2D IFFT2D", HEAVY)
@rule("MatrixBandPart MatrixInverse Cholesky MatrixSolve")
def _by_matrix(node: Node) -> Ways:
    """The output has the shape of the last input that holds matrices."""
    places = [place for place, tensor in enumerate(node.inputs) if tensor.rank]
    return keeping(node, places, range(node.inputs[0].rank - 2), [node.inputs[places[-1]].shape])


@rule("MatrixTriangularSolve", HEAVY)
def _triangular_solve(node: Node) -> Ways:
    """Unlike MatrixSolve, it broadcasts. Each column of the right-hand side is solved by itself."""
    left, right = (range(2 - tensor.rank, 0) for tensor in node.inputs)
    inputs = {0: [*left, *"mm"], 1: [*right, *"mn"]}
    return labelled(node, inputs, [[*max(left, right, key=len), *"mn"]], broadcasts=True)


@rule("MatrixDiagV3")
def _from_diagonals(node: Node) -> Ways | None:
    """One diagonal takes the input's last axis, and a band of them its last two."""
    if (offsets := values.numbers(node.inputs[1])) is None:
        return None
    leading = node.inputs[0].shape[: -len(set(offsets))]
    return keeping(node, [0], range(len(leading)), [[*leading, None, None]])


@rule("MatrixDiagPartV3")
def _diagonals(node: Node) -> Ways | None:
    if (offsets := values.numbers(node.inputs[1])) is None:
        return None
    leading = node.inputs[0].shape[:-2]
    return keeping(node, [0], range(len(leading)), [[*leading, *[None] * len(set(offsets))]])


@rule("MatrixSetDiagV3")
def _with_diagonals(node: Node) -> Ways:
    matrices = node.inputs[0]
    return keeping(node, [0, 1], range(matrices.rank - 2), [matrices.shape])
