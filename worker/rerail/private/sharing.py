"""Making a step that was written for one process do one worker's share of a global batch.

The rule is that a worker's loss estimates the global loss, as a mean over its own rows does. The mean of the workers'
gradients, weighted by their shares of the rows, is then the global gradient. While a step is traced, the few places in
Keras and TensorFlow that break the rule are replaced, and every optimizer takes that mean before anything else, so that
clipping, accumulation and loss scaling see what they would see in one process.
"""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.tensorflow.ops import nn as keras_nn
from keras.src.losses import loss as keras_loss
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.trainers.compile_utils import CompileLoss
from tensorflow.python.distribute.cross_device_utils import CollectiveReplicaLauncher
from tensorflow.python.ops import gen_random_ops

from rerail.private import riding, variables

_STATELESS = {
    "random_uniform": "StatelessRandomUniform",
    "random_standard_normal": "StatelessRandomNormal",
    "truncated_normal": "StatelessTruncatedNormal",
}
_LASTING_KEYS = 1 << 30
_exchanges = itertools.count()
"""Numbers the exchanges of the step that is being traced, including those that follow its `sharing` block."""


def total(values: Any) -> Any:
    """The sum over all workers."""
    replica = tf.distribute.get_replica_context()
    if replica.num_replicas_in_sync == 1:
        return values
    kinds = [(it.dtype.name, it.shape) for it in tf.nest.flatten(values)]
    if not all(shape.is_fully_defined() for _, shape in kinds):
        return replica.all_reduce("SUM", values)

    # TensorFlow takes a new key for each exchange, which costs a round trip to rank 0 and is never forgotten. These
    # follow from the place in the step, and so are alike in every rank's trace, whenever that was made.
    def lasting_key(_: object) -> int:
        return _LASTING_KEYS + zlib.crc32(repr((next(_exchanges), kinds)).encode()) % _LASTING_KEYS

    with mock.patch.object(CollectiveReplicaLauncher, "_next_instance_key", lasting_key):
        return replica.all_reduce("SUM", values)


def weighted(value: Any, share: Any) -> Any:
    """Zero for a worker without rows, even if its stand-in row gave NaN."""
    return tf.math.multiply_no_nan(value, tf.cast(share, value.dtype))


@contextlib.contextmanager
def sharing(share: Any, *, seeds: Any, applied: list[Any], own_shapes: bool) -> Iterator[list[riding.Seat]]:
    """`share` is this worker's fraction of the rows. Each optimizer that the step uses is added to `applied`.

    With `own_shapes`, the workers' rows may differ in shape, and so may the traces that they run in one step.
    It yields a list that gains a seat for each exchange of gradients.
    """
    global _exchanges
    _exchanges = itertools.count()
    seats: list[riding.Seat] = []
    changes = [*_optimizers(share, applied, seats), *_random_ops(seeds), *_means(share)]
    if tf.distribute.get_replica_context().num_replicas_in_sync > 1:
        changes += [*_losses(share, own_shapes), (keras_nn, "_compute_moments_sync", _moments(share))]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in changes:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield seats


def _total_with_seat(gradients: list[Any], seats: list[riding.Seat]) -> list[Any]:
    if any(it.dtype != tf.float32 for it in gradients) or tf.distribute.get_replica_context().num_replicas_in_sync == 1:
        return list(total(gradients))
    start = len(gradients[0].graph.get_operations())
    *sums, last = total([*gradients, zeros := tf.identity(tf.zeros(riding.SIZE))])
    seats.append(riding.Seat(zeros, last, start))
    return list(sums)


