"""Steps that are wrong if each rank simply runs them on its own rows. Each is compared with plain Keras."""

import numpy as np
import tensorflow as tf
import witness
from kit import ARRAYS, TOKENS, X, Y, classifier, keras, layers, sgd

import rerail

PROGRAMS = {}
TARGETS = {**ARRAYS, "y": (X[:, :3] > 0).astype("float32")}


def program(function):
    PROGRAMS[function.__name__] = function


def stepping(train_step):
    return classifier(kind=type("Custom", (keras.Sequential,), {"train_step": train_step}), metrics=None)


def gradients_of(model, data):
    with tf.GradientTape() as tape:
        loss = model.compute_loss(y=data[1], y_pred=model(data[0], training=True))
    return tape.gradient(loss, model.trainable_variables)


def apply(model, gradients):
    model.optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return {"one": tf.constant(1.0)}  # Keras 3.10 needs a log


@program
def clipping_by_hand():
    return stepping(lambda self, data: apply(self, tf.clip_by_global_norm(gradients_of(self, data), 0.1)[0])), ARRAYS


@program
def clipping_the_gradients_of_a_graph():
    def train_step(self, data):
        weights = [
            variable if isinstance(variable, tf.Variable) else variable.value for variable in self.trainable_variables
        ]
        gradients = tf.gradients(self.compute_loss(y=data[1], y_pred=self(data[0])), weights)
        return apply(self, tf.clip_by_global_norm(gradients, 0.1)[0])

    return stepping(train_step), ARRAYS


@program
def sharpness_aware_minimization():
    def train_step(self, data):
        ascent = gradients_of(self, data)
        shifts = [0.3 * gradient / tf.linalg.global_norm(ascent) for gradient in ascent]
        for variable, shift in zip(self.trainable_variables, shifts, strict=True):
            variable.assign_add(shift)
        gradients = gradients_of(self, data)
        for variable, shift in zip(self.trainable_variables, shifts, strict=True):
            variable.assign_sub(shift)
        return apply(self, gradients)

    return stepping(train_step), ARRAYS


@program
def a_penalty_on_the_gradient_of_the_weights():
    def train_step(self, data):
        with tf.GradientTape() as outer:
            penalty = tf.add_n([tf.reduce_sum(gradient * gradient) for gradient in gradients_of(self, data)])
        return apply(self, outer.gradient(penalty, self.trainable_variables))

    return stepping(train_step), ARRAYS


@program
def gradients_clipped_row_by_row():
    def train_step(self, data):
        def of_row(row):
            return tf.clip_by_global_norm(gradients_of(self, [tensor[None] for tensor in row]), 0.1)[0]

        rows = tf.map_fn(of_row, data, fn_output_signature=[tf.float32] * len(self.trainable_variables))
        return apply(self, [tf.reduce_mean(gradient, 0) for gradient in rows])

    model = stepping(train_step)
    model.compute_loss(y=tf.constant(Y), y_pred=model(X))
    return model, ARRAYS


@program
def accumulation_under_a_python_if_in_a_tf_function():
    @tf.function
    def train_step(self, data):
        for total, gradient in zip(totals, gradients_of(self, data), strict=True):
            total.assign_add(gradient)
        if count.assign_add(1) % 2 == 0:
            apply(self, [accumulator.read_value() for accumulator in totals])
            for total in totals:
                total.assign(0 * total)
        return {"one": tf.constant(1.0)}

    model = stepping(train_step)
    model.optimizer.build(model.trainable_variables)
    count, totals = tf.Variable(0), [tf.Variable(tf.zeros(weight.shape), trainable=False) for weight in model.weights]
    return model, ARRAYS


@program
def dice():
    def by_hand(wanted, found):
        return 1 - 2 * tf.reduce_sum(wanted * found) / tf.reduce_sum(wanted + found)

    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "sigmoid")])
    model.compile(sgd(), keras.losses.Dice() if hasattr(keras.losses, "Dice") else by_hand)
    return model, {**TARGETS, "validation_data": (X, TARGETS["y"])}


@program
def a_contrastive_loss():
    def loss(labels, outputs):
        alike = tf.cast(tf.reshape(labels, [-1, 1]) == tf.reshape(labels, [1, -1]), "float32")
        return -tf.reduce_mean(alike * tf.nn.log_softmax(outputs @ tf.transpose(outputs)), 1)

    return classifier(loss=loss, metrics=None), {**ARRAYS, "sample_weight": np.abs(X[:, 0])}


@program
def a_loss_that_masks_missing_labels():
    def loss(labels, outputs):
        return tf.reduce_mean(tf.boolean_mask(labels - outputs, labels != -9) ** 2)

    labels = np.where(X[:, :3] > 0.3, -9, X[:, 1:]).astype("float32")
    return classifier(loss=loss, metrics=None), {**ARRAYS, "x": X[:40], "y": labels[:40]}


