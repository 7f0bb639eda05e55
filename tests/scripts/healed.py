"""Usage: healed.py STAGE,... EPOCHS [FAULT...]. Stages with every kind of input and step, and faults at chosen places.

A fault is STAGE:HOOK:COUNT:RANKS[:SIGNAL]. Those ranks get the signal in the stage's COUNT-th call of that hook.
"""

import os
import signal
import sys
import time

import keras
import numpy as np
import tensorflow as tf
import witness

import rerail

stages, epochs, faults = sys.argv[1].split(","), int(sys.argv[2]), [fault.split(":") for fault in sys.argv[3:]]
layers = keras.layers
ROWS, BATCH = 242, 24  # eleven batches, of which the last has two rows
random = np.random.default_rng(0)
X, Y = random.normal(size=(ROWS, 8)).astype("float32"), random.integers(3, size=ROWS)
rows = tf.data.Dataset.from_tensor_slices((X, Y))


def strike(stage, hook, count):
    for fault in faults:
        due = fault[:3] == [stage, hook, str(count)] and str(witness.rank()) in fault[3].split("+")
        if due and witness.first_time(f"{'-'.join(fault)}-{witness.rank()}"):
            witness.wait_for_understudy()
            witness.note("faults", fault=":".join(fault))
            os.kill(os.getpid(), signal.Signals[f"SIG{(fault[4:] or ['KILL'])[0]}"])


class Counting(keras.callbacks.Callback):
    """Its counts, and its draws, are state that a newcomer must get. It moves the learning rate."""

    def __init__(self, stage):
        self.stage, self.counts, self.own = stage, {}, np.zeros(2000)

    def count(self, hook):
        self.counts[hook] = self.counts.get(hook, 0) + 1
        strike(self.stage, hook, self.counts[hook])

    def on_train_batch_end(self, batch, logs=None):
        self.own[batch] += np.random.uniform()
        self.count("step")
        time.sleep(float(os.environ.get("STEP_SECONDS", "0")))

    def on_test_batch_end(self, batch, logs=None):
        self.count("validation")

    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate.assign(self.model.optimizer.learning_rate * 0.99)
        self.count("epoch")


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(ROWS)

    def __len__(self):
        return 11

    def __getitem__(self, index):
        chosen = self.order[index * BATCH :][:BATCH]
        return X[chosen] + np.random.normal(0, 0.1, (len(chosen), 8)).astype("float32"), Y[chosen]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Twice(keras.Sequential):
    """Its second exchange follows its first update, as a GAN's does."""

    def train_step(self, data):
        super().train_step(data)
        return super().train_step(data)


def generated():
    draws = np.random.default_rng(1)
    while True:
        chosen = draws.integers(ROWS, size=BATCH)
        yield X[chosen], Y[chosen]


def shard(context):
    return rows.shard(context.num_input_pipelines, context.input_pipeline_id).shuffle(50).batch(8)


def classifier(kind=keras.Sequential, first=(), **options):
    middle = layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.3)
    model = kind([keras.Input((8,)), *first, *middle, layers.Dense(3)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.01), loss, metrics=["accuracy"], **options)
    return model


def scoped():
    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        return classifier()


noisy = rows.shuffle(100).map(lambda x, y: (x + tf.random.normal([8], stddev=0.1), y)).batch(BATCH).prefetch(2)
mixed = rows.shuffle(100).batch(BATCH).map(lambda x, y: (0.9 * x + 0.1 * tf.reverse(x, [0]), y))
arrays = {"x": X, "y": Y, "batch_size": BATCH}
STAGES = {
    "rows": lambda: (classifier(), {"x": noisy}),
    "turns": lambda: (classifier(steps_per_execution=3), {"x": mixed}),
    "sequence": lambda: (classifier(Twice), {"x": Batches()}),
    "shards": lambda: (scoped(), {"x": shard}),
    "generator": lambda: (classifier(run_eagerly=True), {"x": generated(), "steps_per_epoch": 4}),
    "sparse": lambda: (
        classifier(first=[layers.Embedding(50, 2), layers.Flatten()]),
        {**arrays, "x": (X * 10 % 50).round() % 50},
    ),
}

while witness.SESSION > 1 and witness.exists("no-newcomer"):
    time.sleep(0.1)
results = {}
for stage in stages:
    strike(stage, "script", 1)
    model, data = STAGES[stage]()
    held = X[:60] if stage != "sparse" else data["x"][:60]
    callbacks = [
        keras.callbacks.CSVLogger(witness.FILES / f"{stage}.csv"),
        counting := Counting(stage),
        keras.callbacks.ModelCheckpoint(
            witness.FILES / f"{stage}.weights.h5", save_best_only=True, save_weights_only=True
        ),
        keras.callbacks.EarlyStopping(patience=epochs, restore_best_weights=True),
    ]
    validation = tf.data.Dataset.from_tensor_slices((held, Y[:60])).map(lambda x, y: (x + 0, y)).batch(20)
    history = rerail.fit(model, **data, epochs=epochs, validation_data=validation, callbacks=callbacks, verbose=0)
    weights = [weight.tobytes().hex() for weight in model.get_weights()]
    results[stage] = [history.history, rerail.evaluate(model, held, Y[:60], verbose=0), counting.own.sum(), weights]
witness.note(f"end-{witness.rank()}", results=results)
