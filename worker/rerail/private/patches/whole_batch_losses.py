"""Computing a loss that is no mean over rows, such as Dice or a contrastive one, on the whole global batch."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from rerail.aliases import Loss, Nest
from rerail.private import adapters, variables
from rerail.private.adapters.adapter import Adapter
from rerail.private.patches import trials
from rerail.private.patches.replacement import Replacement
from rerail.private.patches.share import Share

_KERAS_LOSSES_THAT_MIX = ("dice", "tversky", "circle")
_mixing = trials.Verdicts[bool]()


def replacements(adapter: Adapter, share: Share) -> Iterator[Replacement]:
    """Every rank then has the same loss, whose gradient reaches its own rows alone."""
    call = adapter.keras.losses.Loss.__call__

    def call_on_all_rows(loss: Loss, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        if not (share.can_exchange() and _mixing.of(loss, (y_true, y_pred), lambda: _mixes_rows(loss, y_true, y_pred))):
            return call(loss, y_true, y_pred, sample_weight)
        arguments = trials.with_all_rows(adapter, share, (y_true, y_pred, sample_weight))
        with variables.as_one_process():
            return call(loss, *arguments)

    yield Replacement(adapter.keras.losses.Loss, "__call__", call_on_all_rows)


def _mixes_rows(loss: Loss, y_true: Nest, y_pred: Nest) -> bool:
    """Whether the loss of some made-up rows is not what follows from the losses of two parts of them.

    Keras's own are known. One that cannot be tried on such rows is computed on the whole batch, to be safe.
    """
    function = getattr(loss, "fn", type(loss))
    if not all(map(trials.has_rows, tf.nest.flatten((y_true, y_pred)))) or loss.reduction in (None, "none"):
        return False
    if adapters.is_built_in(function) and adapters.is_built_in(loss.call):
        return function.__name__ in _KERAS_LOSSES_THAT_MIX

    def called(pair: Nest) -> tf.Tensor:
        pair = tf.nest.map_structure(lambda it: tf.cast(it, loss.dtype), pair) if hasattr(loss, "dtype") else pair
        return tf.cast(loss.call(*pair), tf.float64)

    def values(pair: Nest) -> np.ndarray:
        return np.asarray(called(pair))

    if trials.pools_chosen_rows(called, (y_true, y_pred)):
        return True
    if not (found := trials.on_parts(values, (y_true, y_pred), labels=len(tf.nest.flatten(y_true)))):
        return True
    all_rows, first, second = found
    if all_rows.shape[1:] != first.shape[1:] or first.shape[1:] != second.shape[1:]:
        return True
    expected = np.concatenate([first, second]) if all_rows.ndim else trials.mean_of(first, second)
    return all_rows.shape != expected.shape or not trials.close(all_rows, expected)
