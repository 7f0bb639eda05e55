"""Computing a loss that is no mean over rows, such as Dice or a contrastive one, on the whole global batch."""

import contextlib
import functools
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import masking
from keras.src.losses import loss as keras_loss

from rerail.aliases import Nest
from rerail.private import variables
from rerail.private.patches.replacement import Replacement, replaced
from rerail.private.patches.share import Share

_KERAS_LOSSES_THAT_MIX = ("dice", "tversky", "circle")
_PROBE_ROWS, _PROBE_CUT, _PROBE_LENGTH = 7, 3, 4
_PROBE_LIMIT = 1 << 24


def replacements(share: Share) -> Iterator[Replacement]:
    """Every rank then has the same loss, whose gradient reaches its own rows alone."""
    call, unpatched = (
        keras.Loss.__call__,
        Replacement(keras_loss, "reduce_weighted_values", keras_loss.reduce_weighted_values),
    )

    def whole(leaf: tf.Tensor) -> tf.Tensor:
        gathered = share.all_rows(tf.convert_to_tensor(leaf))
        if (mask := masking.get_keras_mask(leaf)) is not None:
            masking.set_keras_mask(gathered, share.all_rows(mask))
        return gathered

    def call_on_all_rows(loss: keras.Loss, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        if not (share.can_exchange() and _mixes_rows(loss, y_true, y_pred, unpatched)):
            return call(loss, y_true, y_pred, sample_weight)
        arguments = tf.nest.map_structure(
            lambda it: whole(it) if _has_rows(it) else it, (y_true, y_pred, sample_weight)
        )
        with replaced([unpatched]), variables.as_one_process():
            return call(loss, *arguments)

    yield Replacement(keras.Loss, "__call__", tf.autograph.experimental.do_not_convert(call_on_all_rows))


def _has_rows(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank) and leaf.dtype != tf.string


def _mixes_rows(loss: keras.Loss, y_true: Nest, y_pred: Nest, unpatched: Replacement) -> bool:
    """Whether the loss of some made-up rows is not what follows from the losses of two parts of them.

    Keras's own are known. One that cannot be tried on such rows, or that would write a variable, counts as a mean.
    """
    function = getattr(loss, "fn", type(loss))
    leaves = tf.nest.flatten((y_true, y_pred))
    if not all(map(_has_rows, leaves)) or loss.reduction in (None, "none"):
        return False
    built_in = all(getattr(it, "__module__", "").startswith("keras.") for it in (function, loss.call))
    if built_in and function.__name__ not in _KERAS_LOSSES_THAT_MIX:
        return False
    random = np.random.default_rng(0)
    shapes = [[_PROBE_ROWS, *(size or _PROBE_LENGTH for size in leaf.shape[1:])] for leaf in leaves]
    if sum(map(np.prod, shapes)) > _PROBE_LIMIT * _PROBE_ROWS:
        return False
    labels = len(tf.nest.flatten(y_true))
    # Labels of 0 and 1, and predictions between the two, suit most losses.
    made_up = [
        random.integers(2, size=it) if n < labels else random.uniform(0.1, 0.9, it) for n, it in enumerate(shapes)
    ]

    def on(rows: slice) -> tf.Tensor:
        parts = [tf.cast(it[rows], loss.dtype) for it in made_up]
        return tf.cast(loss.call(*tf.nest.pack_sequence_as((y_true, y_pred), parts)), tf.float64)

    with contextlib.suppress(Exception), _outside_the_step(unpatched):
        cuts = slice(None), slice(_PROBE_CUT), slice(_PROBE_CUT, None)
        probe = tf.function(lambda: list(map(on, cuts)), autograph=False).get_concrete_function()
        if any(use.written for use in variables.captured(probe)):
            return False
        all_rows, first, second = map(np.asarray, probe())
        if all_rows.ndim:
            expected = np.concatenate([first, second])
        else:
            expected = (_PROBE_CUT * first + (_PROBE_ROWS - _PROBE_CUT) * second) / _PROBE_ROWS
        close = functools.partial(np.allclose, rtol=1e-4, atol=1e-7, equal_nan=True)
        return all_rows.shape != expected.shape or not close(all_rows, expected)
    return False


@contextlib.contextmanager
def _outside_the_step(unpatched: Replacement) -> Iterator[None]:
    """Runs at once, as one process, and leaves no trace in the step's graph or in the seeds of later ops."""
    with tf.init_scope(), replaced([unpatched]), variables.as_one_process(), variables.op_seeds_preserved():
        yield
