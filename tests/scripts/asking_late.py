"""Reads `TF_CONFIG` only after the training, in which rank 1 has died. Then rank 0 joins the ranks' files."""

import json
import os
import time

import keras
import numpy as np
import witness

import rerail

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("adam", "mse")


def die(batch, _):
    if batch == 1 and witness.rank() == 1 and witness.first_time("waited"):
        witness.wait_for_understudy()
        witness.die("in the first epoch")


dying = keras.callbacks.LambdaCallback(on_train_batch_end=die)
rerail.fit(model, np.ones((12, 2)), np.ones(12), batch_size=3, epochs=2, callbacks=[dying], verbose=0)
rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
folder = rerail.directory()
(folder / f"part-{rank}").write_text(f"of rank {rank}")
deadline = time.monotonic() + 30
while rank == 0 and not ((other := folder / "part-1").exists() and other.read_text()):
    assert time.monotonic() < deadline, "rank 1 has not written its part"
    time.sleep(0.02)
if rank == 0:
    (folder / "whole").write_text(", ".join(part.read_text() for part in sorted(folder.glob("part-*"))))
