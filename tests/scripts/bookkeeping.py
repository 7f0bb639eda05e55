"""Deals with files, and keeps state, in many of the ways that scripts do. It knows nothing of rerail."""

import csv
import glob
import itertools
import json
import logging.handlers
import os
import pickle
import shutil
import sqlite3
import sys
import tempfile
import time
import uuid
from pathlib import Path

import h5py
import numpy as np
import tensorflow as tf
from kit import X, Y, classifier, keras

shutil.rmtree("work", ignore_errors=True)
os.makedirs("work/kept")
number = next(candidate for candidate in range(1, 9) if not os.path.exists(f"run{candidate}"))
os.mkdir(f"run{number}")
(dated := Path(f"dated/{time.time_ns()}-{uuid.uuid4()}")).mkdir(parents=True)
listed = glob.glob("data/*")
for mode in "waa":
    with open("work/index.txt", mode) as file:
        file.write(mode)
np.lib.format.open_memmap("work/mapped.npy", "w+", X.dtype, X.shape)[:] = X
X = np.load("work/mapped.npy")

log = logging.getLogger("epochs")
log.setLevel(logging.INFO)
if "--rotate" in sys.argv:
    log.addHandler(logging.handlers.RotatingFileHandler("work/rotated.log", maxBytes=60, backupCount=9))
log.addHandler(logging.FileHandler(f"run{number}/whole.log"))
log.info("this is the start")
manager = tf.train.CheckpointManager(tf.train.Checkpoint(step=tf.Variable(1)), "work/managed", max_to_keep=2)
settings = {"activation": keras.activations.relu, "epochs seen": 0}
steps, marks = 0, itertools.cycle("abc")
with sqlite3.connect("work/facts.db") as database:
    database.execute("create table if not exists facts(name text)")


class Keeping(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.saved, self.file = [], open("work/steps.txt", "a")  # noqa: SIM115

    def on_train_batch_end(self, batch, logs=None):
        global steps
        steps += 1
        if batch == 0:
            print(steps, next(marks), file=self.file)

    def on_epoch_end(self, epoch, logs=None):
        settings["epochs seen"] += 1
        self.saved.append(Path(f"work/kept/{settings['epochs seen']}.weights.h5"))
        self.model.save_weights(self.saved[-1])
        if len(self.saved) > 2:
            self.saved.pop(0).unlink()
        before = json.load(open("work/all.json")) if os.path.exists("work/all.json") else []  # noqa: SIM115
        json.dump([*before, epoch], open("work/all.tmp", "w"))  # noqa: SIM115
        os.replace("work/all.tmp", "work/all.json")
        manager.save()
        with h5py.File("work/epochs.h5", "a") as file:
            file[str(settings["epochs seen"])] = epoch
        Path(f"data/{settings['epochs seen']}").touch()
        log.info("epoch %d is over now", epoch)

    def on_train_end(self, logs=None):
        self.file.close()


keras.utils.set_random_seed(0)
model = classifier()
for stage in range(2):
    best = keras.callbacks.ModelCheckpoint(dated / "best.keras", monitor="loss", save_best_only=True)
    history = model.fit(X[:40], Y[:40], 4, epochs=4, shuffle=False, verbose=0, callbacks=[Keeping(), best]).history
    model = keras.saving.load_model(dated / "best.keras")
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        model = keras.saving.load_model(f"{folder}/model.keras")
    with open("work/scores.csv", "a", newline="") as file:
        csv.writer(file).writerow([stage, round(model.evaluate(X, Y, verbose=0)[0], 3)])
    for name in ("epochs", "stages"):
        with h5py.File(f"work/{name}.h5", "a") as file:
            file[f"stage {stage}"] = stage

with database:
    database.execute("insert into facts values('ended')")
Path("work/facts.txt").write_text(str(database.execute("select * from facts").fetchall()))
pickle.dump(len(history["loss"]), open("work/epochs.pickle", "wb"))  # noqa: SIM115
np.savetxt("work/classes.txt", model.predict(X, verbose=0).argmax(1))
with h5py.File("work/epochs.h5") as file:
    stored = list(file)
with tf.io.gfile.GFile("work/result.txt", "w") as file:
    epochs = pickle.load(open("work/epochs.pickle", "rb"))  # noqa: SIM115
    file.write(repr([steps, settings["epochs seen"], epochs, listed, sorted(os.listdir("work/kept")), stored]))
