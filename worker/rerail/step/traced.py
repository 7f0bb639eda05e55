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
from rerail.step.joined import JoinedStep
from rerail.step.step import ModelStep, StepResult


class TracedStep(JoinedStep):
    """Each worker computes its slices. With one slice, or a batch that cannot be cut, the graph runs as traced."""

    def __init__(self, own: ModelStep, group: Group, feed: Feed) -> None:
        super().__init__(own, group, feed)
        self._traces = traces.Traces(own, lambda data: own(data, traces.shortcuts(own)), compiled=self.compiled)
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
        """The plan for a batch whose parts all have as many rows. None for one slice, or if the trace's differ."""
        assert self.traced
        specs = rows.leaves(self.traced.structured_input_signature[0])
        if self.group.slices == 1 or len({spec.shape[0] for spec in specs if spec.shape.rank} - {None}) > 1:
            return None
        return self._split(self.traced, tuple(int(spec.shape.rank > 0) for spec in specs)).plan

    def optimize_ahead(self) -> None:
        assert self.traced
        self.plan()
        if self.group.slices == 1 and not self.compiled:
            self._optimize(self.traced)
        with determinism.kernels_for(self.traced, compiled=self.compiled), functions.few_passes(compiled=False):
            for step in self._splits.values():
                step.optimize_ahead()

    def __call__(self, batch: Batch, ballot: Ballot) -> StepResult:
        group, function = self.group, self._traces.of(self._spec(batch))
        if not (cut := division.of(batch, group.portion)):
            data, tally = division.whole(batch, ballot, group)
            return StepResult(self.own.logs(self._run_whole(function, data)), tally)
        step, votes = self._split(function, cut.multiples), ballot.vector(group.seat, group.workers)
        with self._running(function, whole=False), self._undone_if_abandoned(step.plan):
            computation = split.Computation(step, cut.shares(batch, group.portion), cut.counts, votes)
            for stage in computation.rounds():
                computation.receive(stage, self._rounds(computation.requests(stage)))
        return StepResult(self.own.logs(computation.results()), Tally.of(np.asarray(computation.extra)))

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
        return self._call(function, data)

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
