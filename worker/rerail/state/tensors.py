"""Reading and writing variables without a copy, whatever strategy is around."""

import zlib
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from rerail.frameworks import views

_LARGE = 1 << 18
"""From so many elements on, a copy costs more than another eager op or two."""


def read(variables: Iterable[tf.Variable]) -> list[tf.Tensor]:
    """No copy is made now. The next update of each variable sees that its buffer is shared, and makes one."""
    return list(map(_read, variables))


def assign(variables: Iterable[tf.Variable], values: Iterable[tf.Tensor | np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.convert_to_tensor(value, variable.dtype))


def arrays(variables: Iterable[tf.Variable]) -> list[np.ndarray]:
    """Views of those on the CPU, and copies of those on a GPU."""
    return list(map(views.of, read(variables)))


def checksum(variable: tf.Variable) -> int:
    """Of every element."""
    (array,) = arrays([variable])
    return zlib.crc32(repr(array.tolist()).encode() if array.dtype.kind == "O" else np.ravel(array).view("uint8").data)


def _read(variable: tf.Variable) -> tf.Tensor:
    # After a gather or a sparse update, as of an embedding, TensorFlow would copy the whole variable for each read.
    if (variable.shape.num_elements() or 0) >= _LARGE:
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)
