"""A step: each rank computes gradients on its rows, the ranks exchange them, and each applies the same mean.

Keras's `train_step` is written for one process, and both computes and applies. So while it is traced, its calls of
the tape and the optimizer are intercepted, and the exchange is put in between.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from rerail.aliases import Logs, Nest, NestSpec
from rerail.errors import RerailError
from rerail.exchange.ballot import BALLOT_SIZE, Ballot, Tally
from rerail.exchange.group import Group
from rerail.exchange.traced import TracedSums
from rerail.feeds import rows
from rerail.feeds.rows import Batch
from rerail.private import functions, variables
from rerail.private.functions import Traced
from rerail.private.patches import (
    batch_norm,
    losses,
    metrics,
    nested_functions,
    optimizers,
    random_ops,
    tapes,
    whole_batch_losses,
)
from rerail.private.patches.optimizers import Apply, Gradients
from rerail.private.patches.replacement import Replacement, replaced
from rerail.private.patches.share import Share
from rerail.private.variables import Use
from rerail.state import tensors
from rerail.step.gradients import GradientMeans
from rerail.step.logs import flatten


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    logs: Logs
    """The mean of the ranks' logs, weighted by their rows."""
    tally: Tally


def new_seeds(seed: int) -> keras.random.SeedGenerator:
    """What a step's `tf.random` ops draw from."""
    return keras.random.SeedGenerator(seed, name="tf_random")


class Step:
    """A model's `train_step` or `test_step`, traced once for each type of batch."""

    def __init__(
        self,
        method: Callable[[Nest], Logs],
        group: Group,
        seeds: keras.random.SeedGenerator,
        *,
        regular: bool = False,
        own_shapes: bool = False,
    ) -> None:
        """`regular`: all batches have one type. `own_shapes`: the rows of one batch differ in shape between ranks."""
        self._method, self._group, self._seeds = method, group, seeds
        self._regular, self._own_shapes = regular, own_shapes
        self._traces: list[tuple[NestSpec, Traced]] = []
        self._log_shapes: dict[str, list[int]] = {}
        self._created: list[tf.Variable] = []
        self.optimizers: list[keras.Optimizer] = []
        """Those that a trace has called."""
        self.used: list[Use] = []
        """The variables of the first trace."""
        self.densified = False
        """Whether a sparse gradient travels as a dense one."""

    def __call__(
        self, batch: Batch, spec: NestSpec, ballot: Ballot, *, undo_if_no_rows: list[tf.Variable]
    ) -> StepResult:
        """A rank without rows takes part with a stand-in row, whose effect on `undo_if_no_rows` is undone."""
        function = self.trace(spec)
        before = None if batch.rows else tensors.read(undo_if_no_rows)
        inputs = batch.data, np.array([batch.rows / batch.total, *ballot], "float32")
        with self._group.running_step():
            sums = np.asarray(functions.call(function, inputs) if self._regular else function(*inputs))
        if before is not None:
            tensors.assign(undo_if_no_rows, before)
        return StepResult(
            self._unpack_logs(sums[BALLOT_SIZE:]), Tally.of(sums[:BALLOT_SIZE].tolist(), self._group.workers)
        )

    def _on_each_rank(self, data: Nest, fraction_and_ballot: tf.Tensor) -> tf.Tensor:
        """The graph of one step. Returns the sum of the ranks' ballots, followed by their mean logs."""
        sums = TracedSums()
        share = Share(fraction_and_ballot[0], sums.total, self._group.rank, self._group.workers)
        ballot, means = fraction_and_ballot[1:], GradientMeans(share, sums)

        def apply_means(optimizer: keras.Optimizer, gradients: Gradients, apply: Apply) -> object:
            if not any(optimizer is known for known in self.optimizers):
                self.optimizers.append(optimizer)
            gradients = means.for_optimizer(gradients)
            with variables.as_one_process():
                return apply(gradients)

        patches = [
            # 1. Compute: the model's own method runs on this rank's rows.
            *self._corrections(share),
            # 2. Exchange: where it asks a tape for gradients, it gets their mean over the ranks.
            *tapes.replacements(means.from_tape),
            # 3. Apply, as one process would. Every rank has the same gradients, and so keeps the same weights.
            *optimizers.replacements(apply_means),
        ]
        with replaced(patches), variables.creating_plain(self._created):
            logs = self._method(data)
        self.densified = means.densified
        return sums.append_to_gradients(tf.concat([ballot, *map(share.times, self._pack_logs(logs))], 0))

    def _corrections(self, share: Share) -> list[Replacement]:
        """What makes code that was written for a whole batch right on a share of it, and resumable."""
        found = [*random_ops.replacements(self._seeds), *metrics.replacements(share), *nested_functions.replacements()]
        if self._group.workers > 1:
            found += [*losses.replacements(share, own_shapes=self._own_shapes), *batch_norm.replacements(share)]
            found += [] if self._own_shapes else whole_batch_losses.replacements(share)
        return found

    def trace(self, spec: NestSpec) -> Traced:
        """Also builds whatever the model and its optimizers have not built yet."""
        for known, function in self._traces:
            if known is spec or known == spec:
                return function
        try:
            function = self._trace_anew(spec)
        except Exception as error:
            if (size := self._batch_size_it_needs(spec)) is None:
                raise
            raise RerailError(
                f"the step works only with the whole batch size of {size}, and each of {self._group.workers} workers "
                "gets a part of a batch: take the size from the input's shape, or for a stateful RNN use one worker"
            ) from error
        self._traces.append((spec, function))
        self.used = self.used or variables.captured(function)
        return function

    def _batch_size_it_needs(self, spec: NestSpec) -> int | None:
        """The global batch's, if one process can trace the step for that size and not for this rank's."""

        def traces(size: int) -> bool:
            with contextlib.suppress(Exception):
                Step(self._method, Group(), self._seeds).trace(rows.with_rows(spec, size))
                return True
            return False

        own, workers = rows.leaves(spec)[0].shape[0], self._group.workers
        return own * workers if own and workers > 1 and not traces(own) and traces(own * workers) else None

    def _trace_anew(self, spec: NestSpec) -> Traced:
        strategy = self._group.strategy

        def step(data: Nest, fraction_and_ballot: tf.Tensor) -> tf.Tensor:
            return strategy.run(variables.with_keras_globals(self._on_each_rank), (data, fraction_and_ballot))

        # Code that creates variables on the way, such as a loss scale, acts otherwise once they exist.
        for _ in range(2):
            self._created.clear()
            function = tf.function(step, autograph=False).get_concrete_function(spec, tf.TensorSpec([1 + BALLOT_SIZE]))
            if not self._created:
                break
        return function

    def _pack_logs(self, logs: Logs) -> list[tf.Tensor]:
        if not isinstance(logs, dict):
            raise RerailError(f"{self._method.__name__} returned a {type(logs).__name__}: return a dict of metrics")
        flat = {name: tf.convert_to_tensor(value) for name, value in flatten(logs).items()}
        flat = {name: it for name, it in flat.items() if it.dtype.is_numeric and it.shape.is_fully_defined()}
        self._log_shapes = {name: value.shape.as_list() for name, value in flat.items()}
        return [tf.reshape(tf.cast(value, tf.float32), [-1]) for value in flat.values()]

    def _unpack_logs(self, vector: np.ndarray) -> Logs:
        logs, start = {}, 0
        for name, shape in self._log_shapes.items():
            values = vector[start : (start := start + math.prod(shape))]
            logs[name] = values.reshape(shape) if shape else float(values[0])
        return logs
