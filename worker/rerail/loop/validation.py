"""Validation inside `fit`. Keras makes it a call of the model's `evaluate`, which a subclass may have its own of."""

import contextlib
from typing import Any

from rerail.aliases import Input, Logs, Model, Nest
from rerail.feeds import inputs
from rerail.feeds.feed import Feed
from rerail.loop import overrides
from rerail.loop.arguments import opened_feed
from rerail.loop.callbacks import Callbacks, GivenCallbacks
from rerail.loop.evaluate import Evaluation
from rerail.loop.run import Run
from rerail.loop.stage import Stage
from rerail.private import adapters

_FROM_FIT = "_use_cached_eval_dataset"
"""While this argument stays in the call, Keras reads the data that `fit` was given, whatever is passed instead."""


class Validation:
    """That of one stage."""

    def __init__(self, run: Run, evaluation: Evaluation, feed: Feed, arguments: dict[str, object]) -> None:
        """`arguments` are those of `evaluate` that say what `feed` reads."""
        evaluation.require_end(feed)
        self.feed, self._run, self._evaluation, self._arguments = feed, run, evaluation, arguments

    def run(self, callbacks: Callbacks, stage: Stage) -> Logs:
        model = self._evaluation.model
        if not overrides.has_own(model, "evaluate"):
            return self._evaluation.run(self.feed, callbacks, stage)
        adapter, run = adapters.of(model), self._run
        handed_on = adapter.keras.callbacks.CallbackList(callbacks.running())

        def evaluate(model: Model, callbacks: GivenCallbacks = None, return_dict: bool = False, **given: Any) -> Any:
            with contextlib.ExitStack() as stack:
                feed = self.feed if given.pop(_FROM_FIT, False) else stack.enter_context(self._opened(**given))
                hooks = of_fit
                if callbacks is not handed_on:
                    hooks = Callbacks(callbacks, run.session, model, verbose=0, epochs=1, steps=feed.steps, fit=False)
                logs = self._evaluation.run(feed, hooks, stage)
            return logs if return_dict else adapter.flatten_logs(model, logs)

        of_fit = callbacks
        with overrides.in_place_of_keras(model, "evaluate", evaluate):
            return dict(model.evaluate(**self._arguments, callbacks=handed_on, return_dict=True, **{_FROM_FIT: True}))

    def _opened(
        self,
        x: Input = None,
        y: Nest = None,
        sample_weight: Nest = None,
        batch_size: int | None = None,
        steps: int | None = None,
        verbose: object = None,
    ) -> contextlib.AbstractContextManager[Feed]:
        return opened_feed(
            self._run, inputs.pack(x, y, sample_weight), self.feed.name, batch_size=batch_size, steps=steps
        )
