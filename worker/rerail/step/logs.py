"""Keras's logs, over all ranks."""

import keras
import numpy as np

from rerail.aliases import Logs
from rerail.exchange.group import Group
from rerail.private import variables
from rerail.state import tensors


def flatten(logs: Logs) -> Logs:
    flat: Logs = {}
    for name, value in logs.items():
        flat |= flatten(value) if isinstance(value, dict) else {name: value}
    return flat


def scalars(logs: Logs) -> dict[str, float]:
    return {name: float(value) for name, value in logs.items() if isinstance(value, (int, float))}


def merged(model: keras.Model, group: Group, last: Logs) -> Logs:
    """The metrics over all ranks' rows, from the sums of their variables. `last` supplies whatever is no metric."""
    metrics = model.metrics_variables
    own = [variables.local(variable) for variable in metrics]
    before = tensors.read(own)
    if group.workers > 1:
        weights = {"mean": 1 / group.workers, "only_first_replica": group.rank == 0}
        sums = group.total(
            [np.asarray(it) * weights.get(v.aggregation, 1) for it, v in zip(before, metrics, strict=True)]
        )
        tensors.assign(own, [it.astype(v.dtype.as_numpy_dtype) for it, v in zip(sums, own, strict=True)])
    results = {name: np.asarray(value) for name, value in flatten(model.get_metrics_result()).items()}
    tensors.assign(own, before)
    # A metric that reads zero may be one that a custom step never updates, while it returns a value of that name.
    logs = {name: results[name] if name in results and results[name].any() else value for name, value in last.items()}
    return {name: float(value) if np.ndim(value) == 0 else value for name, value in sorted(logs.items())}
