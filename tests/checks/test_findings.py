"""What `rerail check` finds, and what it must leave alone."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from rerail.checks import probe, samples
from rerail.checks.examination import Examination
from rerail.feeds import inputs
from rerail.feeds.reader import FixedSeating, Reader
from rerail.loop import run as runs
from tests.launching import SCRIPTS, rerail
from tests.wording import says

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(300, 4)).astype("float32"), RANDOM.integers(3, size=300)
ORDER = np.argsort(Y, kind="stable")
slices = tf.data.Dataset.from_tensor_slices


def cut(rows, step=lambda x, y: (x, y)):
    return {"x": rows.skip(60).map(step).batch(20), "validation_data": rows.take(60).batch(20)}


def noisy(x, y):
    return x + tf.random.normal([4]), y


def zipped(x, y):
    return {"x": tf.data.Dataset.zip((x, y)).batch(20)}


def with_nan():
    x = X.copy()
    x[17, 2] = np.nan
    return {"x": x, "y": Y, "shuffle": False}


class Sorted(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = ORDER

    def __len__(self):
        return 6

    def __getitem__(self, index):
        chosen = self.order[50 * index :][:50]
        return X[chosen], Y[chosen]


class ShuffledByHooks(Sorted):
    def on_epoch_begin(self):
        self.order = np.random.permutation(ORDER)

    on_epoch_end = on_epoch_begin


class Callable(Sorted):
    """The call is for `Dataset.from_generator`."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(300)

    def __call__(self):
        yield from map(self.__getitem__, range(6))


FAULTY = {
    "shuffle before the split": (lambda: cut(slices((X, Y)).shuffle(300)), "leak", "of 60 validation rows"),
    "the same, augmented": (lambda: cut(slices((X, Y)).shuffle(300), noisy), "leak", "take and skip"),
    "arrays that overlap": (lambda: {"x": X, "y": Y, "validation_data": (X[:50], Y[:50])}, "leak", "50 of 50"),
    "shuffled apart": (lambda: zipped(slices(X).shuffle(300), slices(Y).shuffle(300)), "out-of-step", "separately"),
    "unequal lengths": (lambda: zipped(slices(X), slices(Y[1:])), "out-of-step", "300 and 299"),
    "sorted": (lambda: {"x": slices((X[ORDER], Y[ORDER])).batch(20)}, "sorted-labels", "neighbouring"),
    "a small buffer": (
        lambda: {"x": slices((X[ORDER], Y[ORDER])).shuffle(8).batch(20)},
        "sorted-labels",
        "neighbouring",
    ),
    "a sorted split": (lambda: {"x": X[ORDER], "y": Y[ORDER], "validation_split": 0.3}, "sorted-labels", "last rows"),
    "NaN": (with_nan, "not-finite", "row 17"),
    "constant features": (lambda: {"x": X * 0, "y": Y}, "constant", "same features"),
    "constant labels": (lambda: {"x": X, "y": Y * 0}, "constant", "are 0 in all 300"),
    "labels from 1": (lambda: {"x": X, "y": Y + 1}, "out-of-range", "1 to 3 and the loss takes 0 to 2"),
    "unscaled": (lambda: {"x": X * 100, "y": Y}, "unscaled", "as they are"),
    "one-hot labels": (lambda: {"x": X, "y": np.eye(3)[Y]}, "shape", "(None, 3)"),
    "batched twice": (lambda: {"x": slices((X, Y)).batch(10).batch(2)}, "shape", "(None, 10, 4)"),
    "text labels": (lambda: {"x": X, "y": Y.astype(str)}, "type", "are text"),
    "endless": (lambda: {"x": slices((X, Y)).repeat().batch(20)}, "endless", "never ends"),
    "empty": (lambda: {"x": slices((X, Y)).batch(500, drop_remainder=True)}, "cannot-train", "is empty"),
}
CLEAN = {
    "sorted arrays that fit shuffles": lambda: {"x": X[ORDER], "y": Y[ORDER]},
    "a fixed shuffle before the split": lambda: cut(slices((X, Y)).shuffle(300, 1, reshuffle_each_iteration=False)),
    "one seed for both": lambda: zipped(slices(X).shuffle(300, seed=1), slices(Y).shuffle(300, seed=1)),
    "rows that repeat by nature": lambda: {"x": np.sign(X), "y": Y, "validation_split": 0.2},
    "parts of unequal size": lambda: {
        "x": tf.data.Dataset.zip((slices(X).batch(20), slices(np.tile(X, (2, 1))).batch(40)), slices(Y).batch(20))
    },
    "a PyDataset that its hooks shuffle": lambda: {"x": ShuffledByHooks()},
    "a PyDataset that can be called": lambda: {"x": Callable()},
    "endless with steps": lambda: {"x": slices((X, Y)).repeat().batch(20), "steps_per_epoch": 15},
}


