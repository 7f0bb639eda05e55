"""Making a rank's loss an estimate of the global batch's, as a mean over its own rows is.

The mean of the ranks' gradients, weighted by their rows, is then the global gradient.
"""

from collections.abc import Iterator

import tensorflow as tf
from keras.src.losses import loss as keras_loss

from rerail.private import variables
from rerail.private.patches.replacement import Replacement
from rerail.private.patches.share import Share


def replacements(share: Share, *, own_shapes: bool) -> Iterator[Replacement]:
    """With `own_shapes`, the ranks' rows may differ in shape, and so may the traces that they run in one step."""
    reduce, average = keras_loss.reduce_weighted_values, tf.nn.compute_average_loss

    def reduce_share(
        values: tf.Tensor,
        sample_weight: tf.Tensor | None = None,
        mask: tf.Tensor | None = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: str | None = None,
    ) -> tf.Tensor:
        loss = reduce(values, sample_weight, mask, reduction, dtype)
        if len(values.shape) == 0:
            return loss  # the loss function has reduced it already
        if reduction == "sum":
            return share.divided(loss)
        if reduction in (None, "none"):  # reported as a mean, differentiated as a sum
            return share.divided(loss) + tf.stop_gradient(loss - share.divided(loss))
        # A mean over anything but rows: tokens, unmasked steps or sample weights.
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            count = reduce(tf.ones_like(values), sample_weight, mask, "sum", dtype)
        elif mask is not None:
            count = tf.reduce_sum(tf.cast(mask, loss.dtype))
        elif not values.shape[1:].is_fully_defined() or (own_shapes and len(values.shape) > 1):
            count = tf.cast(tf.size(values), loss.dtype)
        else:
            return loss
        count = tf.stop_gradient(count * tf.cast(share.fraction > 0, count.dtype))
        return share.divided(loss * tf.math.divide_no_nan(count, share.total(count)))

    def average_share(
        per_example_loss: tf.Tensor, sample_weight: tf.Tensor | None = None, global_batch_size: int | None = None
    ) -> tf.Tensor:
        with variables.as_one_process():
            loss = average(per_example_loss, sample_weight, global_batch_size)
        return loss if global_batch_size is None else share.divided(loss)

    yield Replacement(keras_loss, "reduce_weighted_values", reduce_share)
    yield Replacement(keras_loss, "scale_loss_for_distribution", lambda value: value)
    yield Replacement(keras_loss, "unscale_loss_for_distribution", lambda value: value)
    yield Replacement(tf.nn, "compute_average_loss", average_share)
    yield Replacement(
        tf.nn, "scale_regularization_loss", lambda regularization_loss: tf.reduce_sum(regularization_loss)
    )
