"""Sending a few numbers along with the gradients, although they are only known later in the trace.

A second all-reduce, however small, costs about two milliseconds a step.
"""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from rerail.private import pipelines

SIZE = 64


@dataclass(frozen=True)
class Seat:
    """Zeros that went into an all-reduce, and their sum."""

    zeros: Any
    total: Any
    start: int
    """How many ops the graph had before it."""


def ride(seat: Seat | None, values: Any) -> Any | None:
    """The sum of a vector over all workers, or None if it cannot take the seat."""
    size = values.shape[0]
    if not seat or size > SIZE or seat.zeros.graph is not values.graph or _waits_for(seat, values):
        return None
    seat.zeros.op._update_input(0, tf.pad(values, [[0, SIZE - size]]))
    return seat.total[:size]


def _waits_for(seat: Seat, values: Any) -> bool:
    """Through data, or through the order in which TensorFlow will run the ops that share state."""
    late = {seat.zeros.op}
    state: set[str] = set()
    for op in values.graph.get_operations()[seat.start :]:
        handles = [it for it in op.inputs if it.dtype == tf.resource]
        if any(it.op.type != "Placeholder" for it in handles):
            return True  # which variable that is cannot be told
        shared = {it.name for it in handles} or ({""} if pipelines.is_stateful(op.type) else set())
        if shared & state or late.intersection([*(it.op for it in op.inputs), *op.control_inputs]):
            late.add(op)
            state |= shared
    return values.op in late
