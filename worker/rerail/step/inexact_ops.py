"""Finding the ops of a traced function that TensorFlow's deterministic kernels refuse, or make very slow.

The tables follow the kernels that ask `OpDeterminismRequired()` in TensorFlow's source.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import tensorflow as tf

from rerail.frameworks import variables
from rerail.frameworks.functions import Traced
from rerail.split import graph_protos

_REFUSED_BY_XLA = {"MaxPoolGrad", "MaxPoolGradV2"}
"""The ops that XLA refuses. It does so on a CPU too, although TensorFlow's message speaks of a GPU."""
_REFUSED_ON_A_GPU = {
    "AdjustContrast",
    "AdjustContrastv2",
    "Bincount",
    "CropAndResizeGradBoxes",
    "CropAndResizeGradImage",
    "DenseBincount",
    "Dilation2DBackpropFilter",
    "Dilation2DBackpropInput",
    "FakeQuantWithMinMaxVarsGradient",
    "FakeQuantWithMinMaxVarsPerChannelGradient",
    "MaxPoolGradWithArgmax",
    "ResizeNearestNeighborGrad",
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
    "SparseTensorDenseMatMul",
}
_DATASET = re.compile(r"(?!Reduce)\w+Dataset(V[0-9]+)?")
"""The functions of these ops run in tf.data's threads, on the CPU."""
_LARGE_TABLE = 1 << 20
"""In elements. A GPU's deterministic sparse update copies its table to the host and back, which is cheap below this."""


@dataclass(frozen=True)
class InexactOp:
    """An op that is a reason to do without deterministic kernels."""

    op: str
    scope: str
    """The name scope of the op's layer, if it belongs to one."""
    problem: str
    fails: bool
    """Whether it is sure to raise under deterministic kernels."""

    def __str__(self) -> str:
        return f"{self.op}{f' in {self.scope}' if self.scope else ''} {self.problem}"


def find(function: Traced, *, on_gpu: bool, compiled: bool = False) -> list[InexactOp]:
    """The function's inexact ops, those that fail first. With `compiled` the caller has XLA compile the function."""
    found = [
        InexactOp(op.type, op.name.rpartition("/")[0], problem, fails)
        for op, by_xla in _ops(function, compiled=compiled)
        for problem, fails in _problems(op, on_gpu=on_gpu and "CPU" not in op.device, by_xla=by_xla)
    ]
    return sorted(found, key=lambda inexact: not inexact.fails)


def _ops(function: Traced, *, compiled: bool) -> Iterator[tuple[tf.Operation, bool]]:
    """Each op of the function and of those that it calls, and whether XLA compiles it."""
    waiting, seen = [(function.graph, compiled or graph_protos.must_compile(function.function_def))], set()
    while waiting:
        graph, compiled = waiting.pop()
        for op in graph.get_operations():
            yield op, compiled
            for name, called in graph_protos.callees(op).items():
                if (name, compiled) not in seen and not _DATASET.fullmatch(op.type):
                    seen.add((name, compiled))
                    by_xla = compiled or graph_protos.must_compile(called.cached_definition)
                    waiting.append((graph_protos.graph_of(called), by_xla))


def _problems(op: tf.Operation, *, on_gpu: bool, by_xla: bool) -> Iterator[tuple[str, bool]]:
    """The op's problem, and whether it is sure to fail. Under XLA a GPU's op may not, since XLA has its own kernels."""
    kind = op.type
    if kind == "Timestamp":
        yield "has no deterministic form", True
    elif by_xla and kind in _REFUSED_BY_XLA:
        yield "has no deterministic form under XLA", True
    elif not on_gpu:
        return
    elif by_xla and kind == "MaxPool3DGrad":
        yield "may have no deterministic form under XLA on a GPU", False
    elif kind in _REFUSED_ON_A_GPU or (kind.startswith("FusedBatchNormGrad") and not op.get_attr("is_training")):
        yield "has no deterministic kernel on a GPU", not by_xla
    elif kind.startswith("ResourceScatter") and (size := _table_size(op)) >= _LARGE_TABLE:
        yield f"is slow in its deterministic form on a GPU, for a table of {size:,} values", False


def _table_size(update: tf.Operation) -> int:
    return variables.shape_behind(update.inputs[0]).num_elements() or 0
