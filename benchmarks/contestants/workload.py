"""The workload that every contestant trains: a small CNN on Fashion-MNIST, in global batches of 128.

OUT is the trial's folder, DATA holds the data set, and STEPS and WIDTH size the run. The peers get the hand-written
code that they need to resume exactly: a data position, and a Dropout whose generator is checkpointed.
"""

import functools
import gzip
import hashlib
import os
import posix
import time

import numpy as np
import tensorflow as tf

STEPS, WIDTH = int(os.environ.get("STEPS", 900)), int(os.environ.get("WIDTH", 64))
EVERY, BATCH = 100, 128


def dataset(rank=0, workers=1, start=0):
    """This worker's share of each global batch, from step `start` on."""

    def read(name, offset):
        with gzip.open(f"{os.environ['DATA']}/train-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=offset)

    x = tf.constant(read("images-idx3", 16).reshape(-1, 28, 28, 1))
    y = tf.constant(read("labels-idx1", 8).astype("int32"))
    random = np.random.default_rng(0)
    order = np.concatenate([random.permutation(len(y)) for _ in range(STEPS * BATCH // len(y) + 1)])
    order = order[: STEPS * BATCH].reshape(STEPS, workers, -1)[start:, rank]
    batches = tf.data.Dataset.from_tensor_slices(order).repeat()  # endless, which spares the peers an all-reduce
    return batches.map(lambda rows: (tf.cast(tf.gather(x, rows), "float32") / 255, tf.gather(y, rows))).prefetch(2)


def shard(context, start=0):
    return dataset(context.input_pipeline_id, context.num_input_pipelines, start)


def distributed_dataset(strategy, start):
    return strategy.distribute_datasets_from_function(lambda context: shard(context, start))


def build(keras):
    """The compiled model, for Keras 3 or for tf_keras."""
    layers = keras.layers

    class CheckpointedDropout(layers.Layer):
        def __init__(self, rate):
            super().__init__()
            self.rate, self.rng = rate, tf.random.Generator.from_seed(0)

        def call(self, x, training=False):
            return tf.where(self.rng.uniform(tf.shape(x)) >= self.rate, x / (1 - self.rate), 0.0) if training else x

    dropout = layers.Dropout if keras.__name__ == "keras" else CheckpointedDropout
    keras.utils.set_random_seed(0)
    features = [layers.Conv2D(16, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D(), layers.Flatten()]
    head = [layers.Dense(WIDTH, activation="relu"), dropout(0.3), layers.Dense(10)]
    model = keras.Sequential([keras.Input((28, 28, 1)), *features, *head])
    model.compile(keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    return model


def rank_under_rerail():
    """For the logs alone. After `rerail.rank()` no worker could stand in for another."""
    from rerail.session import identity

    return identity.current().rank


def now():
    """The real time. rerail gives a script's `time.time()` one value on all ranks."""
    return time.clock_gettime(time.CLOCK_REALTIME)


def appender(name):
    """Through `posix`, so that rerail does not take it for one of the script's files, which rank 0 writes for all."""
    file = posix.open(f"{os.environ['OUT']}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    return lambda line: posix.write(file, f"{line}\n".encode())


def write_digest(model, rank):
    if rank == 0:
        appender("digest")(hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest())


def logger(name):
    """Returns log(step), which appends "time step pid birth". The birth tells a rank's processes apart."""
    append, birth = appender(name), now()
    return lambda step: append(f"{now()} {step} {os.getpid()} {birth}")


def step_logger(rank):
    """It calls `rank` only when it first logs."""
    opened = functools.cache(lambda: logger(f"steps{rank()}"))
    return lambda what: opened()(what)


def fit_arguments(keras, rank, callbacks=()):
    """In "epochs" of EVERY steps, with each step logged before other callbacks see it. `rank` may be a function."""
    log = step_logger(rank if callable(rank) else lambda: rank)

    class Log(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.done = epoch * EVERY

        def on_train_batch_end(self, batch, logs=None):
            log(self.done + batch + 1)

    return {"epochs": STEPS // EVERY, "steps_per_epoch": EVERY, "shuffle": False, "callbacks": [Log(), *callbacks]}
