"""Making synchronized BatchNorm's statistics right for uneven shares of the rows, and under a mask."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from rerail.private.adapters.adapter import Adapter, Moments
from rerail.private.patches.replacement import Replacement
from rerail.private.patches.share import Share


def replacements(adapter: Adapter, share: Share) -> Iterable[Replacement]:
    def moments(x: tf.Tensor, axes: Sequence[int], keepdims: bool, mask: tf.Tensor | None) -> Moments:
        weights = tf.ones_like(x)
        if mask is not None:
            kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(x))
            weights, x = tf.cast(kept, x.dtype), tf.where(kept, x, tf.zeros_like(x))
        sums = tf.stack([tf.reduce_sum(term, axes, keepdims) for term in (weights, x, tf.square(x))])
        count, first, second = tf.unstack(share.pooled(sums) if tf.distribute.has_strategy() else sums, 3)
        count = tf.maximum(count, 1.0)
        mean = first / count
        return mean, tf.maximum(second / count - tf.square(mean), 0.0)

    return adapter.synchronizing(moments)
