"""Running a script of `fit` calls in this process: under plain Keras, undisturbed, and stopped and resumed."""

import contextlib

import keras
import numpy as np

import rerail

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = X.sum(1)
Hook = keras.callbacks.LambdaCallback


def linear(kind=keras.Sequential):
    model = kind([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def outcome(model, history):
    return history.history, [weight.tobytes() for weight in model.get_weights()]


def keras_fit(model, *data, **options):
    return outcome(model, model.fit(*data, verbose=0, **options))


def run(restart, folder, script, stop_at=None, steps=None):
    """What the script returns, or None if it was stopped at that step. Each step that it makes is added to `steps`."""
    note = ([] if steps is None else steps).append  # a list that the hook named would be restored by a resume

    def fit(model, *data, callbacks=(), **options):
        def step(*_):
            note(number := int(model.optimizer.iterations))
            if number == stop_at:
                raise KeyboardInterrupt

        hooks = [*callbacks, Hook(on_train_batch_end=step)]
        return outcome(model, rerail.fit(model, *data, callbacks=hooks, verbose=0, **options))

    restart(folder)
    with contextlib.suppress(KeyboardInterrupt):
        return script(fit)
    return None


def calm_and_resumed(restart, folder, script, stops=(11, 16)):
    """Each resume goes back by at most two intervals of two steps, since one checkpoint may have been in flight."""
    calm = run(restart, folder / "calm", script, steps=(all_steps := []))
    reached = 0
    for stop in (*stops, None):
        resumed = run(restart, folder / "stopped", script, stop, made := [])
        assert (resumed is None) == (stop is not None)
        end = stop or len(all_steps)
        assert made == all_steps[end - len(made) : end]
        assert reached - 4 <= end - len(made) <= reached
        reached = end
    return calm, resumed
