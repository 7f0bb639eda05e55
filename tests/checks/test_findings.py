"""What `rerail check` finds, and what it must leave alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from rerail.checks.examination import Examination
from rerail.feeds import inputs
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
    "endless with steps": lambda: {"x": slices((X, Y)).repeat().batch(20), "steps_per_epoch": 15},
}


def findings(arguments):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, activation="softmax")])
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


def test_the_command_finds_what_takes_two_workers_and_touches_nothing(tmp_path):
    result = rerail("check", "--json", SCRIPTS / "mistaken.py", cwd=tmp_path, expect=1).json()
    found = {finding["kind"]: finding for finding in result["findings"]}
    assert found.keys() == {"shards-overlap", "shards-miss-rows", "inexact-resume"}
    assert says("\n".join(result["notes"]), "4 rows ... split ... 1 round")
    assert not list(tmp_path.iterdir())
