"""Making a rank's loss an estimate of the global batch's, as a mean over its own rows is.

The mean of the ranks' gradients, weighted by their rows, is then the global gradient.
"""

from collections.abc import Iterator

import tensorflow as tf

from rerail.private import variables
from rerail.private.adapters.adapter import Adapter, Reduction
from rerail.private.patches.replacement import Replacement
from rerail.private.patches.share import Share


def replacements(adapter: Adapter, share: Share) -> Iterator[Replacement]:
    average = tf.nn.compute_average_loss

    def estimate(loss: tf.Tensor, values: tf.Tensor, reduction: Reduction, count: tf.Tensor | None) -> tf.Tensor:
        if len(values.shape) == 0 or not tf.distribute.has_strategy():
            return loss  # the loss function has reduced it already, or it is of the whole batch
        if reduction == "sum":
            return share.divided(loss)
        if reduction == "none":  # reported as a mean, differentiated as a sum
            return share.divided(loss) + tf.stop_gradient(loss - share.divided(loss))
        # A mean over anything but rows: tokens, unmasked steps or sample weights.
        if count is None:
            if values.shape[1:].is_fully_defined() and not (share.own_shapes and len(values.shape) > 1):
                return loss
            count = tf.size(values)
        count = tf.stop_gradient(tf.cast(count, loss.dtype) * tf.cast(share.fraction > 0, loss.dtype))
        return share.divided(loss * tf.math.divide_no_nan(count, share.total(count)))

    def average_share(
        per_example_loss: tf.Tensor, sample_weight: tf.Tensor | None = None, global_batch_size: int | None = None
    ) -> tf.Tensor:
        with variables.as_one_process():
            loss = average(per_example_loss, sample_weight, global_batch_size)
        return loss if global_batch_size is None or not tf.distribute.has_strategy() else share.divided(loss)

    yield from adapter.reducing(estimate)
    yield Replacement(tf.nn, "compute_average_loss", average_share)
    yield Replacement(
        tf.nn, "scale_regularization_loss", lambda regularization_loss: tf.reduce_sum(regularization_loss)
    )
