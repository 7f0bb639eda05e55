"""`large_state.py dense|embedding MEGABYTES STEPS`: a model under Adam, with that much state.

Each rank notes each step's time, and the peak of its resident memory since the step before.
"""

import json
import math
import re
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import rerail

kind, megabytes, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
LAYERS, COLUMNS = 6, 32
weights = megabytes * 1e6 / 12  # each is a float32, and has two more in the optimizer
if kind == "dense":
    width = round(math.sqrt(weights / LAYERS))
    layers = [keras.Input((width,)), *(keras.layers.Dense(width, use_bias=False) for _ in range(LAYERS))]
    x = y = np.ones((2 * steps, width), "float32")
else:
    rows = round(weights / COLUMNS)
    layers = [keras.Input((), dtype="int32"), keras.layers.Embedding(rows, COLUMNS)]
    x, y = np.random.randint(rows, size=2 * steps, dtype="int32"), np.ones((2 * steps, COLUMNS), "float32")
model = keras.Sequential(layers)
model.compile("adam", "mse")
begins, ends, peaks = [], [], []


def ended(*_):
    ends.append(time.monotonic())
    peaks.append(1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
    Path("/proc/self/clear_refs").write_text("5")  # or the peak of tracing would hide all that follow


clock = keras.callbacks.LambdaCallback(
    on_train_batch_begin=lambda *_: begins.append(time.monotonic()), on_train_batch_end=ended
)
rerail.fit(model, x, y, batch_size=2, verbose=0, callbacks=[clock])

state = [variable.value for variable in (*model.variables, *model.optimizer.variables)]
checkpoint, synchronous = tf.train.Checkpoint(state=state), []
for _ in range(0 if rerail.rank() else 5):
    started = time.monotonic()
    checkpoint.save(str(rerail.directory() / "plain"))
    synchronous.append(time.monotonic() - started)
result = {
    "synchronous": synchronous,
    "between": (np.array(begins[1:]) - ends[:-1]).tolist(),
    "gaps": np.diff(ends).tolist(),
    "peaks": peaks,
    "state": sum(variable.shape.num_elements() * variable.dtype.size for variable in state),
}
(rerail.directory() / f"result-{rerail.rank()}.json").write_text(json.dumps(result))
