"""Making the ranks' variables alike again, after each has run a step on its own rows."""

from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.group import Group
from rerail.feeds.rows import Batch
from rerail.frameworks import adapters, variables
from rerail.frameworks.interfaces import AnyVariable
from rerail.frameworks.variables import Use
from rerail.state import seeds, tensors
from rerail.step import logs as step_logs
from rerail.step.step import ModelStep, StepResult


class Pooling:
    """A metric gains what all ranks have added to it. Any other float, such as BatchNorm's statistics, becomes its mean
    by the ranks' rows, and anything else is rank 0's. What an optimizer updates is alike already."""

    def __init__(self, own: ModelStep, group: Group, used: list[Use], *, first_logs: bool) -> None:
        """With `first_logs`, a log that is no metric's result is rank 0's, as under Keras 2. Otherwise it is a mean,
        if the trace fixes its shape."""
        self._own, self._group, self._first_logs = own, group, first_logs
        model, adapter = own.model, own.adapter
        updated = [
            variable
            for optimizer in own.optimizers
            for variable in adapters.of(optimizer).optimizer_variables(optimizer)
        ]
        alike = _ids([*updated, *(model.trainable_variables if updated else ())])
        of_metrics = _ids(adapter.metric_variables(model))
        self._totals: list[tf.Variable] = []
        self._means: list[tf.Variable] = []
        self._firsts: list[tf.Variable] = []
        for variable in (use.variable for use in used if use.written and id(use.variable) not in alike):
            if id(variable) in of_metrics or variable.aggregation == tf.VariableAggregation.SUM:
                self._totals.append(variable)
            elif variable.dtype.is_floating and variable.shape.is_fully_defined():
                self._means.append(variable)
            else:
                self._firsts.append(variable)
        self._results = tf.function(self._results_of_updated_metrics, autograph=False)

    def around(self, run: Callable[[], tf.Tensor], batch: Batch, ballot: Ballot) -> StepResult:
        """`run` makes this rank's step, with seeds of its own, and returns its logs."""
        group, before = self._group, tensors.arrays(self._totals)
        seeds.shift(filter(variables.is_random, self._firsts), group.rank)
        logs = self._own.logs(run())
        fraction = batch.rows / batch.total
        gains = [now - old.astype("float64") for now, old in zip(tensors.arrays(self._totals), before, strict=True)]
        terms = [_weighed(gain, batch.rows > 0) for gain in gains]
        terms += [_weighed(value, fraction) for value in tensors.arrays(self._means)]
        fixed = [name for name, shape in self._own.log_shapes.items() if shape.is_fully_defined()]
        own_logs = [_weighed(logs[name], group.rank == 0 if self._first_logs else fraction) for name in fixed]
        votes, *sums = group.total([ballot.vector(group.rank, group.workers), *own_logs, *terms])
        means, sums = sums[: len(fixed)], sums[len(fixed) :]
        values = [*(old + gain for old, gain in zip(before, sums, strict=False)), *sums[len(before) :]]
        pooled = [*self._totals, *self._means]
        tensors.assign(
            pooled, (value.astype(own.dtype.as_numpy_dtype) for value, own in zip(values, pooled, strict=True))
        )
        if self._firsts:
            tensors.assign(self._firsts, group.from_rank_zero(tensors.arrays(self._firsts)))
        if len(fixed) < len(logs):  # The others may have another shape on each rank.
            logs = dict(zip(logs, group.from_rank_zero(list(logs.values())), strict=True))
        known = logs | dict(zip(fixed, means, strict=True)) | self._results()
        arrays = {name: np.asarray(known[name], "float32") for name in logs}
        return StepResult({name: log if log.ndim else float(log) for name, log in arrays.items()}, Tally.of(votes))

    def _results_of_updated_metrics(self) -> dict[str, tf.Tensor]:
        """The results of the metrics that the step updates. It has logged them before the other ranks' rows were in."""
        totals = set(map(id, self._totals))
        results: dict[str, tf.Tensor] = {}
        for metric in self._own.model.metrics:
            if totals & _ids(metric.variables):
                result = metric.result()
                results |= result if isinstance(result, dict) else {metric.name: result}
        return step_logs.numeric(results)


def _ids(held: Iterable[AnyVariable]) -> set[int]:
    return {id(variables.local(variable)) for variable in held}


def _weighed(value: np.ndarray | float, weight: float) -> np.ndarray:
    """The value times the weight. A weight of zero gives zero, even if the value is NaN."""
    return np.asarray(value, "float64") * weight if weight else np.zeros(np.shape(value))
