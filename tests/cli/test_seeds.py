"""Which seed a run has."""

import re

import pytest

from rerail.rundir.directory import RunDirectory
from rerail.rundir.records import SessionRecord
from rerail.session.seeds import Seeding
from rerail_controller.spec import JobSpec
from tests.launching import exported_weights, rerail, resumed_steps

SCRIPT = """
import os, random, signal, sys, keras, numpy as np, tensorflow as tf, rerail
if "own" in sys.argv:
    random.seed(42), np.random.seed(42), tf.random.set_seed(42)
if "die" in sys.argv and os.environ["RERAIL_SESSION"].startswith("0001"):
    os.kill(os.getpid(), signal.SIGKILL)
x = np.random.normal(size=(24, 3))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("sgd", "mse")
rerail.fit(model, x + keras.random.normal((3,)).numpy(), x.sum(1), batch_size=4, epochs=2, verbose=0)
"""


def train(folder, *arguments, name="run", seed=None):
    """The seeds that it says it has drawn, and its weights."""
    (folder / "train.py").write_text(SCRIPT)
    said = rerail("run", "--dir", name, *arguments, cwd=folder, seed=seed).stderr
    drawn = [int(digits) for digits in re.findall(r"has drawn the seed (\d+)", said)]
    return drawn, exported_weights(folder / name / "export/model.keras")


def test_each_new_run_draws_a_seed_that_it_keeps_and_that_repeats_it(tmp_path):
    (first,), weights = train(tmp_path, "train.py", "die")
    assert RunDirectory.at(str(tmp_path / "run")).head()[0].seed == first
    assert train(tmp_path, "train.py") == ([], weights)
    assert resumed_steps(tmp_path / "run") == [0, 12]
    (second,), others = train(tmp_path, "--fresh", "train.py")
    assert (second != first, others != weights) == (True, True)
    assert train(tmp_path, "train.py", name="again", seed=first) == ([], weights)


def test_a_script_that_seeds_each_library_itself_gets_one_model(tmp_path):
    one, two = (train(tmp_path, "--workers=1", "train.py", "own", name=name) for name in ("one", "two"))
    assert (one[0] != two[0], one[1] == two[1]) == (True, True)


@pytest.mark.parametrize(("given", "stored", "seed"), [(None, 0, 0), (None, 7, 7), (0, 7, 0), (5, None, 5)])
def test_a_given_seed_wins_and_then_a_stored_one(given, stored, seed):
    head = SessionRecord(session="0001-aaaaaa", run_id="a", created=0, root=1, seed=stored)
    assert Seeding.of(given, head, "a") == (seed, False, "tensorflow" if stored is None else "keras")


def test_a_stored_job_with_the_old_default_keeps_its_pods():
    spec = {"image": "image", "script": "train.py", "checkpoint": {"claimName": "training"}}
    revisions = [JobSpec.model_validate(spec | more).revision() for more in ({}, {"seed": 0}, {"seed": 1})]
    assert revisions == ["4913dfac", "4913dfac", "83c5d5e1"]
