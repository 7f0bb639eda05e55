"""Making a model's result for a row depend on that row alone, so that a trial can compare a batch with its parts."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import tensorflow as tf
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2

from rerail.aliases import Layer
from rerail.private.adapters.adapter import Adapter
from rerail.private.patches.replacement import Replacement, replaced

_DRAWN = 0.96875
"""So high that dropout keeps its input."""
_FLOATS = {
    gen_random_ops: ("random_uniform", "random_standard_normal", "truncated_normal"),
    gen_stateless_random_ops_v2: (
        "stateless_random_uniform_v2",
        "stateless_random_normal_v2",
        "stateless_truncated_normal_v2",
    ),
}


def in_place(adapter: Adapter) -> AbstractContextManager[None]:
    """Inside, the usual random ops give a constant, and BatchNorm uses its moving statistics. Build layers before."""
    normalization = next(it for it in adapter.keras.layers.BatchNormalization.__mro__ if "call" in vars(it))
    normalize: Callable[..., tf.Tensor] = normalization.call

    def without_batch(layer: Layer, inputs: tf.Tensor, training: object = None, mask: object = None) -> tf.Tensor:
        return normalize(layer, inputs, training=False, mask=mask)

    def floats(shape: tf.Tensor, dtype: tf.DType = tf.float32, **_: object) -> tf.Tensor:
        return tf.fill(shape, tf.constant(_DRAWN, dtype))

    def integers(shape: tf.Tensor, minval: tf.Tensor, maxval: tf.Tensor, **_: object) -> tf.Tensor:
        return tf.fill(shape, (minval + maxval) // 2)

    return replaced(
        [
            Replacement(normalization, "call", without_batch),
            *(Replacement(module, name, floats) for module, names in _FLOATS.items() for name in names),
            Replacement(gen_random_ops, "random_uniform_int", integers),
            Replacement(gen_stateless_random_ops_v2, "stateless_random_uniform_int_v2", integers),
        ]
    )
