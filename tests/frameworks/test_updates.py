"""An optimizer's update that is traced once for each shape is the one that Keras traces for each variable."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

from rerail.frameworks import adapters, variables
from rerail.frameworks.replacement import replaced
from rerail.step.patches import updates

KINDS = ["Adadelta", "Adafactor", "Adagrad", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion", "RMSprop"]
OPTIONS = {"AdamW": {"amsgrad": True, "use_ema": True}, "RMSprop": {"centered": True, "momentum": 0.5}}


@pytest.mark.parametrize(
    ("package", "kind"), [*(("keras", kind) for kind in KINDS), *(("tf_keras", kind) for kind in ("AdamW", "RMSprop"))]
)
def test_each_variable_gets_its_own_update_and_slots(package, kind):
    keras = importlib.import_module(package)
    gradients = [tf.constant(gradient, "float32") for gradient in np.random.default_rng(0).normal(size=(4, 2, 3))]
    gradients.append(tf.ones(3))

    def trained(patched):
        weights = [tf.Variable(gradient + 1) for gradient in gradients]
        optimizer = getattr(keras.optimizers, kind)(0.1, **OPTIONS.get(kind, {}))
        optimizer.build(weights)

        def step():
            with replaced(updates.replacements(adapters.of(optimizer), compiled=False) if patched else ()):
                optimizer.apply_gradients(zip(map(tf.identity, gradients), weights, strict=True))

        traced = tf.function(step, autograph=False).get_concrete_function()
        traced(), traced()
        calls = [op for op in traced.graph.get_operations() if op.type == "StatefulPartitionedCall"]
        written = sum(variable.written for variable in variables.captured(traced))
        return (
            len(calls),
            written,
            np.concatenate([np.ravel(variable.numpy()) for variable in (*weights, *optimizer.variables)]),
        )

    (calls, written, found), (_, all_written, wanted) = trained(True), trained(False)
    assert (calls, written) == (2, all_written)
    np.testing.assert_allclose(found, wanted, rtol=1e-5)
