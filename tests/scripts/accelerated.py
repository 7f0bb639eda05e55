"""Half precision and XLA, each beside plain Keras. The last stage is killed once, and made again without a kill."""

import hashlib

import numpy as np
import witness
from kit import keras, layers
from tensorflow.python.eager import context

import rerail

random = np.random.default_rng(0)
X, Y = random.normal(size=(3200, 16)).astype("float32"), random.integers(5, size=3200)


def classifier(policy, optimizer, **options):
    keras.utils.set_random_seed(1)
    keras.config.set_dtype_policy(policy)
    hidden = [layers.Dense(16, "tanh", kernel_regularizer="l2" if number else None) for number in range(3)]
    model = keras.Sequential([keras.Input((16,)), *hidden, layers.Dense(5)])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def flat(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def skipped_steps(fit):
    """The scale sweeps the range in which gradients begin to overflow. The weights stay, so the runs cannot drift."""
    model, skipped = classifier("mixed_float16", keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.0))), []
    model.optimizer.build(model.trainable_variables)
    scale = model.optimizer.dynamic_scale

    def note(batch, logs):
        if scale.numpy() < 0.9 * 2 ** (17 + batch / 25):
            skipped.append(batch)

    sweep = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: scale.assign(2 ** (17 + batch / 25)), on_train_batch_end=note
    )
    fit(model, X, Y, shuffle=False, verbose=0, callbacks=[sweep])
    return skipped


def change(fit, policy, optimizer, callbacks=(), **options):
    before = flat(model := classifier(policy, optimizer, **options))
    fit(model, X[:384], Y[:384], shuffle=False, verbose=0, callbacks=list(callbacks))
    return flat(model) - before


def distance(one, other):
    return float(np.linalg.norm(one - other) / np.linalg.norm(other))


class Watching(keras.callbacks.Callback):
    """Notes the ops of the first step, as TensorFlow ran them."""

    def on_train_batch_begin(self, batch, logs=None):
        if batch == 0:
            context.enable_run_metadata()

    def on_train_batch_end(self, batch, logs=None):
        if batch == 0:
            graphs = [
                graph for each in context.export_run_metadata().function_graphs for graph in each.partition_graphs
            ]
            context.disable_run_metadata()
            nodes = [node for graph in graphs for node in graph.node]
            rewritten = [
                node.name for node in nodes if "ArithmeticOptimizer" in node.name or "ConstantFolding" in node.name
            ]
            witness.note(
                "ops", compiled=self.model.jit_compile, ops=sorted({node.op for node in nodes}), rewritten=rewritten
            )


class Dying(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        witness.note("steps", batch=batch)
        if rerail.rank() == 1 and batch == 8:
            witness.die("compiled")


def compiled(fit, *callbacks):
    return change(fit, "float32", keras.optimizers.Adam(epsilon=1e-3), callbacks, jit_compile=True)


killed, calm = compiled(rerail.fit, Dying()), compiled(rerail.fit, Watching())
digests = [hashlib.sha256(weight.tobytes()).hexdigest() for weight in (killed, calm)]
skipped, brief = skipped_steps(rerail.fit), change(rerail.fit, "mixed_bfloat16", "sgd", [Watching()])
witness.note("digests", digests=digests)
if rerail.rank() == 0:
    witness.note(
        "xla", distance=distance(calm, change(keras.Model.fit, "float32", keras.optimizers.Adam(epsilon=1e-3)))
    )
if rerail.rank() == 1:
    witness.note("float16", skipped=skipped, plain=skipped_steps(keras.Model.fit))
if rerail.rank() == 2:
    witness.note("bfloat16", distance=distance(brief, change(keras.Model.fit, "mixed_bfloat16", "sgd")))
