"""Making synchronized BatchNorm's statistics right for uneven shares of the rows too."""

from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from keras.src.backend.tensorflow.ops import nn as keras_nn

from rerail.private.patches.replacement import Replacement
from rerail.private.patches.share import Share


def replacements(share: Share) -> Iterator[Replacement]:
    def pool(sums: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            return share.divided(share.total(share.times(upstream)))

        return share.total(share.if_any_rows(sums)), gradient

    def moments(x: tf.Tensor, axes: Sequence[int], keepdims: bool) -> tuple[tf.Tensor, tf.Tensor]:
        sums = tf.stack([tf.reduce_sum(term, axes, keepdims) for term in (tf.ones_like(x), x, tf.square(x))])
        count, first, second = tf.unstack(tf.custom_gradient(pool)(sums), 3)
        mean = first / count
        return mean, tf.maximum(second / count - tf.square(mean), 0.0)

    yield Replacement(keras_nn, "_compute_moments_sync", moments)
