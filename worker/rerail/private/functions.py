"""Calling a traced function without the checks and the packing that cost a millisecond a step."""

import contextlib
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python.eager import cancellation

from rerail.aliases import Nest

Traced: TypeAlias = tf.types.experimental.ConcreteFunction


def call(function: Traced, arguments: Sequence[Nest]) -> tf.Tensor:
    """Returns its one result. The arguments must be of the types that it was traced for."""
    leaves = [it for it in tf.nest.flatten(arguments, expand_composites=True) if it is not None]
    inputs = [
        leaf if isinstance(leaf, tf.Tensor) else tf.constant(leaf, slot.dtype)
        for leaf, slot in zip(leaves, function.inputs, strict=False)
    ]
    return function._inference_function.call_flat(*inputs, *function.captured_inputs)[0]


def prepare(function: Traced) -> None:
    """Has TensorFlow optimize the graph, as it does in a first call. A call that is already cancelled runs no op."""
    slots = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    if any(slot.dtype == tf.variant for slot in slots):
        return
    inputs = [tf.zeros([], slot.dtype) for slot in slots]
    (manager := cancellation.CancellationManager()).start_cancel()
    with contextlib.suppress(tf.errors.CancelledError), cancellation.CancellationManagerContext(manager):
        function._inference_function.call_flat(*inputs, *function.captured_inputs)
