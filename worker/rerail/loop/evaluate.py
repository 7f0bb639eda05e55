"""`rerail.evaluate`."""

import contextlib
from typing import Any

import keras
import numpy as np

from rerail.aliases import Input, Nest
from rerail.errors import RerailError
from rerail.feeds import inputs
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch
from rerail.frameworks import adapters, variables
from rerail.frameworks.interfaces import Logs, Model
from rerail.loop import overrides
from rerail.loop import run as runs
from rerail.loop.arguments import opened_feed, plain, prepared
from rerail.loop.callbacks import Callbacks, GivenCallbacks
from rerail.loop.caveats import unrestorable
from rerail.loop.lockstep import Lockstep
from rerail.loop.run import Run
from rerail.loop.stage import Stage
from rerail.objects import randomness
from rerail.state import discovery, tensors
from rerail.step import logs as step_logs
from rerail.step.design import Design
from rerail.step.kinds import require_usual_function, step_for
from rerail.step.step import Step, new_seeds


@overrides.through_own("evaluate")
def evaluate(
    model: Model,
    x: Input = None,
    y: Nest = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Nest = None,
    steps: int | None = None,
    callbacks: GivenCallbacks = None,
    return_dict: bool = False,
) -> Any:
    """`model.evaluate`, split between the workers. Every rank must call it, and each gets the whole result."""
    run, batch_size, steps = runs.current(), plain(batch_size), adapters.of(model).steps(plain(steps))
    with prepared(model, "evaluate"), run.collective_call() as stack:
        data = inputs.pack(x, y, sample_weight)
        feed = stack.enter_context(opened_feed(run, data, "evaluation data", batch_size=batch_size, steps=steps))
        hooks = Callbacks(callbacks, run, model, verbose=verbose, epochs=1, steps=feed.steps, fit=False)
        run.session.line.report(activity="evaluating")
        seeds = new_seeds(randomness.derive(run.seed, 0))
        logs = Evaluation(run, model, seeds).run(feed, hooks)
    return logs if return_dict else adapters.of(model).flatten_logs(model, logs)


class Evaluation:
    """Passes of a model's `test_step`."""

    def __init__(self, run: Run, model: Model, seeds: keras.random.SeedGenerator) -> None:
        require_usual_function(model, "test_step")
        self.model, self._run, self._seeds = model, run, seeds
        self.design: Design | None = None
        """That of the `fit` which this validates."""
        self._steps: dict[tuple[bool, bool], Step] = {}
        self._function: object = None
        self._changes = run.group.changes

    @staticmethod
    def require_end(feed: Feed) -> None:
        if feed.source.endless and not feed.steps:
            raise RerailError(
                "the data to evaluate on never ends: pass `validation_steps` to fit, or `steps` to evaluate"
            )

    def run(self, feed: Feed, callbacks: Callbacks, stage: Stage | None = None) -> Logs:
        """`stage` is the `fit` that this validates."""
        self.require_end(feed)
        if self._run.group.alone and not feed.source.same_on_all_ranks:
            self._run.session.give_up(f"a new worker cannot read the others' part of the {feed.name}")
        model, counter = self.model, adapters.of(self.model).counters(self.model).get("test_step")
        model.stop_evaluating = False
        feed.begin_call()
        callbacks.call("on_test_begin", {})
        model.reset_metrics()
        logs: Logs = {}
        for batch in (lockstep := Lockstep(feed, self._run.group, stage, trains=False)):
            stopping = feed.batch > 1 and bool(model.stop_evaluating)  # Keras looks only after a batch
            if not stopping:
                callbacks.call_for_batch("on_test_batch_begin", feed.batch - 1, {})
            if counter is not None:
                tensors.assign([variables.local(counter)], [np.array(feed.batch - 1)])
            step = self._step(feed, batch, stage).for_batch(batch)
            entries = discovery.of_fit(model, [], step.used, self._seeds.state, {})
            lockstep.conclude(batch, result := lockstep.make(step, batch, entries, stop=stopping))
            if not result.tally.all_stop:
                callbacks.call_for_batch("on_test_batch_end", feed.batch - 1, logs := result.logs)
        feed.end_epoch(stopped=bool(model.stop_evaluating))
        feed.rewind()
        logs = step_logs.of_epoch(model, logs)
        callbacks.call("on_test_end", logs)
        return logs

    def _step(self, feed: Feed, batch: Batch, stage: Stage | None) -> Step:
        """It is traced at its first batch, and again once Keras's own function is gone."""
        model, run, kind = self.model, self._run, (feed.source.regular, feed.own_shapes)
        if model.test_function is not self._function:
            self._steps.clear()
        if run.group.changes != self._changes:  # all ranks try an eager step together, and a newcomer has yet to
            self._steps = {key: step for key, step in self._steps.items() if step.traced}
            self._changes = run.group.changes
        if kind not in self._steps:
            per_replica = run.session.settings.per_replica
            step = step_for(model, "test_step", feed, run.group, self._seeds, per_replica=per_replica)
            with self.design.tracing_test() if self.design else contextlib.nullcontext():
                step.prepare(lambda: batch)
            if stage:
                stage.note_unrestorable(unrestorable(step))
            model.make_test_function()
            self._steps[kind], self._function = step, model.test_function
        self._steps[kind].feed = feed
        return self._steps[kind]
