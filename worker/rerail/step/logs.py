"""Keras's logs."""

import math
from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Logs, Model


def flatten(logs: Logs) -> Logs:
    flat: Logs = {}
    for name, value in logs.items():
        flat |= flatten(value) if isinstance(value, dict) else {name: value}
    return flat


def scalars(logs: Logs) -> dict[str, float]:
    return {name: float(value) for name, value in logs.items() if isinstance(value, (int, float))}


def numeric(logs: Logs) -> dict[str, tf.Tensor]:
    """Those of a step's logs that can travel, in single precision."""
    flat = {name: tf.convert_to_tensor(value) for name, value in flatten(logs).items()}
    return {
        name: tf.cast(value, tf.float32)
        for name, value in flat.items()
        if value.dtype.is_numeric or value.dtype.is_bool
    }


def packed(values: Iterable[tf.Tensor]) -> tf.Tensor:
    """One vector of each value's rank, shape and elements. A shape can differ from step to step."""
    parts = [tf.zeros(0)]
    for value in values:
        if value.shape.is_fully_defined():
            header = tf.constant([value.shape.rank, *value.shape], tf.float32)
        else:
            header = tf.cast(tf.concat([[tf.rank(value)], tf.shape(value)], 0), tf.float32)
        parts += [header, tf.reshape(value, [-1])]
    return tf.concat(parts, 0)


def unpacked(vector: np.ndarray, names: Iterable[str]) -> Logs:
    logs, start = {}, 0
    for name in names:
        shape = list(map(int, vector[start + 1 : (start := start + 1 + int(vector[start]))]))
        values = vector[start : (start := start + math.prod(shape))]
        logs[name] = values.reshape(shape) if shape else float(values[0])
    return logs


def of_epoch(model: Model, last: Logs) -> Logs:
    """The epoch's logs as in Keras: the metrics' results if the last step logged just those names, or else its logs."""
    results = {name: np.asarray(value) for name, value in flatten(model.get_metrics_result()).items()}
    # A metric that reads zero may be one that a custom step never updates, while it returns a value of that name.
    used = results.keys() == last.keys() and any(result.any() for result in results.values())
    logs = {name: results[name] for name in last} if used else last
    return adapters.of(model).ordered(
        {name: float(value) if np.ndim(value) == 0 else value for name, value in logs.items()}
    )