def _optimizers(share: Any, applied: list[Any], seats: list[riding.Seat]) -> Iterator[tuple[Any, str, Any]]:
    def replacing(apply: Callable[..., Any]) -> Callable[..., Any]:
        def apply_mean(optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
            if not any(optimizer is known for known in applied):
                applied.append(optimizer)
            grads = list(grads)
            if tf.distribute.has_strategy():  # not so for an optimizer inside another
                own = [weighted(tf.convert_to_tensor(grad), share) for grad in grads if grad is not None]
                means = iter(_total_with_seat(own, seats) if own else [])
                grads = [None if grad is None else next(means) for grad in grads]
            with variables.as_one_process():
                return apply(optimizer, grads, trainable_variables)

        return apply_mean

    classes = [BaseOptimizer]
    for each in classes:
        classes.extend(it for it in each.__subclasses__() if it not in classes)
        if "apply" in vars(each):
            yield each, "apply", replacing(each.apply)


def _losses(share: Any, own_shapes: bool) -> Iterator[tuple[Any, str, Any]]:
    reduce, average = keras_loss.reduce_weighted_values, tf.nn.compute_average_loss

    def over_share(value: Any) -> Any:
        return tf.math.divide_no_nan(value, tf.cast(share, value.dtype))

    def reduce_share(
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: Any = "sum_over_batch_size",
        dtype: Any = None,
    ) -> Any:
        loss = reduce(values, sample_weight, mask, reduction, dtype)
        if len(values.shape) == 0:
            return loss  # the loss function has reduced it already
        if reduction == "sum":
            return over_share(loss)
        if reduction in (None, "none"):  # reported as a mean, differentiated as a sum
            return over_share(loss) + tf.stop_gradient(loss - over_share(loss))
        # A mean over anything but rows: tokens, unmasked steps or sample weights.
        if reduction == "mean_with_sample_weight" and sample_weight is not None:
            count = reduce(tf.ones_like(values), sample_weight, mask, "sum", dtype)
        elif mask is not None:
            count = tf.reduce_sum(tf.cast(mask, loss.dtype))
        elif not values.shape[1:].is_fully_defined() or (own_shapes and len(values.shape) > 1):
            count = tf.cast(tf.size(values), loss.dtype)
        else:
            return loss
        count = tf.stop_gradient(count * tf.cast(share > 0, count.dtype))
        return over_share(loss * tf.math.divide_no_nan(count, total(count)))

    def average_share(per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None) -> Any:
        with variables.as_one_process():
            loss = average(per_example_loss, sample_weight, global_batch_size)
        return loss if global_batch_size is None else over_share(loss)

    yield keras_loss, "reduce_weighted_values", reduce_share
    yield keras_loss, "scale_loss_for_distribution", lambda value: value
    yield keras_loss, "unscale_loss_for_distribution", lambda value: value
    yield tf.nn, "compute_average_loss", average_share
    yield tf.nn, "scale_regularization_loss", lambda regularization_loss: tf.reduce_sum(regularization_loss)


def _means(share: Any) -> Iterator[tuple[Any, str, Any]]:
    """A running mean of one number for each batch must give each worker's number its share of the weight."""
    update, compiled = keras.metrics.Mean.update_state, CompileLoss.call
    weights = [share]

    def update_share(metric: Any, values: Any, sample_weight: Any = None) -> Any:
        single = sample_weight is None and tf.convert_to_tensor(values).shape.rank == 0
        return update(metric, values, weights[-1] if single else sample_weight)

    def call_with_rows(loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Keras weights each output's loss by the batch's rows, but only where their number is static."""
        first = tf.nest.flatten(y_pred)[0]
        weights.append(tf.shape(first)[0] if first.shape.rank else share)
        try:
            return compiled(loss, y_true, y_pred, sample_weight)
        finally:
            weights.pop()

    yield keras.metrics.Mean, "update_state", update_share
    yield CompileLoss, "call", call_with_rows


def _moments(share: Any) -> Callable[..., Any]:
    """Synchronized BatchNorm's statistics, right for uneven shares too."""

    def pool(sums: Any) -> tuple[Any, Callable[[Any], Any]]:
        def gradient(upstream: Any) -> Any:
            return tf.math.divide_no_nan(total(weighted(upstream, share)), tf.cast(share, upstream.dtype))

        return total(weighted(sums, share > 0)), gradient

    def moments(x: Any, axes: Any, keepdims: bool) -> tuple[Any, Any]:
        sums = tf.stack([tf.reduce_sum(term, axes, keepdims) for term in (tf.ones_like(x), x, tf.square(x))])
        count, first, second = tf.unstack(tf.custom_gradient(pool)(sums), 3)
        mean = first / count
        return mean, tf.maximum(second / count - tf.square(mean), 0.0)

    return moments


def _random_ops(seeds: Any) -> Iterator[tuple[Any, str, Any]]:
    """`tf.random` keeps its state inside a kernel, where no checkpoint reaches. These draw from a variable instead."""

    def replacing(name: str, stateless: Callable[..., Any]) -> tuple[Any, str, Any]:
        stateful = getattr(gen_random_ops, name)

        def draw(*arguments: Any, **named: Any) -> Any:
            if tf.executing_eagerly():
                return stateful(*arguments, **named)
            return stateless(*arguments, **{k: v for k, v in named.items() if k not in ("seed", "seed2", "name")})

        return gen_random_ops, name, draw

    def floats(op: str) -> Callable[..., Any]:
        return lambda shape, dtype: getattr(tf.raw_ops, op)(shape=shape, seed=seeds.next(), dtype=dtype)

    def integers(shape: Any, minval: Any, maxval: Any) -> Any:
        return tf.random.stateless_uniform(shape, seeds.next(), minval, maxval, dtype=minval.dtype)

    def categories(logits: Any, num_samples: Any, output_dtype: Any = None) -> Any:
        return tf.random.stateless_categorical(logits, num_samples, seeds.next(), dtype=output_dtype or tf.int64)

    def shuffled(value: Any) -> Any:
        return tf.random.experimental.stateless_shuffle(value, seeds.next())

    for name, op in _STATELESS.items():
        yield replacing(name, floats(op))
    yield replacing("random_uniform_int", integers)
    yield replacing("multinomial", categories)
    yield replacing("random_shuffle", shuffled)


def new_seeds(seed: int) -> Any:
    return keras.random.SeedGenerator(seed, name="tf_random")
