"""Looking an embedding's rows up in its variable.

Keras 3 reads the whole table first, which TensorFlow does by copying it once it has had a sparse update.
"""

import tensorflow as tf
from keras.src import backend, ops

from rerail.aliases import Leaf
from rerail.frameworks.replacement import Replacement

_LARGE = 1 << 20


def replacement() -> Replacement:
    take = ops.take

    def take_rows(x: Leaf, indices: Leaf, axis: int | None = None) -> tf.Tensor:
        table = x.value if isinstance(x, backend.Variable) else None  # a tensor, where it casts itself
        large = isinstance(table, tf.Variable) and table.shape.num_elements() >= _LARGE
        if not (large and axis == 0 and isinstance(indices, tf.Tensor)):
            return take(x, indices, axis)
        return tf.gather(table, tf.where(indices < 0, indices + x.shape[0], indices))

    return Replacement(ops, "take", take_rows)
