"""Making a running mean of one number for each batch give each rank's number its share of the weight."""

from collections.abc import Iterator

import keras
import tensorflow as tf
from keras.src.trainers.compile_utils import CompileLoss

from rerail.aliases import Nest
from rerail.private.patches.replacement import Replacement
from rerail.private.patches.share import Share


def replacements(share: Share) -> Iterator[Replacement]:
    update, compiled = keras.metrics.Mean.update_state, CompileLoss.call
    weights = [share.fraction]

    def update_share(metric: keras.Metric, values: tf.Tensor, sample_weight: tf.Tensor | None = None) -> object:
        single = sample_weight is None and tf.convert_to_tensor(values).shape.rank == 0
        return update(metric, values, weights[-1] if single else sample_weight)

    def call_with_rows(loss: CompileLoss, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        """Keras weights each output's loss by the batch's rows, but only where their number is static."""
        first = tf.nest.flatten(y_pred)[0]
        weights.append(tf.shape(first)[0] if first.shape.rank else share.fraction)
        try:
            return compiled(loss, y_true, y_pred, sample_weight)
        finally:
            weights.pop()

    yield Replacement(keras.metrics.Mean, "update_state", update_share)
    yield Replacement(CompileLoss, "call", call_with_rows)
