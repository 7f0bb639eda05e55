"""Validation inside `fit`. Keras makes it a call of the model's `evaluate`, which a subclass may have its own of."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from rerail.aliases import Input, Nest
from rerail.feeds import inputs
from rerail.feeds.feed import Feed
from rerail.frameworks import adapters
from rerail.frameworks.adapters.adapter import Results
from rerail.frameworks.interfaces import Logs, Model
from rerail.loop import overrides
from rerail.loop.arguments import opened_feed
from rerail.loop.callbacks import Callbacks, GivenCallbacks
from rerail.loop.evaluate import Evaluation
from rerail.loop.run import Run
from rerail.loop.stage import Stage


class Validation:
    """That of one stage."""

    def __init__(self, run: Run, evaluation: Evaluation, feed: Feed, arguments: dict[str, object]) -> None:
        """`arguments` are those of `evaluate` that say what `feed` reads."""
        evaluation.require_end(feed)
        self.feed, self._run, self.evaluation, self._arguments = feed, run, evaluation, arguments

    def run(self, callbacks: Callbacks, stage: Stage) -> Logs:
        model = self.evaluation.model
        if not (overrides.has_own(model, "evaluate") and _takes_keras_arguments(model.evaluate)):
            return self.evaluation.run(self.feed, callbacks, stage)
        adapter, run = adapters.of(model), self._run
        handed_on = adapter.keras.callbacks.CallbackList(callbacks.running())

        def evaluate(
            model: Model, callbacks: GivenCallbacks = None, return_dict: bool = False, **given: Any
        ) -> Logs | Results:
            with contextlib.ExitStack() as stack:
                feed = self.feed if given.pop(overrides.FROM_FIT, False) else stack.enter_context(self._opened(**given))
                hooks = of_fit
                if callbacks is not handed_on:
                    hooks = Callbacks(callbacks, run, model, verbose=0, epochs=1, steps=feed.steps, fit=False)
                logs = self.evaluation.run(feed, hooks, stage)
            return logs if return_dict else adapter.flatten_logs(model, logs)

        of_fit = callbacks
        with overrides.in_place_of_keras(model, "evaluate", evaluate):
            arguments = {**self._arguments, overrides.FROM_FIT: True}
            return dict(model.evaluate(**arguments, callbacks=handed_on, return_dict=True))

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


def _takes_keras_arguments(method: Callable[..., object]) -> bool:
    """One that does not was never meant for validation, in which Keras would fail to call it."""
    parameters = inspect.signature(method).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    return overrides.FROM_FIT in parameters or inspect.Parameter.VAR_KEYWORD in kinds
