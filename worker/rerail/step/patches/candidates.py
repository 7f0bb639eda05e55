"""Sampling candidates from a seed, as for `nce_loss` and `sampled_softmax_loss`. TensorFlow has no stateless op."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

SAMPLERS = ("uniform_candidate_sampler", "log_uniform_candidate_sampler", "fixed_unigram_candidate_sampler")


def sampled(
    sampler: Callable[..., Any],
    next_seed: Callable[[], tf.Tensor],
    true_classes: tf.Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    **options: object,
) -> Any:
    """What the stateful `sampler` returns for the other arguments: the candidates, and the expected counts of the true
    classes and of the candidates."""
    with tf.init_scope():  # In a sample of one, each class's expected count is its chance.
        single = sampler(np.arange(range_max, dtype="int64")[:, None], 1, 1, False, range_max, seed=1, **options)
        chances = single.true_expected_count[:, 0]
        sums = np.cumsum(chances.numpy(), dtype="float64")
        bounds = tf.constant(sums / sums[-1])
        if unique and num_sampled > (possible := np.count_nonzero(chances)):
            raise ValueError(f"{num_sampled} unique candidates cannot be sampled from {possible} classes")
    seed = next_seed()

    def drawn(count: tf.Tensor | int) -> tf.Tensor:
        """The first so many classes of one endless sequence."""
        return tf.searchsorted(bounds, tf.random.stateless_uniform([count], seed, dtype=tf.float64), "right", tf.int64)

    found, tries = _first_unique(drawn, num_sampled) if unique else (drawn(num_sampled), tf.constant(num_sampled))

    def expected(classes: tf.Tensor) -> tf.Tensor:
        chance = tf.gather(chances, classes)
        at_least_once = -tf.math.expm1(tf.cast(tries, tf.float32) * tf.math.log1p(-chance))
        return tf.where(tf.equal(tries, num_sampled), chance * num_sampled, at_least_once)

    found = tf.ensure_shape(found, [num_sampled])
    return type(single)(found, expected(tf.ensure_shape(true_classes, [None, num_true])), expected(found))


def _first_unique(drawn: Callable[[tf.Tensor], tf.Tensor], wanted: int) -> tuple[tf.Tensor, tf.Tensor]:
    """So many different classes, and the draws that it took to find them."""
    (enough,) = tf.while_loop(
        lambda count: tf.size(tf.unique(drawn(count)).y) < wanted, lambda count: [2 * count], [tf.constant(2 * wanted)]
    )
    classes, places = tf.unique(drawn(enough))
    return classes[:wanted], tf.reduce_min(tf.where(tf.equal(places, wanted - 1))) + 1
