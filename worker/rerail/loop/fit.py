"""`rerail.fit`: Keras's training loop, for a group of workers that can die at any step."""

import os

import keras

from rerail.aliases import Input, Nest
from rerail.feeds import inputs
from rerail.frameworks import adapters
from rerail.frameworks.interfaces import History, Model
from rerail.loop import overrides, versions
from rerail.loop import run as runs
from rerail.loop.arguments import opened_feed, plain, prepared
from rerail.loop.callbacks import Callbacks, GivenCallbacks
from rerail.loop.epochs import EpochLoop
from rerail.loop.evaluate import Evaluation
from rerail.loop.placement import Placement
from rerail.loop.run import Run
from rerail.loop.validation import Validation
from rerail.objects import randomness
from rerail.rundir.records import Arguments
from rerail.state.script_random import ScriptRandom
from rerail.step.step import new_seeds


@overrides.through_own("fit")
def fit(
    model: Model,
    x: Input = None,
    y: Nest = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: GivenCallbacks = None,
    validation_split: float = 0.0,
    validation_data: Input = None,
    shuffle: bool | str = True,
    class_weight: dict[int, float] | None = None,
    sample_weight: Nest = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    directory: str | os.PathLike[str] | None = None,
) -> History:
    """`model.fit` on all workers, from wherever the run stands. Every rank must call it. Returns the History.

    `batch_size` is global. `x` may also be a function from a `tf.distribute.InputContext` to that worker's Dataset.
    `directory` is the run directory under plain `python`; `rerail run` and a TrainingJob name their own.
    """
    run, adapter = runs.current(), adapters.of(model)
    if directory is not None:
        run.use_directory(os.fspath(directory))
    batch_size, validation_batch_size = plain(batch_size), plain(validation_batch_size)
    steps_per_epoch, validation_steps = adapter.steps(plain(steps_per_epoch)), adapter.steps(plain(validation_steps))
    initial_epoch, epochs, script_random = plain(initial_epoch), adapter.epochs(plain(epochs)), ScriptRandom()
    with (
        script_random,
        prepared(model, "fit"),
        run.stages.attempt(model),
        run.collective_call(defer_join=True) as stack,
    ):
        stack.enter_context(adapter.as_compiled(model))
        versions.check(run, model)
        placement = Placement(run, range(initial_epoch, epochs))
        placement.find(model, (x, y))
        stack.callback(placement.close)
        randomness.reseed(randomness.derive(run.seed, run.cursor.stage))
        data, held_out = inputs.split(inputs.pack(x, y, sample_weight), validation_split, validation_data)
        feed = stack.enter_context(
            opened_feed(
                run,
                data,
                "training data",
                batch_size=batch_size,
                steps=steps_per_epoch,
                shuffle=shuffle,
                class_weight=class_weight,
            )
        )
        seeds = new_seeds(randomness.derive(run.seed, run.cursor.stage, "tf.random"))
        validation = None
        if held_out is not None:
            size = validation_batch_size or batch_size
            opening = opened_feed(run, held_out, "validation data", batch_size=size, steps=validation_steps)
            parts = keras.utils.unpack_x_y_sample_weight(held_out if validation_data is None else validation_data)
            passed = dict(zip(("x", "y", "sample_weight"), parts, strict=True), batch_size=size, steps=validation_steps)
            validation = Validation(run, Evaluation(run, model, seeds), stack.enter_context(opening), passed)

        hooks = Callbacks(callbacks, run, model, verbose=verbose, epochs=epochs, steps=feed.steps, fit=True)
        soundness = None
        if placement.epochs:
            arguments: Arguments = {
                "batch_size": batch_size and int(batch_size),
                "steps_per_epoch": steps_per_epoch,
            }
            loop = EpochLoop(run, model, feed, hooks, validation, seeds, arguments, placement, script_random)
            stack.callback(loop.stage.close)
            soundness = loop.stage.state.soundness
            loop.run(range(0, epochs + 1, validation_freq) if isinstance(validation_freq, int) else validation_freq)
        else:
            feed.begin_call()
            _fit_no_epochs(run, hooks)
    run.exporter.note_trained(model, soundness)
    return hooks.history


def _fit_no_epochs(run: Run, callbacks: Callbacks) -> None:
    """Such a call is no stage, and is not counted as one in stored runs."""
    run.past.join()
    if any(stage >= run.cursor.stage for stage in run.past.manifests()):
        callbacks.leave_out_writers()
    callbacks.call("on_train_begin", {})
    callbacks.call("on_train_end", {})
