"""Runs the script of a fixture, and notes each rank's weights before its first step after the resume."""

import runpy
import sys
from pathlib import Path

import keras
import numpy as np

import rerail


def note(callback, batch, logs=None):
    path = rerail.directory() / f"resumed-{rerail.rank()}.npz"
    if not path.exists():
        np.savez(path, **{it.path: it.numpy() for it in callback.model.weights})


keras.callbacks.ReduceLROnPlateau.on_train_batch_begin = note
runpy.run_path(str(Path(__file__).parents[1] / "formats" / sys.argv.pop() / "train.py"), run_name="__main__")
