"""Keras's logs."""

import math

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
        if value.dtype.is_numeric and value.shape.is_fully_defined()
    }


def unpacked(vector: np.ndarray, shapes: dict[str, list[int]]) -> Logs:
    logs, start = {}, 0
    for name, shape in shapes.items():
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
