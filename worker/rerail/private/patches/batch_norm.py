"""Making synchronized BatchNorm's statistics right for uneven shares of the rows, and under a mask."""

from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.ops import nn as keras_nn

from rerail.private.patches.replacement import Replacement
from rerail.private.patches.share import Share

Moments = tuple[tf.Tensor, tf.Tensor]


def replacements(share: Share) -> Iterator[Replacement]:
    local_moments = keras.layers.BatchNormalization._moments

    def pooled_moments(weights: tf.Tensor, x: tf.Tensor, axes: Sequence[int], keepdims: bool) -> Moments:
        sums = tf.stack([tf.reduce_sum(term, axes, keepdims) for term in (weights, x, tf.square(x))])
        count, first, second = tf.unstack(share.pooled(sums), 3)
        count = tf.maximum(count, 1.0)
        mean = first / count
        return mean, tf.maximum(second / count - tf.square(mean), 0.0)

    def moments(x: tf.Tensor, axes: Sequence[int], keepdims: bool) -> Moments:
        return pooled_moments(tf.ones_like(x), x, axes, keepdims)

    def masked_moments(layer: keras.layers.BatchNormalization, inputs: tf.Tensor, mask: tf.Tensor | None) -> Moments:
        """With a mask, Keras forgets that the layer is synchronized."""
        if mask is None or not layer.synchronized:
            mean, variance = local_moments(layer, inputs, mask)
            return mean, variance
        kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
        masked = tf.where(kept, inputs, tf.zeros_like(inputs))
        return pooled_moments(tf.cast(kept, inputs.dtype), masked, layer._reduction_axes, False)

    yield Replacement(keras_nn, "_compute_moments_sync", moments)
    yield Replacement(keras.layers.BatchNormalization, "_moments", masked_moments)
