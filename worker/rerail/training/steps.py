"""A model's `train_step` or `test_step`, run by all workers on one global batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.feeds import rows
from rerail.feeds.source import Source
from rerail.private import calling, riding, sharing, variables
from rerail.training import tensors
from rerail.training.group import Group

Logs = dict[str, Any]
VOTES = 5
"""Whether to stop, and the four of `Stage.votes`."""
_COUNTS = VOTES + 1
"""With the rows of the next batch."""


class Step:
    """The ranks' votes and logs travel with the gradients where they can, and else in one small all-reduce."""

    def __init__(self, method: Callable[[Any], Any], group: Group, seeds: Any, source: Source | None = None) -> None:
        self._source, self._regular = source, bool(source and source.regular)
        self._own_shapes = bool(source and not (source.regular or source.same_on_all_ranks))
        self._method, self._group, self._seeds = method, group, seeds
        self._traces: list[tuple[Any, Any]] = []
        self._shapes: dict[str, list[int]] = {}
        self._unshared: list[Any] = []
        self._made: list[Any] = []
        self.optimizers: list[Any] = []
        self.used: list[tuple[Any, bool]] = []

    def trace(self, spec: Any) -> Any:
        for known, function in self._traces:
            if known is spec or known == spec:
                return function
        strategy = self._group.strategy

        def step(data: Any, ballot: Any) -> Any:
            return strategy.run(variables.with_keras_globals(self._replica), (data, ballot))

        # Code that builds its variables on the way, such as a loss scale, acts otherwise once they exist.
        for _ in range(2):
            self._made.clear()
            function = tf.function(step, autograph=False).get_concrete_function(spec, tf.TensorSpec([_COUNTS + 1]))
            if not self._made:
                break
        self._traces.append((spec, function))
        self.used = self.used or variables.captured(function)
        return function

    def _replica(self, data: Any, ballot: Any) -> Any:
        share, votes = ballot[0], ballot[1:]
        with (
            sharing.sharing(share, seeds=self._seeds, applied=self.optimizers, own_shapes=self._own_shapes) as seats,
            variables.creating_plain(self._made),
        ):
            logs = self._method(data)
        if not isinstance(logs, dict):
            raise RerailError(f"{self._method.__name__} returned a {type(logs).__name__}: return a dict of metrics")
        flat = {name: tf.convert_to_tensor(value) for name, value in flatten(logs).items()}
        flat = {name: it for name, it in flat.items() if it.dtype.is_numeric and it.shape.is_fully_defined()}
        self._shapes = {name: value.shape.as_list() for name, value in flat.items()}
        parts = [sharing.weighted(tf.reshape(tf.cast(value, tf.float32), [-1]), share) for value in flat.values()]
        own = tf.concat([votes, *parts], 0)
        summed = riding.ride(seats[-1] if seats else None, own)
        return sharing.total(own) if summed is None else summed

    def spare(self, unshared: list[Any]) -> None:
        """Names the variables that a stand-in row must leave as they were."""
        self._unshared = unshared

    def __call__(self, batch: rows.Batch, spec: Any, votes: Sequence[float]) -> tuple[Logs, list[int]]:
        """Returns the logs, averaged over the workers by their rows, and the sum of each vote."""
        function = self.trace(spec)
        before = None if batch.rows else tensors.snapshot(self._unshared)
        own_ahead = self._source.rows_ahead() if self._source else 0
        ballot = np.array([batch.rows / batch.total, *votes, own_ahead], "float32")
        with self._group.together():
            result = np.asarray(
                calling.call(function, (batch.data, ballot)) if self._regular else function(batch.data, ballot)
            )
        if before is not None:
            tensors.assign(self._unshared, before)
        logs, start = {}, _COUNTS
        for name, shape in self._shapes.items():
            values = result[start : (start := start + math.prod(shape))]
            logs[name] = values.reshape(shape) if shape else float(values[0])
        *counts, rows_ahead = map(int, result[:_COUNTS])
        if self._source:
            self._source.expect(rows_ahead)
        return logs, counts


def flatten(logs: Logs) -> Logs:
    flat: Logs = {}
    for name, value in logs.items():
        flat |= flatten(value) if isinstance(value, dict) else {name: value}
    return flat


def merged_logs(model: Any, group: Group, last: Logs) -> Logs:
    """The metrics over all workers' rows, from the sums of their variables. `last` supplies whatever is no metric."""
    metrics = model.metrics_variables
    own = [variables.local(variable) for variable in metrics]
    before = tensors.snapshot(own)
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
