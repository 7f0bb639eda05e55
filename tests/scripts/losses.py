"""Models and losses whose mathematics a split between workers could change."""

import keras
import tensorflow as tf
from kit import ARRAYS, BATCH, TOKENS, WEIGHTS, Tagger, X, Y, classifier, layers, registry, sgd

PROGRAMS, program = registry()
WRITERS = ()


@program(faithful=True)
def synchronized_batch_norm_and_regularizers():
    normalize = layers.Normalization()
    normalize.adapt(X)
    dense = layers.Dense(5, kernel_regularizer="l2", activity_regularizer="l1")
    model = classifier(normalize, dense, layers.BatchNormalization(synchronized=True))
    return model, {**ARRAYS, "x": X[:34], "y": Y[:34], "validation_data": (X, Y)}


@program(faithful=True)
def three_outputs_with_three_reductions():
    x = keras.Input((4,))
    model = keras.Model(x, [layers.Dense(1, name=name)(x) for name in "abc"])
    losses = [
        keras.losses.MeanSquaredError(reduction=reduction) for reduction in ("sum", "mean_with_sample_weight", "mean")
    ]
    model.compile(keras.optimizers.SGD(0.01), losses, loss_weights=[0.5, 1, 2])
    targets = [X[:40, :1], X[:40, 1:2], X[:40, 2:3]]
    return model, {**ARRAYS, "x": X[:40], "y": targets, "sample_weight": [WEIGHTS[:40]] * 3}


@program(faithful=True)
def masked_embeddings_in_an_unbuilt_subclass():
    model = Tagger()
    model.compile(sgd(), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, {**ARRAYS, "x": TOKENS, "y": TOKENS[:, ::-1]}


@program(faithful=True)
def an_autoencoder_that_takes_its_own_mean():
    class Autoencoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encode, self.decode, self.error = layers.Dense(2), layers.Dense(4), keras.metrics.Mean("error")

        def train_step(self, x):
            with tf.GradientTape() as tape:
                code = self.encode(x)
                loss = tf.reduce_mean(tf.square(self.decode(code) - x)) + 0.1 * tf.reduce_mean(tf.square(code))
            self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            self.error.update_state(loss, sample_weight=tf.shape(x)[0])
            return {"error": self.error.result()}

    model = Autoencoder()
    model.compile(sgd())
    return model, {**ARRAYS, "y": None}


@program(faithful=True)
def a_step_scaled_by_the_global_batch_size():
    class Scaled(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            each = keras.losses.sparse_categorical_crossentropy(y, y_pred, from_logits=True)
            return tf.nn.compute_average_loss(each, global_batch_size=BATCH) + tf.nn.compute_average_loss(each)

    return classifier(kind=Scaled), ARRAYS
