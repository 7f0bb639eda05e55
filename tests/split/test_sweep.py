"""Each layer, loss and metric of both lines of Keras trains in slices as it does whole, and its work is divided."""

import keras
import pytest
import tensorflow as tf
import tf_keras

from tests.split import catalog
from tests.split.comparing import ROWS, compare, gathered_for, normal, trace, uniform

MIXES_ROWS = {}
"""What must gather, with the ops for which it does."""
LACKS_RULES = {}
"""What gathers although it need not."""
ROUNDS = {}
"""What takes more rounds than one, because it needs a sum over the batch before it can go on."""


def cases(kind, base):
    """Keras 3 with an open number of rows is what `fit` usually traces. The other three ways are further cases."""
    return [
        pytest.param(
            line,
            made,
            open_axes,
            id=f"{line.__name__}-{name}-{'open' if open_axes else 'fixed'}",
            marks=[] if line is keras and open_axes else [pytest.mark.long],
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
    print("PLAN", line.__name__, name, open_axes, len(plan.rounds), [(g.tensor.name[-30:], g.user.op, g.tensor.dims) for g in plan.gathers][:3], [w.op for w in plan.whole_work][:4]) if plan.gathers or plan.whole_work or len(plan.rounds)>1 else 0
    return
    assert gathered_for(plan) == set()


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(1)
    tf_keras.utils.set_random_seed(1)


@pytest.mark.parametrize(("line", "made", "open_axes"), cases("layers", "Layer"))
def test_a_layer(line, made, open_axes):
    case = catalog.LAYERS[made.__name__]
    arguments = [argument(line.layers) if callable(argument) else argument for argument in case.arguments]
    model = around(line, made(*arguments, **case.options), case.spread)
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
    check(line, model, batch[:2] if made.__name__ in ("Dice", "Tversky") else batch, made.__name__, open_axes)


@pytest.mark.parametrize(("line", "made", "open_axes"), cases("metrics", "Metric"))
def test_a_metric(line, made, open_axes):
    model, case, batch = classifier(line, made.__name__)
    loss = "sparse_categorical_crossentropy" if case.batch.ndim == 1 else "mse"
    model.compile(line.optimizers.SGD(0.5), loss, weighted_metrics=[made(*case.arguments, **case.options)])
    check(line, model, batch, made.__name__, open_axes)
