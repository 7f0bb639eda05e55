"""`rerail.evaluate`, and validation inside `fit`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from rerail.errors import RerailError
from rerail.feeds import choosing, randomness
from rerail.feeds.feed import Feed
from rerail.feeds.source import Place
from rerail.private import sharing, variables
from rerail.training import run as runs
from rerail.training.callbacks import Callbacks
from rerail.training.stage import Stage
from rerail.training.steps import VOTES, Logs, Step, merged_logs


@contextlib.contextmanager
def prepared(model: Any, call: str) -> Iterator[None]:
    """Checks a model and makes it plain. The script's random state is as before when this ends."""
    if not isinstance(model, keras.Model):
        if type(model).__module__.startswith(("tf_keras", "tensorflow.python.keras")) or hasattr(
            model, "compiled_loss"
        ):
            raise RerailError("this is a Keras 2 model (tf_keras): rerail needs Keras 3, so `import keras`")
        raise RerailError(f"rerail.{call} takes a Keras model first, not a {type(model).__name__}")
    if keras.backend.backend() != "tensorflow":
        raise RerailError(f"Keras runs on {keras.backend.backend()}: set KERAS_BACKEND=tensorflow")
    if not model.compiled:
        raise RerailError(f"call model.compile() before rerail.{call}")
    if model.run_eagerly:
        raise RerailError("run_eagerly=True is not supported, because rerail traces the step to find its state")
    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.preserved())
        stack.enter_context(variables.op_seeds_preserved())
        if tf.distribute.has_strategy():  # the script is inside a scope of its own
            stack.enter_context(variables.as_one_process())
            stack.enter_context(variables.creating_plain())
        variables.unmirror(model)
        yield


def make_feed(
    run: runs.Run, data: Any, name: str, *, batch_size: int | None, steps: int | None, **options: Any
) -> Feed:
    for argument, value in (("batch size", batch_size), ("number of steps", steps)):
        if value is not None and (isinstance(value, (bool, float)) or value < 1):
            raise RerailError(f"the {argument} of the {name} must be a whole number from 1, not {value!r}")
    group = run.group
    place = Place(group.rank, group.workers, randomness.derive(run.seed, run.stage, name), run.identity)
    shuffle = options.pop("shuffle", False)
    source = choosing.source_for(data, place, gather=group.gather, batch_size=batch_size, steps=steps, shuffle=shuffle)
    if source.writes_files and not source.regular:
        run.session.wait_until_begun()  # the feed reads a batch to learn its type
    return Feed(source, name=name, steps=steps, gather=group.gather, **options)


class Evaluation:
    def __init__(self, run: runs.Run, model: Any, feed: Feed, seeds: Any) -> None:
        if feed.source.endless and not feed.steps:
            raise RerailError(
                "the data to evaluate on never ends: pass `validation_steps` to fit, or `steps` to evaluate"
            )
        self._run, self._model, self.feed = run, model, feed
        self._step = Step(model.test_step, run.group, seeds, feed.source)

    def __call__(self, callbacks: Callbacks, stage: Stage | None = None) -> Logs:
        model, feed = self._model, self.feed
        self._step.trace(feed.spec())
        self._step.spare([variables.local(variable) for variable in model.metrics_variables])
        model.stop_evaluating = False
        callbacks.call("on_test_begin", {})
        model.reset_metrics()
        logs: Logs = {}
        while batch := feed.next():
            index = feed.batch - 1
            callbacks.call("on_test_batch_begin", index, {})
            votes = [model.stop_evaluating, *(stage.votes() if stage else [False] * (VOTES - 1))]
            logs, (stops, *counts) = self._step(batch, feed.spec(batch), votes)
            if stage:
                stage.count(counts)
                stage.reporter.pulse()
            callbacks.call("on_test_batch_end", index, logs)
            if stops:
                break
        feed.rewind()
        logs = merged_logs(model, self._run.group, logs)
        callbacks.call("on_test_end", logs)
        return logs


def evaluate(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
) -> Any:
    """`model.evaluate`, split between the workers. Every rank must call it, and each gets the whole result."""
    run = runs.current()
    with prepared(model, "evaluate"), run.call(), contextlib.ExitStack() as stack:
        feed = make_feed(run, choosing.pack(x, y, sample_weight), "evaluation data", batch_size=batch_size, steps=steps)
        stack.callback(feed.source.close)
        hooks = Callbacks(callbacks, run, model, verbose=verbose, epochs=1, steps=feed.steps, fit=False)
        run.channel.report(activity="evaluating")
        logs = Evaluation(run, model, feed, sharing.new_seeds(randomness.derive(run.seed, run.group.rank)))(hooks)
    return logs if return_dict else variables.flatten_logs(model, logs)
