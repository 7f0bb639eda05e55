"""`rerail.fit`: Keras's training loop, for a group of workers that can die at any step."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Container
from typing import Any, Literal

import keras
import numpy as np

from rerail.errors import RerailError
from rerail.feeds import arrays, choosing, randomness
from rerail.feeds.feed import Feed, Position
from rerail.feeds.rows import Batch
from rerail.private import calling, sharing, variables
from rerail.training import run as runs
from rerail.training import state as states
from rerail.training import tensors, values
from rerail.training.callbacks import Callbacks
from rerail.training.caveats import caveats
from rerail.training.evaluating import Evaluation, make_feed, prepared
from rerail.training.stage import Plan, Stage, clocks
from rerail.training.steps import Logs, Step, merged_logs


def fit(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: dict[int, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    directory: str | os.PathLike[str] | None = None,
) -> Any:
    """`model.fit` on all workers, from wherever the run stands. Every rank must call it. Returns the History.

    `batch_size` is global. `x` may also be a function from a `tf.distribute.InputContext` to that worker's Dataset.
    `directory` is the run directory under plain `python`; `rerail run` and a TrainingJob name their own.
    """
    run = runs.current()
    if directory is not None:
        run.use_directory(os.fspath(directory))
    with prepared(model, "fit"), run.call(ahead=True), contextlib.ExitStack() as stack:
        randomness.reseed(randomness.derive(run.seed, run.stage))
        data, held_out = split(choosing.pack(x, y, sample_weight), validation_split, validation_data)
        options = {"shuffle": shuffle, "class_weight": class_weight}
        feed = make_feed(run, data, "training data", batch_size=batch_size, steps=steps_per_epoch, **options)
        stack.callback(feed.source.close)
        seeds = sharing.new_seeds(randomness.derive(run.seed, run.stage, "tf.random"))
        validation = None
        if held_out is not None:
            size = validation_batch_size or batch_size
            checks = make_feed(run, held_out, "validation data", batch_size=size, steps=validation_steps)
            stack.callback(checks.source.close)
            validation = Evaluation(run, model, checks, seeds)

        hooks = Callbacks(callbacks, run, model, verbose=verbose, epochs=epochs, steps=feed.steps, fit=True)
        if initial_epoch < epochs:
            plan: Plan = {
                "batch_size": batch_size and int(batch_size),
                "steps_per_epoch": steps_per_epoch and int(steps_per_epoch),
            }
            loop = _Loop(run, model, feed, hooks, validation, seeds, plan, range(initial_epoch, epochs))
            stack.callback(loop.stage.close)
            loop.train(range(0, epochs + 1, validation_freq) if isinstance(validation_freq, int) else validation_freq)
        else:
            run.join()
            if run.repeating:
                hooks.leave_out_writers()
            hooks.call("on_train_begin", {})
            hooks.call("on_train_end", {})
    run.last_model = model
    return hooks.history


def split(data: Any, fraction: float, given: Any) -> tuple[Any, Any]:
    """(training data, validation data or None)"""
    if given is not None:
        return data, choosing.pack(*keras.utils.unpack_x_y_sample_weight(given))
    if not fraction:
        return data, None
    if choosing.is_stream(data):
        raise RerailError(f"validation_split needs arrays, not a {type(data).__name__}: pass validation_data instead")
    return arrays.split(data, fraction)


def _build_ahead(model: Any) -> None:
    """Saves tracing the step twice, where it is plain what the first trace would build."""
    variables.global_seed()
    usual = type(model).train_step is keras.Model.train_step and all(it.built for it in variables.layers_of(model))
    if usual and model.optimizer and not model.optimizer.built and model.trainable_variables:
        with keras.name_scope(model.optimizer.name):
            model.optimizer.build(model.trainable_variables)


class _Loop:
    def __init__(
        self,
        run: runs.Run,
        model: Any,
        feed: Feed,
        callbacks: Callbacks,
        validation: Evaluation | None,
        seeds: Any,
        plan: Plan,
        epochs: range,
    ) -> None:
        self._run, self._model, self._feed, self._callbacks, self._validation = run, model, feed, callbacks, validation
        _build_ahead(model)
        self._step = Step(model.train_step, run.group, seeds, feed.source)
        self._traced = self._step.trace(feed.spec())  # builds whatever is not built yet
        optimizers, used = self._step.optimizers, self._step.used
        found = [
            *states.of_model(model, optimizers, used),
            ("seeds/tensorflow", seeds.state, "seed"),
            *states.of_tracked(run.tracked),
            *states.of_step(used),
        ]
        self._state = states.State(found, run.group)
        self._step.spare([entry.variable for entry in self._state.unshared()])
        rates = [rate for rate in map(variables.learning_rate_variable, optimizers) if rate is not None]
        self._rates = {f"learning_rate_{n}" if n else "learning_rate": rate for n, rate in enumerate(rates)}
        plan = {**plan, **{name: float(str(rate.numpy())) for name, rate in self._rates.items()}}
        if run.session.is_understudy:
            calling.prepare(self._traced)
        self.stage = Stage(run, state=self._state, feed=feed, plan=plan, epochs=epochs, describe=self._describe)
        self._rows = 0
        self._logs: Logs = {}

    @functools.cached_property
    def _architecture(self) -> str | None:
        """What lets `rerail checkpoints export` do without the script. Nothing that resumes a run reads it."""
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            return json.dumps({**keras.saving.serialize_keras_object(self._model), "compile_config": None})
        return None

    def _describe(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        return {
            "callbacks": self._callbacks.get_state(arrays),
            "stop_training": bool(self._model.stop_training),
            "rows": self._rows,
            "logs": values.encode(self._logs, arrays),
            "architecture": self._architecture,
            "validation": self._validation and dataclasses.asdict(self._validation.feed.position()),
        }

    def _restore(self, opened: Literal["never", "partly", "wholly"]) -> None:
        stage, saved = self.stage, self.stage.saved
        assert saved
        stage.restore()
        self._callbacks.set_state(saved.value("callbacks"), opened=opened)
        for name in stage.changed & set(self._rates):
            self._rates[name].assign(stage.plan[name])

    def train(self, validated: Container[int]) -> None:
        stage, saved, model, callbacks = self.stage, self.stage.saved, self._model, self._callbacks
        for reason, message, warning in [] if saved else caveats(model, self._traced, self._run.group.workers):
            stage.warn(reason, message, warning=warning)
        if saved and self._validation and saved.record["validation"]:  # first, or it would reseed the training data
            feed, position = self._validation.feed, Position(**saved.record["validation"])
            if stage.done:
                feed.source.pass_by(position.number, position.index)
            else:
                feed.resume(position, None)
        stage.enter()
        for path in callbacks.model_files & self._run.model_files:
            message = f"two stages write {path}, so after a restart the code between them may read the later one's"
            stage.warn("Inexact", f"{message}: give each ModelCheckpoint a path of its own")
        self._run.model_files |= callbacks.model_files
        if stage.done:
            self._restore("never")
            stage.finish()
            return

        if stage.repeated:
            callbacks.leave_out_writers()
        model.stop_training = False
        callbacks.rewind_logs(saved.value("callbacks") if saved else None)
        callbacks.call("on_train_begin", {})
        if saved:
            self._restore("partly")  # after on_train_begin, which resets what callbacks remember
        mid_epoch = bool(saved and not saved.manifest.finished)
        for epoch in range(stage.epoch, stage.epochs):
            self._begin_epoch(epoch, resumed=mid_epoch)
            mid_epoch = False
            if not self._train_epoch():
                self._run.session.announce("OutOfData", f"the training data ran out before epoch {epoch + 1}")
                break
            self._end_epoch(epoch, validate=epoch + 1 in validated)
            stage.epoch = epoch + 1
            stops, kinds = zip(*self._run.group.gather([bool(model.stop_training), callbacks.kinds]), strict=True)
            if len(set(kinds)) > 1:
                self._state.align("shared")  # a callback of rank 0's alone may have set the learning rate
            if any(stops):
                model.stop_training = True
                break

        stage.reporter.send(activity="callbacks")
        if isinstance(model.optimizer, keras.optimizers.Optimizer) and model.optimizer.built:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.call("on_train_end", stage.epoch_logs)
        self._state.align("shared", "statistic")  # a callback on rank 0 alone may have set the weights
        stage.finish()

    def _begin_epoch(self, epoch: int, *, resumed: bool) -> None:
        stage = self.stage
        self._model.reset_metrics()
        self._rows = 0
        if not (resumed or self._feed.source.draws_in_background):
            randomness.reseed(randomness.derive(self._run.seed, self._run.stage, epoch))
        self._callbacks.call("on_epoch_begin", epoch, {})
        if resumed:
            assert stage.saved
            self._restore("wholly")  # the checkpoint holds this hook's effects, which must not count twice
            self._model.stop_training = stage.saved.record["stop_training"]
            self._rows, self._logs = stage.saved.record["rows"], stage.saved.value("logs")
        stage.begin_epoch(epoch)

    def _train_epoch(self) -> bool:
        """Returns whether there was any data."""
        stage, callbacks, every = self.stage, self._callbacks, self._model.steps_per_execution
        index = self._feed.batch - 1
        while batch := stage.next_batch():
            index = self._feed.batch - 1
            # A rank cannot know in time that the others are stopping too. So it makes the step, and takes it back
            # if they were, which leaves exactly what Keras would.
            stopping = bool(self._model.stop_training)
            before = tensors.snapshot(it.variable for it in self._state.entries) if stopping else []
            if index % every == 0 and not stopping:
                callbacks.call("on_train_batch_begin", index, {})
            stops = self._make_step(batch, stopping, before)
            if stops < self._run.group.workers and (index + 1) % every == 0:
                callbacks.call("on_train_batch_end", index, self._logs)
            if stops:
                self._model.stop_training = True
                self._feed.rewind()
                return True
        if (index + 1) % every:
            callbacks.call("on_train_batch_end", index, self._logs)
        return index >= 0

    def _make_step(self, batch: Batch, stopping: bool, before: list[Any]) -> int:
        started = clocks()
        logs, (stops, *votes) = self._step(batch, self._feed.spec(batch), [stopping, *self.stage.votes()])
        if stops == self._run.group.workers:
            tensors.assign((it.variable for it in self._state.entries), before)
        else:
            self._logs, self._rows = logs, self._rows + batch.rows
            self.stage.note_step(batch, started, logs)
        self.stage.count(votes)
        return stops

    def _end_epoch(self, epoch: int, *, validate: bool) -> None:
        stage = self.stage
        self._state.average_statistics(self._rows)
        logs = merged_logs(self._model, self._run.group, self._logs)
        if self._validation and validate:
            stage.reporter.send(activity="evaluating")
            reseeds = self._validation.feed.source.draws_in_background
            with randomness.preserved() if reseeds else contextlib.nullcontext():
                logs |= {f"val_{name}": value for name, value in self._validation(self._callbacks, stage).items()}
        stage.reporter.note_logs(logs)
        stage.reporter.send(activity="callbacks")
        self._callbacks.call("on_epoch_end", epoch, logs)
        stage.epoch_logs = logs
