"""The usual step: traced for the whole batch as one process would trace it, and then split along the rows."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from rerail import split
from rerail.aliases import Nest, NestSpec
from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.channel import Regrouped
from rerail.exchange.group import Group
from rerail.exchange.rounds import Rounds
from rerail.feeds import rows
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch
from rerail.frameworks import functions, variables
from rerail.frameworks.functions import Traced
from rerail.state import tensors
from rerail.step import determinism, division, traces
from rerail.step.step import ModelStep, Step, StepResult


class TracedStep(Step):
    """Each worker computes its slices. With one slice, or a batch that cannot be cut, the graph runs as traced."""

    def __init__(self, own: ModelStep, group: Group, feed: Feed) -> None:
        super().__init__(own, group, feed)
        self._compiled = bool(self.model.jit_compile)
        self._traces = traces.Traces(own, lambda data: own(data, traces.shortcuts(own)), compiled=self._compiled)
        self._splits: dict[tuple[Traced, tuple[int, ...]], split.SplitStep] = {}
        self._rounds = Rounds(group)
        self._needs_sizes = False
        """Whether the step can be traced only for a known number of rows, as Keras 3 traces its first batch."""

    def prepare(self, example: Callable[[], Batch]) -> None:
        try:
            self.traced = self._traces.of(self.feed.spec())
        except (TypeError, ValueError):
            if None not in (leaf.shape[0] for leaf in rows.leaves(self.feed.spec()) if leaf.shape.rank):
                raise
            self._needs_sizes = True
        self.traced = self.traced or self._traces.of(self._spec(example()))
        self.used = variables.captured(self.traced)

    def plan(self) -> split.Plan | None:
        """The plan for a batch whose parts all have as many rows.
        None for one slice, or if the trace says that they differ."""
        assert self.traced
        specs = rows.leaves(self.traced.structured_input_signature[0])
        if self.group.slices == 1 or len({spec.shape[0] for spec in specs if spec.shape.rank} - {None}) > 1:
            return None
        return self._split(self.traced, tuple(int(spec.shape.rank > 0) for spec in specs)).plan

    def optimize_ahead(self) -> None:
        assert self.traced
        self.plan()
        if self.group.slices == 1 and not self._compiled:
            with self._kernels(self.traced):
                functions.prepare(self.traced)
        with self._kernels(self.traced), functions.few_passes(compiled=False):
            for step in self._splits.values():
                step.optimize_ahead()

    def __call__(self, batch: Batch, ballot: Ballot) -> StepResult:
        group, function = self.group, self._traces.of(self._spec(batch))
        if not (cut := division.of(batch, group.portion)):
            data, tally = division.whole(batch, ballot, group)
            return StepResult(self.own.logs(self._run_whole(function, data)), tally)
        step, votes = self._split(function, cut.multiples), ballot.vector(group.seat, group.workers)
        with (
            self._kernels(function),
            group.running_step(),
            functions.few_passes(compiled=False),
            self._undone_if_abandoned(step.plan),
        ):
            logs, sums = step(cut.shares(batch, group.portion), cut.counts, self._rounds, votes)
        return StepResult(self.own.logs(logs), Tally.of(np.asarray(sums)))

    @contextlib.contextmanager
    def _undone_if_abandoned(self, plan: split.Plan) -> Iterator[None]:
        """Puts back what a step wrote before its last round, if a rank is lost meanwhile. Most steps write nothing so
        early, but one with two optimizers does."""
        early = set(map(id, plan.written_early)) if self.group.healer else ()
        written = [use.variable for use in self.used if id(use.variable.handle) in early] if early else []
        before = tensors.read(written)
        try:
            yield
        except Regrouped:
            tensors.assign(written, before)
            raise

    def _run_whole(self, function: Traced, data: Nest) -> tf.Tensor:
        with self._kernels(function), self.group.running_step(), functions.few_passes(compiled=self._compiled):
            return functions.call(function, [data]) if self.feed.source.regular else function(data)

    def _kernels(self, function: Traced) -> contextlib.AbstractContextManager[None]:
        return determinism.kernels_for(function, compiled=self._compiled)

    def _spec(self, batch: Batch) -> NestSpec:
        spec = self.feed.spec(batch)
        if not self._needs_sizes:
            return spec
        own = rows.leading(batch.data)
        sizes = iter(rows.sizes(batch.data))
        return rows.each(lambda leaf: rows.with_rows(leaf, (next(sizes) or 0) * batch.total // own), spec)

    def _split(self, function: Traced, multiples: tuple[int, ...]) -> split.SplitStep:
        if (function, multiples) not in self._splits:
            self._splits[function, multiples] = split.SplitStep(split.plan(function, self.group.slices, multiples))
        return self._splits[function, multiples]
