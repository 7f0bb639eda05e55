"""Calling a traced function without the checks and the packing that cost a millisecond a step."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def call(function: Any, arguments: Sequence[Any]) -> Any:
    """Returns its one result. The arguments must be of the types that it was traced for."""
    leaves = [it for it in tf.nest.flatten(arguments, expand_composites=True) if it is not None]
    inputs = [
        leaf if isinstance(leaf, tf.Tensor) else tf.constant(leaf, slot.dtype)
        for leaf, slot in zip(leaves, function.inputs, strict=False)
    ]
    return function._inference_function.call_flat(*inputs, *function.captured_inputs)[0]
