"""Telling the loss of another rank from every other error."""

import tensorflow as tf

_LOSS_CODES = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)
_LOSS_WORDS = ("collective", "tensorflow.workerservice", "remote target /job:worker")
_LONGEST_CHAIN = 100


class PeerLost(Exception):
    """Another rank has died or cannot be reached, so this group can make no more steps."""

    def __init__(self, error: BaseException) -> None:
        first_line = str(error).strip().partition("\n")[0]
        super().__init__(f"lost touch with another rank: {first_line[:200]}")


def peer_loss_behind(error: BaseException | None) -> PeerLost | None:
    """The loss that an error of the script's code only witnesses, itself or through the errors that led to it.

    Under NCCL a loss is an error of TensorFlow's. The script can get the same codes from storage or from an input's
    threads, and only the text names the source.
    """
    for _ in range(_LONGEST_CHAIN):
        if error is None or isinstance(error, PeerLost):
            return error
        if isinstance(error, _LOSS_CODES) and any(word in str(error).lower() for word in _LOSS_WORDS):
            return PeerLost(error)
        error = error.__cause__ or error.__context__
    return None
