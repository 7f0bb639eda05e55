"""The step is traced when Keras would trace it, and a resume finds it as it was."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import rerail as library
from tests.launching import SCRIPTS, rerail

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")


class Stop(Exception):
    pass


class Scale(keras.layers.Layer):
    factor = None

    def call(self, rows):
        return rows * self.factor


def thaw(model):
    model.layers[0].trainable = True


def scale(model):
    model.layers[1].factor += 0.5


def compile_again(model):
    thaw(model)
    model.compile(keras.optimizers.Adam(0.02), "mae")
    model.make_train_function()


def trace_again(model):
    scale(model)
    model.make_train_function(force=True)


@pytest.mark.parametrize(("change", "epoch"), [(thaw, 0), (scale, 0), (scale, 1), (trace_again, 1), (compile_again, 1)])
def test_a_callbacks_change_counts_as_in_keras_also_after_a_resume(restart, tmp_path, change, epoch):
    def trained(fit, directory=None, stop_at=None):
        class Changing(keras.callbacks.Callback):
            def on_epoch_begin(self, number, logs=None):
                self.number = number
                if number == epoch:
                    change(self.model)

            def on_train_batch_end(self, batch, logs=None):
                note((self.number, batch))
                if (self.number, batch) == stop_at:
                    raise Stop

        restart(directory)
        (middle := Scale()).factor = 1.0
        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(3, trainable=False), middle, keras.layers.Dense(4)]
        )
        model.compile(keras.optimizers.Adam(0.01), "mse")
        options = {"batch_size": 4, "epochs": 4, "shuffle": False, "verbose": 0, "validation_data": (X, X)}
        history = fit(model, X, X, callbacks=[Changing()], **options).history
        return [
            *history["loss"],
            *history["val_loss"],
            *np.concatenate([weight.ravel() for weight in model.get_weights()]),
        ]

    note = (steps := []).append  # a resume would restore a list that the hook names
    wanted = trained(library.fit)
    assert wanted == pytest.approx(trained(keras.Model.fit), abs=1e-5)
    with pytest.raises(Stop):
        trained(library.fit, tmp_path, stop_at=(2, 3))
    steps.clear()
    assert trained(library.fit, tmp_path) == wanted
    assert (2, 0) <= steps[0] <= (2, 2)  # the last checkpoint, or the one before if that was in flight


def test_a_summary_in_a_layer_reaches_tensorboard_once_and_covers_all_rows(tmp_path):
    rerail("run", "--dir", tmp_path, SCRIPTS / "summaries.py")
    events = [
        event for file in tmp_path.rglob("events.out*") for event in tf.compat.v1.train.summary_iterator(str(file))
    ]
    found = [
        tf.make_ndarray(value.tensor)
        for event in events
        for value in event.summary.value
        if value.tag.endswith("largest")
    ]
    rows = np.random.default_rng(0).normal(size=(41, 4)).astype("float32")
    assert found == [rows[start : start + 8].max() for start in range(0, 41, 8)]
