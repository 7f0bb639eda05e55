"""Two callbacks count in lookup tables, one on rank 0 alone, which dies. An argument is taken as Keras's version."""

import sys

import keras
import numpy as np
import tensorflow as tf
import witness

import rerail

keras.__version__ = sys.argv[1] if sys.argv[1:] else keras.__version__
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
KEY = tf.constant("steps")


def counting(kind, amount, *arguments):
    class Counting(kind):
        def on_train_batch_end(self, batch, logs=None):
            self.table.insert(KEY, self.table.lookup(KEY) + amount)
            if batch == 12 and rerail.rank() == 0 and witness.first_time("waited"):
                witness.wait_for_understudy()
                witness.die("rank 0")

    callback = Counting(*arguments)
    callback.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
    return callback


callbacks = [counting(keras.callbacks.CSVLogger, 1, witness.FILES / "log.csv"), counting(keras.callbacks.Callback, 100)]
rerail.fit(model, np.ones((80, 2)), np.ones(80), batch_size=4, callbacks=callbacks, verbose=0)
witness.note("counts", counts=[int(callback.table.lookup(KEY)) for callback in callbacks])
