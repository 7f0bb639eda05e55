"""A step that is written for replicas, under rerail and under tf_keras's own `fit`, with the same strategy."""

import numpy as np
import tensorflow as tf
import tf_keras as keras
import witness

import rerail

BATCH = 12
X = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
strategy = tf.distribute.MultiWorkerMirroredStrategy()


class ForReplicas(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            outputs = self(data[0], training=True)
            loss = tf.nn.compute_average_loss(tf.reduce_sum((outputs - data[1]) ** 2, 1), global_batch_size=BATCH)
            loss += tf.nn.scale_regularization_loss(tf.add_n(self.losses))
        self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
        self.compiled_metrics.update_state(data[1], outputs)
        return {metric.name: metric.result() for metric in self.metrics}


def trained(fit):
    with strategy.scope():
        start = keras.initializers.RandomNormal(stddev=0.5, seed=1)
        hidden = keras.layers.Dense(5, "tanh", kernel_initializer=start, kernel_regularizer="l2")
        layers = [
            hidden,
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Dense(2, kernel_initializer=start),
        ]
        model = ForReplicas([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.SGD(0.05, momentum=0.5), metrics=["mae"])
    history = fit(model, tf.data.Dataset.from_tensor_slices((X, X[:, :2])).batch(BATCH), epochs=2, verbose=0).history
    return [*history["mae"], *np.concatenate([weight.ravel() for weight in model.get_weights()])]


witness.note("found", rerail=trained(rerail.fit), keras=trained(keras.Model.fit))
