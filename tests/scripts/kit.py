"""Parts for the programs. Each takes at least 14 steps, and SGD, because Adam would hide a wrong scale."""

import importlib
import os

import numpy as np
import tensorflow as tf

keras = importlib.import_module(os.environ.get("KIT_KERAS", "keras"))  # or tf_keras
layers = keras.layers
ROWS, BATCH = 41, 8  # five whole batches, and one with a single row
_random = np.random.default_rng(0)
X = _random.normal(size=(ROWS, 4)).astype("float32")
Y = _random.integers(3, size=ROWS)
WEIGHTS = _random.uniform(0.2, 2, size=ROWS).astype("float32")
TOKENS = np.array([[(1 + (row + at) % 5) * (at <= row % 6) for at in range(6)] for row in range(ROWS)])
ARRAYS = {"x": X, "y": Y, "batch_size": BATCH, "shuffle": False}


def registry():
    """A dict of programs, and a decorator that adds one. A faithful program must match plain Keras."""
    programs = {}

    def program(*, faithful):
        def add(function):
            function.faithful = faithful
            programs[function.__name__] = function
            return function

        return add

    return programs, program


def sgd(**options):
    return keras.optimizers.SGD(0.05, momentum=0.5, **options)


def classifier(*middle, shape=(4,), dtype=None, optimizer=None, loss=None, kind=keras.Sequential, **options):
    model = kind([keras.Input(shape, dtype=dtype), *middle, layers.Dense(6, activation="tanh"), layers.Dense(3)])
    loss = loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer or sgd(), loss, **{"metrics": ["accuracy"], **options})
    return model


class Tagger(keras.Model):
    """For TOKENS, whose zeros are padding. Only its first call builds it."""

    def __init__(self):
        super().__init__()
        self.embed, self.tag = layers.Embedding(6, 4, mask_zero=True), layers.Dense(6, activation="softmax")

    def call(self, tokens):
        return self.tag(self.embed(tokens))


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))
