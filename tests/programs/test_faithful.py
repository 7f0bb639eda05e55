"""A step that cannot simply be split between workers gives plain Keras's result."""

import re

import keras
import numpy as np
import pytest

import rerail as library
from tests.launching import SCRIPTS, read_lines, rerail

NAMES = re.findall(r"@program\ndef (\w+)", (SCRIPTS / "unsplittable.py").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsplittable")
    options = ("--workers=3", "--dir", folder, "--backoff-limit=1")
    return folder, rerail("run", *options, SCRIPTS / "unsplittable.py", cold=True).stderr


@pytest.mark.parametrize("name", NAMES)
def test_it_matches_plain_keras(run, name):
    (found,) = [line for line in read_lines(run[0] / "files/plain.jsonl") if line["program"] == name]
    history, plain = found["histories"]
    assert found["difference"] < 1e-5
    assert [line["history"] for line in read_lines(run[0] / "files/histories.jsonl") if line["program"] == name] == [
        history
    ] * 3
    assert history == {metric: pytest.approx(values, rel=1e-4) for metric, values in plain.items()}


def test_none_of_them_gets_a_warning(run):
    assert "warning" not in run[1]
    assert run[1].count("no graph to split") == 1


def test_a_set_of_words_has_one_order_on_every_rank(run):
    orders = [line["words"] for line in read_lines(run[0] / "files/vocabulary.jsonl")]
    assert orders == [orders[0]] * 3


@pytest.mark.parametrize("eagerly", [False, True])
def test_models_that_fit_builds_get_the_first_weights_that_keras_gives_them(restart, eagerly):
    class Late(keras.Model):
        def build(self, shape):
            self.dense = keras.layers.Dense(1)

        def call(self, rows):
            return self.dense(rows)

    def kernels(fit):
        keras.utils.set_random_seed(3)
        for model in (Late(), Late()):
            model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=eagerly)
            fit(model, np.ones((2, 1)), np.ones(2), verbose=0)
            yield model.dense.kernel.numpy().item()

    first, second = kernels(library.fit)
    assert first != second
    assert [first, second] == list(kernels(keras.Model.fit))


@pytest.mark.parametrize("name", ["make_train_function", "make_test_function"])
def test_a_function_maker_of_its_own_is_refused_before_the_first_step(restart, name):
    model = type("Own", (keras.Sequential,), {name: lambda self, force=False: None})([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = np.ones((1, 1)), np.ones(1)
    with pytest.raises(library.RerailError, match=f"the model has its own {name}"):
        library.fit(model, *data, verbose=0, validation_data=data)
    assert model.optimizer.iterations == 0


@pytest.mark.parametrize(("limit", "steps"), [("max_epochs", 8), ("max_steps_per_epoch", 6)])
def test_the_limits_in_the_config_of_keras_hold(restart, limit, steps):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    getattr(keras.config, f"set_{limit}")(2)
    try:
        library.fit(model, np.ones((4, 1)), np.ones(4), batch_size=1, epochs=3, verbose=0)
    finally:
        getattr(keras.config, f"set_{limit}")(None)
    assert model.optimizer.iterations == steps


def test_a_subclass_gets_just_the_arguments_that_were_given(restart):
    class Own(keras.Sequential):
        def fit(self, x, y, epochs=3, **options):
            return super().fit(x, y, epochs=epochs, verbose=0, **options)

        def evaluate(self, *data, **options):
            return library.evaluate(self, *data, **options)

    model, data = Own([keras.layers.Dense(1)]), (np.ones((2, 1)), np.ones(2))
    model.compile("sgd", "mse")
    assert len(library.fit(model, *data).history["loss"]) == 3
    history = library.fit(model, *data, epochs=1, validation_data=data).history
    assert history["val_loss"] == [model.evaluate(*data, verbose=0)]


def test_a_subclass_whose_fit_calls_rerail_fit_preprocesses_once(restart):
    class Halving(keras.Sequential):
        def fit(self, x, y):
            seen.append(x.item())
            return library.fit(self, x / 2, y, verbose=0)

    seen, model = [], Halving([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((1, 1)), np.ones(1))
    library.fit(model, np.ones((1, 1)), np.ones(1))
    assert seen == [1, 1]
