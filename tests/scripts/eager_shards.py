"""An eager model, validated on each worker's own Dataset. Rank 1 is lost after the first validation."""

import keras
import numpy as np
import tensorflow as tf
import witness

import rerail

X = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
rows = tf.data.Dataset.from_tensor_slices((X, X.sum(1)))


def shard(context):
    return rows.shard(context.num_input_pipelines, context.input_pipeline_id).batch(2)


def strike(*_):
    if int(model.optimizer.iterations) == 9 and witness.rank() == 1:
        witness.die("rank 1")


model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse", run_eagerly=True)
hook = keras.callbacks.LambdaCallback(on_train_batch_end=strike)
history = rerail.fit(model, shard, validation_data=shard, epochs=2, verbose=0, callbacks=[hook]).history
witness.note("ends", losses=[history["val_loss"][-1], rerail.evaluate(model, shard, verbose=0)])
