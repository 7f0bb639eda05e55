"""A layer that writes a summary of its rows, with a TensorBoard callback that records each step."""

import tensorflow as tf
from kit import ARRAYS, classifier, keras, layers

import rerail


class Watching(layers.Layer):
    def call(self, rows):
        tf.summary.scalar("largest", tf.reduce_max(rows), step=model.optimizer.iterations if model else 0)
        return rows


model = None
model = classifier(Watching())
rerail.fit(model, **ARRAYS, verbose=0, callbacks=[keras.callbacks.TensorBoard(rerail.directory(), update_freq=1)])
