"""Reading and writing variables without a copy, whatever strategy is around."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf


def read(variables: Iterable[tf.Variable]) -> list[tf.Tensor]:
    """No copy is made now. The next update of each variable sees that its buffer is shared, and makes one."""
    return [tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype) for variable in variables]


def assign(variables: Iterable[tf.Variable], values: Iterable[tf.Tensor | np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.convert_to_tensor(value, variable.dtype))