@program
def a_loss_that_is_summed_by_hand():
    class Summed(keras.losses.MeanSquaredError):
        def call(self, y_true, y_pred):
            return 0.1 * tf.reduce_sum(super().call(y_true, y_pred))

    return classifier(loss=Summed(), metrics=None), TARGETS


@program
def synchronized_batch_norm_under_a_mask():
    middle = layers.Embedding(6, 4, mask_zero=True), layers.BatchNormalization(synchronized=True)
    model = classifier(*middle, layers.GlobalAveragePooling1D(), shape=(6,), dtype="int32")
    return model, {**ARRAYS, "x": TOKENS}


@program
def spectral_normalization_on_a_rank_without_rows():
    eagerly = keras.__name__ == "tf_keras"  # its early versions cannot trace this layer
    return classifier(layers.SpectralNormalization(layers.Dense(5)), run_eagerly=eagerly), ARRAYS


@program
def a_subclass_that_preprocesses_in_fit():
    class Scaling(keras.Sequential):
        def fit(self, features, labels, **options):
            return super().fit(features / 255, labels, **options)

    return classifier(kind=Scaling), {**ARRAYS, "x": X * 255}


@program
def a_subclass_that_preprocesses_in_evaluate():
    class Scaling(keras.Sequential):
        def evaluate(self, x, y, _use_cached_eval_dataset=False, **options):
            return super().evaluate(x / 255, y, **options)

    return classifier(kind=Scaling), {**ARRAYS, "validation_data": (X * 255, Y)}


@program
def a_subclass_whose_evaluate_adds_a_log():
    class Adding(keras.Sequential):
        def evaluate(self, x, **options):
            logs = super().evaluate(0 * x, **options)  # Keras ignores these rows while it validates
            return {**logs, "perplexity": float(np.exp(logs["loss"]))}

    return classifier(kind=Adding), {**ARRAYS, "validation_split": 0.25}


@program
def metrics_that_are_no_means():
    class Kept(keras.metrics.Metric):
        def __init__(self, name, update):
            super().__init__(name=name)
            self.value, self.update = self.add_weight(name="value", shape=(), initializer="zeros"), update

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.value.assign(self.update(tf.convert_to_tensor(self.value), y_pred))

        def result(self):
            return tf.convert_to_tensor(self.value)

    def spread(_, outputs):
        return tf.math.reduce_std(outputs)

    metrics = [
        Kept("largest", lambda kept, outputs: tf.maximum(kept, tf.reduce_max(outputs))),
        Kept("smoothed", lambda kept, outputs: 0.9 * kept + tf.reduce_mean(outputs)),
        Kept("total", lambda kept, outputs: kept + tf.reduce_sum(outputs)),
        spread,
    ]
    return classifier(metrics=metrics), {**ARRAYS, "validation_data": (X, Y)}


@program
def added_losses_that_are_no_means():
    class Penalty(layers.Layer):
        def call(self, rows):
            self.add_loss(0.01 * tf.reduce_sum(rows * rows))
            self.add_loss(tf.reduce_sum(tf.square(tf.reduce_mean(rows, 0) - 0.5)))
            self.add_loss(tf.reduce_mean(tf.abs(rows)))
            return rows

    return classifier(layers.Dense(5), Penalty()), ARRAYS


@program
def what_callbacks_see():
    class Watching(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.seen = {}

        def on_train_batch_end(self, batch, logs=None):
            self.seen |= {f"{name} {batch}": float(value) for name, value in logs.items()}
            self.seen[f"result {batch}"] = float(hits.result())
            if batch == 2:
                self.seen["evaluated"] = self.model.evaluate(X, TARGETS["y"], verbose=0)[0]

        def on_epoch_end(self, epoch, logs=None):
            logs |= self.seen

    class Hits(keras.metrics.TruePositives):
        def doubled(self):
            return 2 * tf.reduce_sum(self.variables[0])

        def result(self):
            return self.doubled()

    model, hits = keras.Sequential([keras.Input((4,)), layers.Dense(3, "sigmoid")]), Hits(name="hits")
    model.compile(sgd(), "binary_crossentropy", metrics=[hits, keras.metrics.AUC(name="area")])
    return model, {**TARGETS, "callbacks": [Watching()]}


@program
def a_step_that_runs_eagerly():
    class Looking(layers.Layer):
        def call(self, rows):
            return rows * 2 if tf.executing_eagerly() and np.isfinite(rows.numpy()).all() else rows

    return classifier(Looking(), optimizer=sgd(global_clipnorm=0.1), run_eagerly=True), {
        **ARRAYS,
        "validation_data": (X, Y),
    }


@program
def a_custom_gradient_that_clips():
    @tf.custom_gradient
    def clipping(rows):
        return rows, lambda upstream: tf.clip_by_value(upstream, -0.02, 0.02)

    return classifier(layers.Dense(4), layers.Lambda(clipping, output_shape=(4,))), ARRAYS


@program
def recomputed_gradients():
    class Recomputing(layers.Dense):
        def call(self, rows):
            return tf.recompute_grad(super().call)(rows)

    return classifier(Recomputing(4)), ARRAYS


class WordsAndPositions(layers.Layer):
    def __init__(self, in_every_way):
        super().__init__()
        self.in_every_way = in_every_way
        self.words, self.positions = layers.Embedding(6, 3), layers.Embedding(6, 3)

    def call(self, tokens):
        positions = self.positions(places := tf.range(tf.shape(tokens)[1]))
        if self.in_every_way:
            positions += tf.reduce_mean(self.positions(abs(places[:, None] - places)), 0)
            positions *= self.positions(tf.broadcast_to(places, tf.shape(tokens))) + self.positions(tokens) + 1
        return tf.reduce_mean(tf.tanh(self.words(tokens) + positions), 1) + self.words(tokens[:, 0])


def tagger(**options):
    """Clipping, and RMSprop's squares, see each row of a sparse gradient before those of equal ids are added up."""
    optimizer = keras.optimizers.RMSprop(0.01, epsilon=1e-3, clipnorm=0.05)
    return classifier(WordsAndPositions(not options), shape=(6,), dtype="int32", optimizer=optimizer, **options)


@program
def sparse_gradients():
    return tagger(), {**ARRAYS, "x": TOKENS}


@program
def sparse_gradients_of_an_eager_step():
    return tagger(run_eagerly=True), {**ARRAYS, "x": TOKENS[:9], "y": Y[:9]}


class Centre(layers.Layer):
    def build(self, shape):
        self.centre = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False, name="centre")

    def call(self, rows):
        self.centre.assign(tf.reduce_max(rows, 0) - self.centre / 2)
        return rows - self.centre


