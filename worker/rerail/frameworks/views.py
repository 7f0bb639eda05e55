"""A tensor's memory as a NumPy array."""

import numpy as np
import tensorflow as tf


def of(value: tf.Tensor | np.ndarray | np.generic) -> np.ndarray:
    """Nothing on the CPU is copied. `np.asarray` fails on a scalar of a type such as bfloat16, unless told the type."""
    is_scalar = isinstance(value, tf.Tensor) and not value.shape.rank
    return np.asarray(value, tf.as_dtype(value.dtype).as_numpy_dtype if is_scalar else None)
