"""Wrote `run/`, with two workers and a checkpoint every 4 steps, and was killed in its second stage."""

import json
import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf

import rerail

x = np.random.default_rng(0).normal(size=(24, 2)).astype("float32")
y = x.sum(1)
layers = keras.layers
model = keras.Sequential(
    [keras.Input((2,)), layers.Dense(2), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(1)]
)
model.compile(keras.optimizers.Adam(0.05), "mse")
first = rerail.fit(model, x, y, batch_size=6, verbose=0)


def step(batch, logs):
    if sys.argv[1:] == ["kill"] and int(model.optimizer.iterations) == 15:
        os.kill(os.getpid(), signal.SIGKILL)


data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(8).batch(4)
hooks = [
    keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9),
    keras.callbacks.LambdaCallback(on_train_batch_end=step),
]
second = rerail.fit(model, data, epochs=4, verbose=0, callbacks=hooks)
if rerail.rank() == 0:
    numbers = [
        *first.history["loss"],
        *second.history["loss"],
        *(float(n) for it in model.get_weights() for n in it.flat),
    ]
    (rerail.directory() / "result.json").write_text(json.dumps(numbers))
