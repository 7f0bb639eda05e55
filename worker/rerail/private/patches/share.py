"""What the patches of a step know of the other ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class Share:
    """A rank's part of a global batch, inside a traced step."""

    fraction: tf.Tensor
    """Of the batch's rows. It is 0 on a rank that has only a stand-in row."""
    total: Callable[[tf.Tensor], tf.Tensor]
    """Sums a tensor over all ranks."""

    def times(self, value: tf.Tensor) -> tf.Tensor:
        """Zero on a rank without rows, even if its stand-in row gave NaN."""
        return tf.math.multiply_no_nan(value, tf.cast(self.fraction, value.dtype))

    def divided(self, value: tf.Tensor) -> tf.Tensor:
        """The value that `times` turns back into this one."""
        return tf.math.divide_no_nan(value, tf.cast(self.fraction, value.dtype))

    def if_any_rows(self, value: tf.Tensor) -> tf.Tensor:
        return tf.math.multiply_no_nan(value, tf.cast(self.fraction > 0, value.dtype))
