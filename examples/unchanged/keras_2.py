"""Classify handwritten digits with Keras 2, which the package `tf_keras` provides."""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"

from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow import keras
from tensorflow.keras import layers

BATCH_SIZE, EPOCHS = 48, 10

tf.random.set_seed(9)
table = np.loadtxt(Path(__file__).resolve().parents[1] / "digits.csv", delimiter=",", dtype="float32")
images, targets = table[:, :64].reshape(-1, 8, 8, 1) / 16, keras.utils.to_categorical(table[:, 64], 10)
x_train, y_train, x_test, y_test = images[:1500], targets[:1500], images[1500:], targets[1500:]

model = keras.Sequential(
    [
        layers.Conv2D(16, 3, padding="same", use_bias=False, input_shape=(8, 8, 1)),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.25),
        layers.Dense(64, activation="relu", kernel_regularizer=keras.regularizers.l2(1e-4)),
        layers.Dropout(0.25),
        layers.Dense(10, activation="softmax"),
    ]
)
model.compile(
    optimizer=keras.optimizers.SGD(learning_rate=0.05, momentum=0.9, nesterov=True),
    loss="categorical_crossentropy",
    metrics=["accuracy"],
)
model.summary()

callbacks = [
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate if epoch < 4 else rate * 0.7),
    keras.callbacks.ModelCheckpoint("best.h5", monitor="val_accuracy", save_best_only=True, save_weights_only=True),
    keras.callbacks.CSVLogger("training.csv"),
    keras.callbacks.TerminateOnNaN(),
]
model.fit(x_train, y_train, batch_size=BATCH_SIZE, epochs=EPOCHS, validation_split=0.1, callbacks=callbacks)

model.load_weights("best.h5")
model.save("digits_model")
_, accuracy = model.evaluate(x_test, y_test, verbose=0)
print(f"Test accuracy: {accuracy:.3f}")
