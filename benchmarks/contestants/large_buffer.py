"""Two minutes of training from a shuffle buffer of 60,000 images."""

import time

import keras
import numpy as np
import tensorflow as tf

import rerail

images = np.random.default_rng(0).integers(256, size=(60_000, 784), dtype="uint8")
data = tf.data.Dataset.from_tensor_slices((images, np.zeros(len(images)))).repeat().shuffle(len(images)).batch(128)
model = keras.Sequential([keras.Input((784,)), keras.layers.Rescaling(1 / 255), keras.layers.Dense(1)])
model.compile("sgd", "mse")
pace = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.05))
rerail.fit(model, data, steps_per_epoch=2200, verbose=0, callbacks=[pace])