def findings(arguments, *, built=True):
    model = keras.Sequential([keras.Input((4,))] * built + [keras.layers.Dense(3, activation="softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    arguments = {"shuffle": True, "class_weight": None, **arguments}
    data = inputs.pack(arguments["x"], arguments.get("y"), None)
    examination = Examination(runs.current(), arguments)
    examination.run(model, *inputs.split(data, arguments.get("validation_split"), arguments.get("validation_data")))
    return examination.findings


@pytest.mark.parametrize("name", FAULTY)
def test_a_mistake_is_found_with_its_evidence(restart, name):
    arguments, kind, words = FAULTY[name]
    (finding,) = findings(arguments())
    assert (finding.kind, bool(finding.mend)) == (kind, True)
    assert words in finding.evidence


@pytest.mark.parametrize("name", CLEAN)
def test_what_only_looks_like_one_is_not(restart, name):
    assert findings(CLEAN[name]()) == []


def test_a_model_without_an_input_layer_is_checked(restart):
    assert [finding.kind for finding in findings({"x": X, "y": Y + 1}, built=False)] == ["out-of-range"]


def test_the_first_batch_outlasts_a_generators_refilling_of_its_arrays():
    def refilling():
        x = np.empty((50, 4), "float32")
        for start in range(0, 300, 50):
            x[:] = X[start : start + 50]
            yield (x,)

    source = inputs.source_for(refilling(), Reader(FixedSeating(), 0), batch_size=None, steps=None, shuffle=False)
    assert samples.take("training data", source, None).first[0].tolist() == X[:50].tolist()


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (lambda: {"x": X, "y": Y}, 32),
        (lambda: {"x": X, "y": Y, "batch_size": 7}, 7),
        (lambda: {"x": slices((X, Y)).batch(20)}, 32),
    ],
)
def test_the_trial_trains_on_batches_of_the_scripts_size(restart, monkeypatch, given, size):
    sizes = set()

    class Noting(keras.Sequential):
        def call(self, x, training=None):
            sizes.add(len(x))
            return super().call(x)

    model = Noting([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    for name in ("save", "save_weights", "export"):  # the probe replaces them for good
        monkeypatch.setattr(keras.Model, name, getattr(keras.Model, name))
    monkeypatch.setattr(probe.script, "exit_at_once", sys.exit)
    with pytest.raises(SystemExit):
        probe._Probe("calm").fit(model, validation_data=(X, Y), **given())
    assert max(sizes) == size


def test_the_command_finds_what_takes_two_workers_and_touches_nothing(tmp_path):
    result = rerail("check", "--json", SCRIPTS / "mistaken.py", cwd=tmp_path, expect=1).json()
    found = {finding["kind"]: finding for finding in result["findings"]}
    assert found.keys() == {"shards-overlap", "shards-miss-rows", "inexact-resume"}
    assert says("\n".join(result["notes"]), "4 rows ... split ... 1 round")
    assert not list(tmp_path.iterdir())


COUNTING_OUTSIDE = """
import keras, numpy as np, os
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")

def slow_down(*_):
    os.putenv("STEPS", str(steps := int(os.popen("echo ${STEPS:-0}").read()) + 1))
    model.optimizer.learning_rate.assign(0.1 / steps)

model.fit(np.ones((99, 2)), np.ones(99), callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=slow_down)])
"""


@pytest.mark.long
def test_the_command_finds_state_that_a_survivor_keeps_and_a_restart_loses(tmp_path):
    (tmp_path / "train.py").write_text(COUNTING_OUTSIDE)
    result = rerail("check", "--json", "train.py", cwd=tmp_path, expect=1).json()
    assert "inexact-resume" in [finding["kind"] for finding in result["findings"]]
