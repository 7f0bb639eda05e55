"""A step for each replica, as `tf.distribute` defines it: every rank runs the model's method on its own rows alone."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from rerail.aliases import Nest
from rerail.exchange.ballot import Ballot
from rerail.exchange.group import Group
from rerail.exchange.sums import Sums
from rerail.feeds import rows
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch
from rerail.frameworks import variables
from rerail.frameworks.adapters.adapter import Apply, Gradients
from rerail.frameworks.interfaces import Optimizer
from rerail.frameworks.variables import Use
from rerail.step import traces, trial
from rerail.step.pooling import Pooling
from rerail.step.step import ModelStep, Step, StepResult

_WEIGHT_AND_RANK = tf.TensorSpec([]), tf.TensorSpec([], tf.int32)


class ReplicaStep(Step):
    """Optimizers get the ranks' gradients combined. Whatever else the step writes is pooled after it."""

    def __init__(self, own: ModelStep, group: Group, feed: Feed, *, adds_up: bool, used: Sequence[Use] = ()) -> None:
        """With `adds_up` the step sees the group's strategy, and its gradients are added up. Otherwise it sees none,
        and they are averaged by the ranks' rows. Given the variables that are `used`, it need not be prepared."""
        super().__init__(own, group, feed)
        group.require_a_slice_each(reason := "each worker makes the step on its own rows")
        group.rule_out_healing(reason)
        self.adds_up, self.used, self._sums = adds_up, list(used), Sums(group)
        self._traces = traces.Traces(own, self._on_replica, compiled=False, more=_WEIGHT_AND_RANK)
        self._applying = False

    def prepare(self, example: Callable[[], Batch]) -> None:
        if self.own.eagerly:
            self.used = trial.variables_used(self.own, lambda: self._run(example()))
        else:
            self.traced = self._traces.of(self.feed.share_spec(None))
            self.used = variables.captured(self.traced)

    def optimize_ahead(self) -> None:
        if self.traced:
            self._optimize(self.traced)

    def __call__(self, batch: Batch, ballot: Ballot) -> StepResult:
        return self._pooling.around(lambda: self._run(batch), batch, ballot)

    @functools.cached_property
    def _pooling(self) -> Pooling:
        return Pooling(self.own, self.group, self.used, first_logs=self.adds_up)

    def _run(self, batch: Batch) -> tf.Tensor:
        """A rank without rows takes part with a stand-in row, which weighs nothing."""
        weight = float(batch.rows > 0) if self.adds_up else batch.rows / batch.total
        given = rows.as_tensors(batch.data), tf.constant(weight), tf.constant(self.group.rank)
        if self.own.eagerly:
            return self._on_replica(*given)
        return self._call(self._traces.of(self.feed.share_spec(batch)), *given)

    def _on_replica(self, data: Nest, weight: tf.Tensor, rank: tf.Tensor) -> tf.Tensor:
        """XLA cannot compile an exchange. So each op is marked, and TensorFlow compiles the runs between them."""

        def apply_combined(_: Optimizer, gradients: Gradients, apply: Apply) -> object:
            if self._applying:  # an optimizer inside another
                return apply(gradients)
            self._applying = True
            try:
                with variables.as_one_process():
                    return apply(self._combined(gradients, weight))
            finally:
                self._applying = False

        strategy = self.group.strategy if self.adds_up else tf.distribute.get_strategy()
        patches = [] if self.own.eagerly else traces.shortcuts(self.own)
        scope = tf.xla.experimental.jit_scope() if self.compiled and not self.own.eagerly else contextlib.nullcontext()
        with scope, _Replica(strategy, rank, self._sums, weight, self.group.workers):
            return self.own(data, itertools.chain(patches, self.own.adapter.applying(apply_combined)))

    def _combined(self, gradients: Gradients, weight: tf.Tensor) -> Gradients:
        dense = {
            place: term
            for place, term in enumerate(gradients)
            if not (term is None or isinstance(term, tf.IndexedSlices))
        }
        sums = dict(zip(dense, self._sums.total([_times(term, weight) for term in dense.values()]), strict=True))
        for place, gradient in enumerate(gradients):
            if isinstance(gradient, tf.IndexedSlices):
                kept = tf.shape(gradient.indices)[0] * tf.cast(weight > 0, tf.int32)
                values, indices = _times(gradient.values, weight)[:kept], gradient.indices[:kept]
                sums[place] = self._sums.total_rows(tf.IndexedSlices(values, indices, gradient.dense_shape))
        return [sums.get(place) for place in range(len(gradients))]


class _Replica(tf.distribute.ReplicaContext):  # type: ignore[misc]
    """A replica whose sums, such as synchronized BatchNorm's, leave a stand-in row out and weigh their gradients."""

    def __init__(
        self, strategy: tf.distribute.Strategy, rank: tf.Tensor, sums: Sums, weight: tf.Tensor, workers: int
    ) -> None:
        super().__init__(strategy, rank)
        self._sums, self._weight, self._workers = sums, weight, workers

    def all_reduce(self, reduce_op: object, value: Nest, options: object = None) -> Nest:
        weight, sums = self._weight, self._sums

        def total(*own: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
            def gradient(*upstream: tf.Tensor) -> list[tf.Tensor]:
                summed = sums.total([_times(part, weight) for part in upstream])
                return [tf.math.divide_no_nan(part, tf.cast(weight, part.dtype)) for part in summed]

            return sums.total([_times(part, tf.sign(weight)) for part in own]), gradient

        summed = tf.nest.flatten(tf.custom_gradient(total)(*map(tf.convert_to_tensor, tf.nest.flatten(value))))
        is_mean = str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN"
        reduced: Nest = tf.nest.pack_sequence_as(value, [part / self._workers if is_mean else part for part in summed])
        return reduced


def _times(value: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """The value times the weight. That is zero on a rank without rows, even if its stand-in row gave NaN."""
    value = tf.convert_to_tensor(value)
    factor = tf.cast(weight, value.dtype)
    return tf.math.multiply_no_nan(value, factor) if value.dtype.is_floating else value * factor
