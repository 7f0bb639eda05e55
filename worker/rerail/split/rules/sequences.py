"""Ops on signals and sequences."""

from rerail.split.graph import Node
from rerail.split.rules import empty
from rerail.split.rules.table import HEAVY, Ways, keeping, labelled, rule


@rule("FFT IFFT RFFT IRFFT", HEAVY)
def _fourier_transform(node: Node) -> Ways:
    *leading, length = node.inputs[0].shape
    shape = [*leading, length if len(node.inputs) == 1 else None]
    return keeping(node, [0], range(len(leading)), [shape], empty.never_empty)


@rule("RFFT2D IRFFT2D", HEAVY)
def _real_fourier_transform_2d(node: Node) -> Ways:
    leading = node.inputs[0].shape[:-2]
    return keeping(node, [0], range(len(leading)), [[*leading, None, None]], empty.never_empty)


@rule("ReverseSequence")
def _reverse_sequences(node: Node) -> Ways:
    given, rows = node.inputs[0], node.attrs["batch_dim"].i
    ways = labelled(node, {0: range(given.rank), 1: [rows]}, [range(given.rank)])
    return Ways(ways.shapes, [cut for cut in ways.cuts if cut.inputs[0] == rows])
