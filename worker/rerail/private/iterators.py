"""Saving a tf.data iterator in memory."""

from typing import Any

import tensorflow as tf

_IGNORE_EXTERNAL_STATE = 1


def capture(iterator: Any) -> Any:
    """Exact only for a pipeline that has no hidden state; `pipelines.hidden_state` tells."""
    return tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE_EXTERNAL_STATE
    )


def encode(state: Any) -> bytes:
    return bytes(tf.io.serialize_tensor(state).numpy())


def restore(iterator: Any, encoded: bytes) -> None:
    state = tf.io.parse_tensor(encoded, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)