@program
def batch_norm_dropout_and_a_weight_that_is_set_from_the_rows():
    dropout = [layers.Dropout(0.3), layers.GaussianNoise(0.1)] if keras.__name__ == "keras" else []
    model = classifier(Centre(), layers.Dense(5), layers.BatchNormalization(momentum=0.5), *dropout)
    return model, {**ARRAYS, "validation_data": (X, Y)}


@program
def a_loss_for_each_row_that_the_model_sums_and_a_log_that_is_a_maximum():
    class Summing(keras.Sequential):
        def compute_loss(self, x, y, y_pred, *_, **__):
            each = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction="none")(y, y_pred)
            return 0.1 * tf.reduce_sum(each)

        def train_step(self, data):
            return {**super().train_step(data), "largest": tf.reduce_max(data[0])}

    return classifier(kind=Summing), ARRAYS


@program
def a_stateful_rnn_and_a_hard_coded_batch_size():
    model = keras.Sequential([keras.Input((4,), batch_size=8)])
    model.add(layers.Lambda(lambda rows: tf.reshape(rows, (8, 2, 2))))
    model.add(layers.GRU(3, stateful=True))
    model.compile(sgd(), "mse")
    return model, {**ARRAYS, "x": X[:40], "y": TARGETS["y"][:40]}


@program
def batch_norm_in_a_branch_and_python_on_the_rows():
    class Branching(layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization()

        def build(self, shape):
            self.norm.build(shape)

        def call(self, rows, training=False):
            ranks = tf.ensure_shape(
                tf.numpy_function(lambda values: values.argsort(0).astype("f"), [rows], "float32"), rows.shape
            )
            return tf.cond(rows[0, 0] > 0, lambda: self.norm(rows, training=training), lambda: rows) + ranks / 8

    return classifier(Branching()), ARRAYS


@program
def a_callback_that_freezes_a_layer_and_later_compiles_again():
    class Changing(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.layers[0].trainable = False

        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                self.model.layers[0].trainable = True
                self.model.compile(keras.optimizers.SGD(0.1, momentum=0.9), self.model.loss, metrics=["accuracy"])
                self.model.make_train_function()

        def on_train_batch_end(self, batch, logs):
            if not keras.__version__.startswith("3.4."):  # which lets it through to the epoch's logs
                logs["of_the_batch_alone"] = 1.0

    return classifier(), {**ARRAYS, "callbacks": [Changing()], "validation_data": (X, Y)}


def trained(name, fit):
    keras.utils.set_random_seed(1)
    model, arguments = PROGRAMS[name]()
    history = fit(model, arguments.get("x"), arguments.get("y"), verbose=0, epochs=2, **rest(arguments)).history
    return np.concatenate([weight.ravel() for weight in model.get_weights()]), history


def rest(arguments):
    return {name: value for name, value in arguments.items() if name not in ("x", "y")}


for number, name in enumerate(PROGRAMS):
    weights, history = trained(name, rerail.fit)
    witness.note("histories", program=name, history=history)
    if rerail.rank() == number % rerail.num_workers():
        wanted, plain = trained(name, lambda model, *data, **options: model.fit(*data, **options))
        witness.note(
            "plain", program=name, difference=float(np.abs(wanted - weights).max()), histories=[history, plain]
        )
witness.note("vocabulary", words=list({f"word {number}" for number in range(20)}))
