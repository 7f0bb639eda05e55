"""A CNN on Fashion-MNIST, fed by tf.data."""

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import rerail

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist
BATCH = 128


def load():
    if not DEBIAN.is_dir():
        with rerail.rank_zero_first():
            return keras.datasets.fashion_mnist.load_data()

    def read(name, header):
        return np.frombuffer(gzip.decompress((DEBIAN / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    return [
        (read(f"{part}-images-idx3", 16).reshape(-1, 28, 28), read(f"{part}-labels-idx1", 8))
        for part in ("train", "t10k")
    ]


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

(images, labels), test = load()
data = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(4096).batch(BATCH).prefetch(2)

model = keras.Sequential(
    [
        keras.Input((28, 28)),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Reshape((28, 28, 1)),
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPool2D(),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.MaxPool2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(128, use_bias=False),
        keras.layers.BatchNormalization(),
        keras.layers.ReLU(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
schedule = keras.optimizers.schedules.CosineDecay(3e-3, args.epochs * len(data))
model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy", metrics=["accuracy"])

rerail.fit(model, data, epochs=args.epochs)

_, accuracy = rerail.evaluate(model, *test, batch_size=500, verbose=0)
if rerail.rank() == 0:
    print(f"test accuracy: {accuracy:.4f}")
