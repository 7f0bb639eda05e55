"""Stages that make no step, or that an exception ends, between others. One worker, as under plain `python`."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import rerail
from rerail.step.traced import TracedStep

X = np.random.default_rng(0).normal(size=(12, 3)).astype("float32")
Y = X.sum(1)
Dense, Hook = keras.layers.Dense, keras.callbacks.LambdaCallback
ROWS = tf.data.Dataset.from_tensor_slices((X, Y))


class Killed(BaseException):
    pass


def stopped_in_on_epoch_begin(model, log):
    def stop(*_):
        model.weights[0].assign(model.weights[0] * 2)
        model.stop_training = True

    return rerail.fit(model, X, Y, 4, epochs=3, verbose=0, callbacks=[Hook(on_epoch_begin=stop), log]).history


def no_epochs(model, log):
    return rerail.fit(model, X, Y, 4, epochs=0, verbose=0, callbacks=[log]).history


def no_epochs_left(model, log):
    return rerail.fit(model, X, Y, 4, epochs=2, initial_epoch=2, verbose=0, callbacks=[log]).history


def a_loop_of_no_epochs(model, _):
    rerail.track("model", model)
    return list(rerail.batches((X, Y), epochs=0))


def empty_data(model, _):
    for data in ((X[:0], Y[:0]), (ROWS.filter(lambda *_: False).batch(4),)):
        with pytest.raises(rerail.RerailError, match="is empty"):
            rerail.fit(model, *data, verbose=0)


def ended_by_an_exception(model, log):
    with pytest.raises(ZeroDivisionError):
        rerail.fit(model, X, Y, 4, epochs=3, verbose=0, callbacks=[Hook(on_epoch_end=lambda *_: 1 / 0), log])


def three_fits(restart, folder, middle, kill_at=None):
    """Returns what the script ends with, and the steps that its last fit made."""

    def step(*_):
        note(number := int(model.optimizer.iterations) - begun)
        if number == kill_at:
            raise Killed

    restart(folder / "run", every="1steps")
    model, made, log = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), [], folder / "log.csv"
    model.compile(keras.optimizers.SGD(0.05), "mse")
    note = made.append  # a resume would restore a list that the hook names
    with contextlib.suppress(Killed):
        first = rerail.fit(model, X, Y, 4, epochs=2, verbose=0).history
        second = middle(model, keras.callbacks.CSVLogger(log))
        begun, hooks = int(model.optimizer.iterations), [Hook(on_train_batch_end=step)]
        hooks.append(keras.callbacks.CSVLogger(log, append=True))
        third = rerail.fit(model, X, Y, 4, epochs=3, verbose=0, callbacks=hooks).history
        return (first, second, third, model.get_weights()[0].tobytes(), log.read_text()), made


@pytest.mark.parametrize(
    "middle",
    [stopped_in_on_epoch_begin, no_epochs, no_epochs_left, a_loop_of_no_epochs, empty_data, ended_by_an_exception],
)
def test_the_stages_around_it_resume_exactly(restart, tmp_path, capsys, middle):
    calm, _ = three_fits(restart, tmp_path / "calm", middle)
    assert len(calm[0]["loss"]) == 2
    assert three_fits(restart, tmp_path / "killed", middle, kill_at=8) is None
    resumed, made = three_fits(restart, tmp_path / "killed", middle)
    assert resumed == calm
    assert made in ([6, 7, 8, 9], [7, 8, 9])
    assert "warning" not in capsys.readouterr().err


def test_one_that_would_train_when_it_runs_again_stops_the_run(restart, tmp_path):
    three_fits(restart, tmp_path, stopped_in_on_epoch_begin, kill_at=8)
    with pytest.raises(rerail.RerailError, match=r"stage 2 had stopped.* step 6"):
        three_fits(restart, tmp_path, lambda model, _: rerail.fit(model, X, Y, 4, verbose=0))


def test_a_fit_that_is_tried_again_after_a_passing_error_stays_one_stage(restart, tmp_path):
    def script(errors):
        def begin(epoch, _):
            note(epoch)
            if error := take(epoch, None):
                raise error

        restart(tmp_path, every="1steps")
        model, begun = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]), []
        model.compile("sgd", "mse")
        note, take = begun.append, errors.pop
        for _ in range(3):
            with contextlib.suppress(OSError):
                rerail.fit(model, X, Y, 4, epochs=5, verbose=0, callbacks=[Hook(on_epoch_begin=begin)])
                break
        return begun

    with pytest.raises(Killed):
        script({1: OSError, 4: Killed})
    assert script({}) == [3, 4]


def test_a_resume_traces_no_stage_that_it_skips(restart, tmp_path, monkeypatch):
    def search():
        restart(tmp_path)
        models = [keras.Sequential([keras.Input((3,)), Dense(size), Dense(1)]) for size in range(1, 6)]
        for model in models:
            model.compile("adam", "mse", metrics=["mae"])
            rerail.fit(model, X, Y, 4, validation_data=(X, Y), verbose=0)
        return [trained.get_weights()[0].tobytes() for trained in models]

    first, prepare, traced = search(), TracedStep.prepare, []
    monkeypatch.setattr(TracedStep, "prepare", lambda step, example: traced.append(1) or prepare(step, example))
    assert (search(), len(traced)) == (first, 1)


def test_a_skipped_stage_still_says_that_it_had_stopped_early(restart, tmp_path):
    def rounds():
        restart(tmp_path)
        model = keras.Sequential([keras.Input((3,)), Dense(1)])
        model.compile("sgd", "mse")
        for patience in (9, 1, 9):
            stopping = keras.callbacks.EarlyStopping("loss", min_delta=100, patience=patience, mode="min")
            rerail.fit(model, X, Y, 4, epochs=3, verbose=0, callbacks=[stopping])
            if model.stop_training:
                break
        return int(model.optimizer.iterations)

    assert [rounds(), rounds()] == [15, 15]


def test_a_resumed_fit_that_is_tried_again_goes_on_as_an_undisturbed_one(restart, tmp_path):
    def script(folder, errors):
        def step(*_):
            if error := take(int(model.optimizer.iterations), None):
                raise error

        restart(tmp_path / folder, every="1steps")
        model, take = keras.Sequential([keras.Input((3,)), Dense(1)]), errors.pop
        model.compile("sgd", "mse")
        for _ in range(2):
            with contextlib.suppress(OSError):
                history = rerail.fit(model, X, Y, 4, epochs=4, verbose=0, callbacks=[Hook(on_train_batch_end=step)])
                break
        return int(model.optimizer.iterations), history.history, model.get_weights()[0].tobytes()

    with pytest.raises(Killed):
        script("killed", {5: Killed})
    assert script("killed", {10: OSError}) == script("calm", {10: OSError})
