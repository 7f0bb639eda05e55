"""Cross-validation in the first free `runN`, with a generator that has no seed and a table that grows."""

import csv
import itertools
import time
from pathlib import Path

import keras
import numpy as np

folder = next(
    candidate for number in itertools.count(1) if not (candidate := Path("experiments", f"run{number}")).exists()
)
folder.mkdir(parents=True)
random = np.random.default_rng()
x = random.normal(size=(240, 6)).astype("float32")
y = x[:, :2].sum(1)
np.save(folder / "order.npy", order := random.permutation(len(x)))

slow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.04))
scores = []
for fold, held in enumerate(np.array_split(order, 5)):
    rest = np.setdiff1d(order, held)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    best = keras.callbacks.ModelCheckpoint(folder / "best.weights.h5", save_best_only=True, save_weights_only=True)
    model.fit(
        x[rest], y[rest], batch_size=12, epochs=2, validation_data=(x[held], y[held]), callbacks=[best, slow], verbose=0
    )
    model.load_weights(folder / "best.weights.h5")
    scores.append(model.evaluate(x[held], y[held], verbose=0)[0])
    with (folder / "scores.csv").open("a", newline="") as file:
        csv.writer(file).writerow([fold, scores[-1]])
(folder / "summary.txt").write_text(f"mean {np.mean(scores)}\n")
