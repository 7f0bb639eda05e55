"""split.py [MODEL...]: what it costs to plan a step, and a worker's CPU time for its slices against the unsplit step's.

No network is involved. A worker with some of the slices gets stand-ins of the right shapes for the others' terms.
"""

import os
import statistics
import sys
import time

os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")

import keras
import numpy as np
import tensorflow as tf

from rerail import split
from rerail.frameworks import functions

SLICES = 4
REPEATS = 5
layers, random = keras.layers, np.random.default_rng(0)


def images(rows, *shape):
    return random.normal(size=(rows, *shape)).astype("float32"), random.integers(10, size=rows)


def cnn():
    blocks = [
        [layers.Conv2D(width, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPool2D()] for width in (32, 64)
    ]
    head = [layers.Flatten(), layers.Dropout(0.5), layers.Dense(10)]
    return keras.Sequential([keras.Input((28, 28, 1)), *blocks[0], *blocks[1], *head]), images(128, 28, 28, 1)


def transformer():
    words = keras.Input((32,), dtype="int32")
    states = layers.Embedding(1000, 128)(words)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 32, dropout=0.1)(states, states, use_causal_mask=True)
        states = layers.LayerNormalization()(states + attended)
        states = layers.LayerNormalization()(states + layers.Dense(128)(layers.Dense(512, "gelu")(states)))
    tokens = random.integers(1000, size=(64, 32), dtype="int32")
    return keras.Model(words, layers.Dense(1000)(states)), (tokens, np.roll(tokens, -1, 1))


def lstm():
    return keras.Sequential([keras.Input((40, 64)), layers.LSTM(128), layers.Dense(10)]), images(256, 40, 64)


def resnet():
    model = keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), classes=10, classifier_activation=None)
    return model, images(32, 64, 64, 3)


def stand_in(requests):
    """An exchange in which the other slices' terms are copies of this worker's, and which adds nothing up."""
    first = [next(iter(request.terms.values())) for request in requests]
    return [
        np.concatenate([term] * SLICES, request.layout) if isinstance(request.layout, int) else term
        for request, term in zip(requests, first, strict=True)
    ]


def timed(function):
    started = time.process_time()
    result = function()
    return result, time.process_time() - started


def make_step(step, shares, counts, exchange):
    computation = split.Computation(step, shares, counts)
    for stage in computation.rounds():
        computation.receive(stage, exchange(computation.requests(stage)))
    return computation.results()


def measure(make):
    model, batch = make()
    model.compile(keras.optimizers.SGD(1e-6), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    batch, each = tuple(map(tf.constant, batch)), len(batch[0]) // SLICES
    specs = tuple(tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in batch)
    whole, tracing = timed(lambda: tf.function(model.train_step, autograph=False).get_concrete_function(specs))
    step, planning = timed(lambda: split.SplitStep(split.plan(whole, SLICES)))
    shares = {number: tuple(part[number * each :][:each] for part in batch) for number in range(SLICES)}
    ways = {
        "unsplit": lambda: whole(batch),
        "one slice": lambda: make_step(step, {0: shares[0]}, [each] * SLICES, stand_in),
        "all slices": lambda: make_step(step, shares, [each] * SLICES, split.alone),
    }
    with functions.few_passes(compiled=False):
        firsts = [timed(way)[1] for way in ways.values()]
        turns = [[timed(way)[1] for way in ways.values()] for _ in range(REPEATS)]
    unsplit, one, every = map(statistics.median, zip(*turns, strict=True))
    print(
        f"| {make.__name__} | {len(whole.graph.get_operations())} | {tracing:.1f} s | {planning:.2f} s "
        f"| {firsts[0]:.1f} s, {firsts[1]:.1f} s | {len(step.plan.rounds)} | {unsplit * 1000:.0f} ms "
        f"| {one / unsplit:.2f} | {every / unsplit:.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    models = {make.__name__: make for make in (cnn, transformer, lstm, resnet)}
    print("| Model | Ops | Trace | Plan | First step: unsplit, one slice | Rounds | Unsplit step | 1 of 4 | 4 of 4 |")
    print("| --- " * 9 + "|")
    for name in sys.argv[1:] or models:
        measure(models[name])
