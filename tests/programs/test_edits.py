"""An edit between sessions is never ignored in silence. One worker, as under plain `python`."""

import keras
import numpy as np
import pytest

import rerail
from tests.launching import committed_steps, in_process

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
Y = X.sum(1)


class Interrupted(Exception):
    pass


class Watch(keras.callbacks.Callback):
    def __init__(self, stop_at):
        super().__init__()
        self.stop_at, made = stop_at, []
        self.note, self.steps = made.append, made.copy  # out of the checkpoints, which would restore a list

    def on_train_batch_end(self, batch, logs=None):
        self.note(step := int(self.model.optimizer.iterations))
        if step == self.stop_at:
            raise Interrupted


def make(width=4, rate=0.05):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(width), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def train(model, stop_at=None, rows=24, callbacks=(), **options):
    """Returns the History and the steps that were made."""
    watch = Watch(stop_at)
    options = {"epochs": 2, "batch_size": 4, "verbose": 0, "callbacks": [watch, *callbacks], **options}
    return rerail.fit(model, X[:rows], Y[:rows], **options).history, watch.steps()


@pytest.fixture
def interrupted(restart, tmp_path):
    restart(tmp_path)
    with pytest.raises(Interrupted):
        train(make(), stop_at=11)
    restart(tmp_path)


def test_a_changed_learning_rate_wins_over_the_saved_one(interrupted, capsys):
    _, steps = train(model := make(rate=0.001))
    assert float(model.optimizer.learning_rate) == pytest.approx(0.001)
    assert steps[0] in (9, 11)
    assert "resuming with learning_rate 0.05 -> 0.001" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit", "words"), [({"batch_size": 6}, "batch_size 4 -> 6"), ({"rows": 20}, "data_size 24 -> 20")]
)
def test_a_changed_input_is_reported_and_its_epoch_starts_again(interrupted, capsys, edit, words):
    history, steps = train(make(), **edit)
    said = capsys.readouterr().err
    assert words in said
    assert "epoch 2 starts again" in said
    assert len(history["loss"]) == 2
    assert steps[0] in (9, 11)


def test_changed_code_and_arguments_are_reported(restart, tmp_path, monkeypatch, capsys):
    for text in ("one", "two"):
        (tmp_path / "train.py").write_text(text)
        monkeypatch.setattr("__main__.__file__", str(tmp_path / "train.py"), raising=False)
        monkeypatch.setattr("sys.argv", ["train.py", text])
        restart(tmp_path / "run")
        train(make())
    said = capsys.readouterr().err
    assert "resuming with changed code" in said
    assert "the arguments ('two',), not ('one',)" in said


def test_a_model_that_no_longer_fits_is_refused_with_names_and_shapes(interrupted):
    with pytest.raises(rerail.RerailError, match=r"dense/kernel: float32\[3, 5\] now, float32\[3, 4\] saved"):
        train(make(width=5))


def test_more_epochs_continue_a_finished_run_to_the_bits_of_a_longer_one(restart, tmp_path):
    wanted, _ = train(whole := make(), epochs=3)
    for epochs in (2, 3):
        restart(tmp_path)
        history, steps = train(model := make(), epochs=epochs)
    assert (history, steps) == (wanted, list(range(13, 19)))
    assert all(map(np.array_equal, model.get_weights(), whole.get_weights()))


def test_a_finished_stage_trains_nothing_and_is_refused_once_it_differs(restart, tmp_path):
    def fine_tune(**first):
        restart(tmp_path)
        model = make()
        history, steps = train(model, **first)
        between = model.predict(X, verbose=0).tobytes(), np.random.random()
        model.layers[0].trainable = False
        model.compile(keras.optimizers.SGD(0.01), "mse")
        return history, between, len(steps) + len(train(model)[1])

    *first, steps = fine_tune()
    assert (steps, fine_tune()) == (24, (*first, 0))
    with pytest.raises(rerail.RerailError, match=r"stage 1 has finished.*epochs 2 -> 3"):
        fine_tune(epochs=3)


def test_nan_stops_the_run_and_the_last_finite_checkpoint_stays(restart, tmp_path):
    def spoil(batch, logs):
        if int(model.optimizer.iterations) == 5:
            model.weights[0].assign(model.weights[0] * np.nan)

    restart(tmp_path)
    model = make()
    train(model, epochs=4, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=spoil)])
    assert committed_steps(tmp_path) == [4, 20, 22, 24]
    name = f"model/{model.weights[0].path}"
    assert np.isfinite(
        in_process("checkpoints", "inspect", tmp_path, "--step=4", "--tensor", name, "--json").json()
    ).all()

    restart()
    model = make()
    spoiler = keras.callbacks.LambdaCallback(on_train_batch_end=spoil)
    assert train(model, epochs=4, callbacks=[spoiler, keras.callbacks.TerminateOnNaN()])[1][-1] == 6


def test_plain_python_checkpoints_where_fit_is_told_to(restart, tmp_path):
    train(make(), directory=tmp_path)
    restart()
    assert train(make(), directory=tmp_path)[1] == []


def test_evaluate_returns_what_keras_does(restart):
    model = make()
    model.compile("sgd", "mse", metrics=["mae"])
    options = {"batch_size": 5, "sample_weight": np.abs(Y), "verbose": 0}
    for more in ({}, {"return_dict": True}, {"steps": 2}):
        assert rerail.evaluate(model, X, Y, **options, **more) == pytest.approx(model.evaluate(X, Y, **options, **more))


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (dict, {}, "Keras model.*not a dict"),
        (keras.Sequential, {}, r"call model.compile\(\)"),
        (make, {"batch_size": 0}, "batch size of the training data"),
        (make, {"validation_split": 1.0}, "leaves nothing for training"),
        (make, {"class_weight": {0: 1}, "sample_weight": Y}, "cannot be combined"),
    ],
)
def test_what_cannot_work_is_refused_by_name(restart, model, options, words):
    with pytest.raises(rerail.RerailError, match=words):
        train(model(), **options)
