"""Handwritten digits. This is plain Keras, but for the line that calls `rerail.fit`."""

import argparse
from pathlib import Path

import keras
import numpy as np

import rerail

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=40)
args = parser.parse_args()

table = np.loadtxt(Path(__file__).with_name("digits.csv"), delimiter=",")
images, labels = table[:, :64].reshape(-1, 8, 8, 1) / 16, table[:, 64].astype("int32")

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(32, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(64, activation="relu"),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

rerail.fit(model, images[:1500], labels[:1500], batch_size=32, epochs=args.epochs, validation_split=0.1)

if rerail.rank() == 0:
    _, accuracy = model.evaluate(images[1500:], labels[1500:], verbose=0)
    print(f"test accuracy: {accuracy:.4f}")
