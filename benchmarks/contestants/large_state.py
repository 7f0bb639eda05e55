"""`large_state.py MEGABYTES STEPS`: dense layers under Adam, with that much state. It times each step."""

import json
import math
import resource
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import rerail

megabytes, steps = map(int, sys.argv[1:])
LAYERS = 6
width = round(math.sqrt(megabytes * 1e6 / 12 / LAYERS))
model = keras.Sequential([keras.Input((width,)), *(keras.layers.Dense(width, use_bias=False) for _ in range(LAYERS))])
model.compile("adam", "mse")
begins, ends, peak = [], [], []


def ended(*_):
    ends.append(time.monotonic())
    peak[:] = [resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]


clock = keras.callbacks.LambdaCallback(
    on_train_batch_begin=lambda *_: begins.append(time.monotonic()), on_train_batch_end=ended
)
x = np.ones((2 * steps, width), "float32")
rerail.fit(model, x, x, batch_size=2, verbose=0, callbacks=[clock])

if rerail.rank() == 0:
    checkpoint, synchronous = (
        tf.train.Checkpoint(state=[it.value for it in (*model.variables, *model.optimizer.variables)]),
        [],
    )
    for _ in range(5):
        started = time.monotonic()
        checkpoint.save(str(rerail.directory() / "plain"))
        synchronous.append(time.monotonic() - started)
    between = (np.array(begins[1:]) - ends[:-1]).tolist()
    result = {"synchronous": synchronous, "between": between, "gaps": np.diff(ends).tolist(), "peak": peak[0]}
    (rerail.directory() / "result.json").write_text(json.dumps(result))
