"""With this, the release 1972f30 wrote `run/` on two workers, until it was killed, and `result.json` undisturbed."""

import json
import os
import signal
import sys

import keras
import numpy as np

import rerail

x = np.random.default_rng(0).normal(size=(24, 2)).astype("float32")
y = x.sum(1)
layers = keras.layers
hidden = [layers.Dense(2, use_bias=False), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.2)]
model = keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
first = rerail.fit(model, x, y, batch_size=6, verbose=0)


class Growing(keras.utils.PyDataset):
    scale = 1.0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.scale * x[4 * index :][:4], y[4 * index :][:4]

    def on_epoch_end(self):
        self.scale *= 1.1


def step(batch, logs):
    if sys.argv[1:] == ["kill"] and int(model.optimizer.iterations) == 15:
        os.kill(os.getpid(), signal.SIGKILL)


hooks = [
    keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9),
    keras.callbacks.LambdaCallback(on_train_batch_end=step),
]
second = rerail.fit(model, Growing(), epochs=4, verbose=0, validation_data=(x, y), callbacks=hooks)
if rerail.rank() == 0:
    numbers = [*first.history["loss"], *second.history["loss"], *second.history["val_mae"]]
    numbers += [float(number) for it in model.get_weights() for number in it.flat]
    (rerail.directory() / "result.json").write_text(json.dumps(numbers))
