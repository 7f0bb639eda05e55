"""Usage: joined.py untested|first|last. Rank 1 is lost, and a first fit lasts until its newcomer has joined.

untested: Keras seems newer than any tested one. first: rank 0 alone counts the steps, and is lost just then.
last: rank 1 alone counts them.
"""

import sys
import time

import keras
import numpy as np
import witness

import rerail
from rerail.loop import run

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
if sys.argv[1] == "untested":
    keras.__version__ = "3.99.0"


class Losing(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if batch == 8 and witness.rank() == 1:
            witness.die("rank 1")
        if batch > 8 and run.current().group.workers == 2:
            if sys.argv[1] == "first" and witness.rank() == 0:
                witness.die("rank 0")
            self.model.stop_training = sys.argv[1] != "first" or witness.exists("once-rank 0")
        time.sleep(0.05)


class Counting(keras.callbacks.Callback):
    steps = 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1

    def on_train_end(self, logs=None):
        witness.note("counts", counted=self.steps, made=int(self.model.optimizer.iterations))


model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
counting = [Counting()] * rerail.rank() if sys.argv[1] == "last" else [rerail.on_rank_zero(Counting())]
rows = np.tile(X, (10_000, 1))
rerail.fit(model, rows, rows.sum(1), 4, verbose=0, callbacks=[Losing(), *counting])
rerail.fit(model, X, X.sum(1), 4, verbose=0)
