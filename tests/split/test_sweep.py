"""Each layer, loss and metric of both lines of Keras trains in slices as it does whole, and its work is divided."""

import re

import keras
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.framework import config

from tests.split import catalog
from tests.split.comparing import ROWS, compare, gathered_for, normal, tensors, trace, uniform

MIXES_ROWS = {"Circle", "CutMix", "MixUp", "Mosaic"}
"""What has to gather."""
SPARSE_GRADIENTS = {"Embedding", "ReversibleEmbedding"}
"""What gathers the rows of a sparse gradient, in the step's one round."""
LACKS_RULES = {
    "AugMix": "it is made of loops and of layers that gather",
    "ContrastLimitedAdaptiveHistogramEqualization": "it looks values up in a table that has all rows, flattened",
    "CTC": "it scatters its labels' transitions by the rows' numbers; the loops over time are divided",
    "HashedCrossing": "it makes sparse tensors",
    "RandomElasticTransform": "it takes single rows by their numbers",
    "TextVectorization": "it makes ragged tensors",
}
"""What gathers although it need not, and why."""
LACKS_RULES_IN_KERAS_2 = {
    "CenterCrop": "it slices inside a conditional, by offsets that its gradient cannot see",
    "RandomCrop": "it draws with a stateful op inside a conditional",
}
ROUNDS = {
    "BatchNormalization": 4,
    "MelSpectrogram": 3,
    **dict.fromkeys(["CategoryEncoding", "Dice", "Equalization", "Hinge", "RandAugment", "SquaredHinge", "Tversky"], 2),
}
"""What needs a sum or a maximum over the batch before it can go on."""
UNWEIGHTED = ("BinaryIoU", "Dice", "F1Score", "FBetaScore", "Tversky")
"""What Keras itself cannot compute here with a weight for each row."""
FURTHER = re.compile(
    r"[13]D|Adaptive|Mix|Mosaic|Bidirectional|Contrast|ConvLSTM|Equaliz|Mel|RandAugment|Random(?!Rotation)|^RNN"
)
"""The layers that take seconds to trace, or whose ops a quicker case has too."""


def cases(kind, base):
    """Keras 3 with an open number of rows is what `fit` usually traces. The other three ways are further cases."""
    return [
        pytest.param(
            line,
            made,
            open_axes,
            id=f"{line.__name__}-{name}-{'open' if open_axes else 'fixed'}",
            marks=[] if line is keras and open_axes and not FURTHER.search(name) else [pytest.mark.long],
        )
        for line in (keras, tf_keras)
        for name, made in catalog.classes(getattr(line, kind), getattr(getattr(line, kind), base)).items()
        for open_axes in [(0,), ()]
    ]


def around(line, layer, spread):
    class Around(line.Model):
        """Its weight is before the layer, so that the layer's gradient is needed."""

        def __init__(self):
            super().__init__()
            self.inner, self.gain = layer, self.add_weight(name="gain", shape=(), initializer="ones")

        def build(self, shapes):
            """Keras would otherwise build the layer inside a graph of its own."""

        def call(self, inputs, training=None):
            inputs = tf.nest.map_structure(lambda part: part * self.gain if part.dtype.is_floating else part, inputs)
            inputs = list(inputs) if isinstance(inputs, tuple) else inputs
            return tf.cast(self.inner(*(inputs if spread else [inputs]), training=training), "float32") * self.gain

    return Around()


def squared_error(labels, outputs):
    return tf.reduce_mean(tf.square(tf.reshape(outputs, [tf.shape(outputs)[0], -1]) - labels), -1)


def check(line, model, batch, name, open_axes):
    """Keras 2 draws with stateful ops, whose state is in the kernel, so two functions with one seed draw alike."""
    plan = compare(trace(model.train_step, batch, open_axes), batch, steps=2, tolerance=1e-4)
    found = gathered_for(plan)
    if name in SPARSE_GRADIENTS:
        assert found
        assert all("Scatter" in op or op in ("Unique", "UnsortedSegmentSum") for op in found), found
    elif name in MIXES_ROWS or name in LACKS_RULES or (line is tf_keras and name in LACKS_RULES_IN_KERAS_2):
        assert found or not (open_axes or name in MIXES_ROWS), "it is divided now, so take it off the list"
        return
    else:
        assert not found, plan.gathers
    stateful_draws = {"RandomUniform", "RandomUniformInt", "RandomStandardNormal"} if line is tf_keras else set()
    assert {work.op for work in plan.whole_work} <= stateful_draws, plan.whole_work
    assert len(plan.rounds) <= ROUNDS.get(name, 1), len(plan.rounds)


@pytest.fixture(autouse=True)
def _seeded_and_deterministic():
    """As in a worker. TensorFlow then writes some losses with other ops."""
    was_enabled = config.is_op_determinism_enabled()
    config.enable_op_determinism()
    keras.utils.set_random_seed(1)
    tf_keras.utils.set_random_seed(1)
    yield
    if not was_enabled:
        config.disable_op_determinism()


@pytest.mark.parametrize(("line", "made", "open_axes"), cases("layers", "Layer"))
def test_a_layer(line, made, open_axes):
    if (line, made.__name__) == (tf_keras, "SpectralNormalization"):
        pytest.skip("tf_keras builds this layer with Keras 3's InputSpec, unless it is `tf.keras` itself")
    case = catalog.LAYERS[made.__name__]
    arguments = [argument(line.layers) if callable(argument) else argument for argument in case.arguments]
    model = around(line, made(*arguments, **case.options), case.spread)
    model(tensors(case.batch))
    model.compile(line.optimizers.SGD(0.05), squared_error)
    check(line, model, (case.batch, normal(ROWS, 1)), made.__name__, open_axes)


def classifier(line, name):
    shape = (5, 4) if name == "CTC" else (4,)
    case = catalog.SCORED.get(name, catalog.case(catalog.ONE_HOT))
    model = line.Sequential([line.Input(shape), line.layers.Dense(catalog.CLASSES, "softmax")])
    return model, case, (normal(ROWS, *shape), case.batch, uniform(ROWS))


@pytest.mark.parametrize(("line", "made", "open_axes"), cases("losses", "Loss"))
def test_a_loss(line, made, open_axes):
    model, case, batch = classifier(line, made.__name__)
    model.compile(line.optimizers.SGD(0.5), made(*case.arguments, **case.options))
    check(line, model, batch[:2] if made.__name__ in UNWEIGHTED else batch, made.__name__, open_axes)


@pytest.mark.parametrize(("line", "made", "open_axes"), cases("metrics", "Metric"))
def test_a_metric(line, made, open_axes):
    model, case, batch = classifier(line, made.__name__)
    loss = "sparse_categorical_crossentropy" if case.batch.ndim == 1 else "mse"
    model.compile(line.optimizers.SGD(0.5), loss, weighted_metrics=[made(*case.arguments, **case.options)])
    check(line, model, batch[:2] if made.__name__ in UNWEIGHTED else batch, made.__name__, open_axes)
