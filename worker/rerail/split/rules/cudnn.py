"""cuDNN's recurrent kernels, which an LSTM or a GRU becomes on a GPU."""

from rerail.split.graph import Combine, Layout, Node
from rerail.split.rules.empty import never_empty
from rerail.split.rules.table import HEAVY, RANKLESS, Cut, Ways, rule

_RESERVE = "cuDNN's reserve"
"""The arrangement of what a kernel keeps for its gradient."""
_WEIGHTS, _STATES = 3, 3


def _axis_of_rows(node: Node) -> int:
    return int("time_major" not in node.attrs or node.attrs["time_major"].b)


def _cut_inputs(node: Node) -> dict[int, int | Combine] | None:
    """The axis of the rows in each input but the weights. A GRU has a scalar in place of a cell's state."""
    if node.attrs["dropout"].f or any(tensor.dims is None for tensor in node.inputs) or node.inputs[0].rank != 3:
        return None
    return {
        place: _axis_of_rows(node) if tensor.rank == 3 else 0
        for place, tensor in enumerate(node.inputs)
        if tensor.rank and place != _WEIGHTS
    }


@rule("CudnnRNN CudnnRNNV3", HEAVY, RANKLESS)
def _recurrence(node: Node) -> Ways | None:
    if (inputs := _cut_inputs(node)) is None:
        return None
    sequences, hidden, cell = (tensor.shape for tensor in node.inputs[:_STATES])
    axis, reserves = _axis_of_rows(node), len(node.outputs) - _STATES
    shapes = [[*sequences[:2], None], hidden, cell, *[[sequences[axis]]] * reserves]
    layouts: list[Layout] = [axis, axis, axis if cell else None, *[0] * reserves]
    return Ways(shapes, [Cut(inputs, layouts)], never_empty, arrangements=[None] * _STATES + [_RESERVE] * reserves)


@rule("CudnnRNNBackprop CudnnRNNBackpropV3", HEAVY, RANKLESS)
def _recurrence_gradient(node: Node) -> Ways | None:
    if (inputs := _cut_inputs(node)) is None or node.inputs[-1].arrangement != _RESERVE:
        return None
    layouts = [*map(inputs.get, range(_STATES)), Combine.SUM]
    shapes = [tensor.shape for tensor in node.inputs[: len(layouts)]]
    return Ways(shapes, [Cut(inputs, layouts)], never_empty, arrangements=[None] * len(layouts))
