"""A lone worker's steps, several in one call of TensorFlow, for `steps_per_execution`."""

import functools
import itertools

import numpy as np
import tensorflow as tf

from rerail.aliases import Nest
from rerail.exchange.ballot import Tally
from rerail.feeds import rows
from rerail.feeds.rows import Batch
from rerail.frameworks import functions
from rerail.frameworks.functions import Traced
from rerail.step.step import StepResult
from rerail.step.traced import TracedStep

_MOST_STEPS, _MOST_BYTES = 100, 64 << 20


class RepeatedStep(TracedStep):
    """A loop around the step's graph. A single step runs in it too, so no bit depends on which are made together."""

    def has_enough(self, batches: list[Batch]) -> bool:
        """Whether these batches are enough for one call, by their number or their size."""
        size = sum(leaf.shape[1:].num_elements() * leaf.dtype.size for leaf in rows.leaves(self.feed.spec()))
        return bool(len(batches) >= _MOST_STEPS or len(batches) * batches[0].total * size >= _MOST_BYTES)

    def run_all(self, batches: list[Batch]) -> StepResult:
        """Returns the last step's result. Nobody votes in these steps."""
        for _, grouped in itertools.groupby(batches, lambda batch: rows.sizes(batch.data)):
            alike = list(grouped)
            logs = self._run_loop(self._traces.of(self._spec(alike[0])), [batch.data for batch in alike])
        return StepResult(self.own.logs(logs), Tally())

    def optimize_ahead(self) -> None:
        self._optimize(self.traced, within=self._loop(self.traced))

    def _run_whole(self, function: Traced, data: Nest) -> tf.Tensor:
        return self._run_loop(function, [data])

    def _run_loop(self, step: Traced, batches: list[Nest]) -> tf.Tensor:
        stacked, loop = list(map(np.stack, zip(*map(rows.leaves, batches), strict=True))), self._loop(step)
        with self._running(step):
            return functions.call(loop, [stacked])

    def _loop(self, step: Traced) -> Traced:
        if step not in self._loops:
            self._loops[step] = _traced_loop(step, compiled=self.compiled)
        return self._loops[step]

    @functools.cached_property
    def _loops(self) -> dict[Traced, Traced]:
        return {}


def _traced_loop(step: Traced, *, compiled: bool) -> Traced:
    def loop(stacked: list[tf.Tensor]) -> tf.Tensor:
        def once(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return index + 1, functions.call(step, [tf.gather(part, index) for part in stacked])

        start, count = (0, tf.zeros(0)), tf.shape(stacked[0])[0]
        shapes = tf.TensorShape([]), tf.TensorShape([None])
        return tf.while_loop(lambda index, _: index < count, once, start, shapes, parallel_iterations=1)[1]

    specs = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in rows.leaves(step.structured_input_signature[0])]
    with functions.few_passes(compiled=compiled):  # the inner call keeps the passes that it is traced under
        return tf.function(loop, autograph=False).get_concrete_function(specs)
