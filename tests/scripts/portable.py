"""Programs for either Keras, each with several kinds of state."""

import tensorflow as tf
from kit import ARRAYS, BATCH, TOKENS, WEIGHTS, Tagger, X, Y, classifier, keras, layers, registry, rows, sgd

import rerail

PROGRAMS, program = registry()
WRITERS = (keras.callbacks.TensorBoard,)
STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()


@program(faithful=True)
def weights_regularizers_batch_norm_and_callbacks():
    dense = layers.Dense(5, kernel_regularizer="l2", activity_regularizer="l1")
    model = classifier(
        dense, layers.BatchNormalization(synchronized=True), weighted_metrics=["sparse_top_k_categorical_accuracy"]
    )
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5, min_delta=10),
        keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        keras.callbacks.TensorBoard(rerail.directory() / "board"),
    ]
    data = {"x": X[:34], "y": Y[:34], "sample_weight": WEIGHTS[:34], "validation_data": (X, Y)}
    return model, {**ARRAYS, **data, "callbacks": callbacks}


@program(faithful=True)
def a_masked_subclass_with_a_schedule_on_a_dataset():
    model, rate = Tagger(), keras.optimizers.schedules.CosineDecay(0.5, 18)
    model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, {"x": tf.data.Dataset.from_tensor_slices((TOKENS, TOKENS[:, ::-1])).batch(BATCH)}


@program(faithful=True)
def a_sequence_with_state_and_two_outputs():
    class Fading(keras.utils.Sequence):
        scale = 1.0

        def __len__(self):
            return 5

        def __getitem__(self, index):
            part = X[index * BATCH : (index + 1) * BATCH]
            return part * self.scale, {"a": part[:, :1], "b": part[:, 1:2]}

        def on_epoch_end(self):
            self.scale *= 0.5

    x = keras.Input((4,))
    model = keras.Model(x, {name: layers.Dense(1, name=name)(x) for name in "ab"})
    model.compile(
        sgd(use_ema=True, ema_momentum=0.5), {"a": "mse", "b": keras.losses.MeanAbsoluteError(reduction="sum")}
    )
    return model, {"x": Fading(), "shuffle": False}


@program(faithful=False)
def an_eager_step_that_applies_now_and_then():
    class Sometimes(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data) if int(calls.assign_add(1)) % 2 == 0 else self.test_step(data)

    calls = tf.Variable(0, trainable=False)
    return classifier(kind=Sometimes, optimizer=keras.optimizers.Adam(), run_eagerly=True), ARRAYS


@program(faithful=False)
def compiled_in_a_scope_again_for_fine_tuning():
    with STRATEGY.scope():
        model = classifier(metrics=[keras.metrics.SparseCategoricalAccuracy()])
    rerail.fit(model, **ARRAYS, verbose=0)
    with STRATEGY.scope():
        model.compile(keras.optimizers.Adam(), model.loss, metrics=[keras.metrics.SparseCategoricalAccuracy()])
    return model, {"x": rows().repeat().batch(BATCH), "steps_per_epoch": 6 if keras.__name__ == "keras" else 41 / 8}


@program(faithful=False)
def a_gan_with_two_optimizers():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.forger, self.critic, self.fooled = layers.Dense(4), layers.Dense(1), keras.metrics.Mean("fooled")
            family = keras.optimizers if keras.__name__ == "keras" else keras.optimizers.legacy
            self.optimizers = family.Adam(), sgd()

        def train_step(self, real):
            with tf.GradientTape(persistent=True) as tape:
                fooled = tf.reduce_mean(tf.nn.softplus(-self.critic(self.forger(tf.random.normal(tf.shape(real))))))
                losses = [fooled, tf.reduce_mean(tf.nn.softplus(-self.critic(real))) - fooled]
            for optimizer, part, loss in zip(self.optimizers, (self.forger, self.critic), losses, strict=True):
                optimizer.apply_gradients(
                    zip(tape.gradient(loss, part.trainable_weights), part.trainable_weights, strict=True)
                )
            self.fooled.update_state(fooled)
            return {"fooled": self.fooled.result()}

    model = Gan()
    model.compile()
    return model, {"x": X, "batch_size": BATCH}


@program(faithful=False)
def dropout_mixed_precision_and_a_shuffle():
    keras.mixed_precision.set_global_policy("mixed_float16")
    middle = layers.GaussianNoise(0.1), layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5)
    model = classifier(*middle, optimizer=keras.optimizers.Adam())
    keras.mixed_precision.set_global_policy("float32")
    return model, {"x": rows().shuffle(16).batch(BATCH).prefetch(2)}
