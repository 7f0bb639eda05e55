"""Wrote `run/`, with twelve workers and one epoch, and `weights.json`, the model that it ended with.

That release numbered the shards in the model's index in the order 0, 1, 10, 11, 2, ..., unlike their files.
"""

import json
import sys

import keras
import numpy as np

import rerail

x = np.random.default_rng(0).normal(size=(48, 2)).astype("float32")
layers = [keras.layers.Dense(width, activation="tanh") for width in (3, 3, 4, 4, 2, 1)]
model = keras.Sequential([keras.Input((2,)), *layers])
model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")


def note(name):
    if rerail.rank() == 10:
        weights = {it.path: it.numpy().tolist() for it in model.weights}
        (rerail.directory() / name).write_text(json.dumps(weights))


start = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: note(f"before-epoch-{epoch}.json"))
rerail.fit(model, x, x.sum(1), batch_size=24, epochs=int(sys.argv[1]), verbose=0, callbacks=[start])
note("weights.json")
