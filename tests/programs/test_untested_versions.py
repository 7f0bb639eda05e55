"""A TensorFlow or Keras that is newer than any tested one."""

import keras
import numpy as np
import pytest

import rerail as library
from rerail.frameworks import adapters
from rerail.loop import versions
from tests.launching import SCRIPTS, rerail
from tests.wording import says

SCRIPT = """
import keras, numpy as np, rerail, rerail.exchange.rounds
keras.__version__ = "3.99.0"
{damage}
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
rerail.fit(model, np.ones((4, 1)), np.ones(4), verbose=0)
"""


def weights(restart):
    restart()
    for _ in range(2):
        model = keras.Sequential([keras.layers.Dense(2), keras.layers.Dropout(0.5)])
        model.compile("sgd", "mse")
        library.fit(model, np.ones((4, 1)), np.ones((4, 2)), verbose=0)
    return [(weight.path, weight.numpy().tobytes()) for weight in model.weights]


def test_the_self_test_warns_once_and_changes_no_bit(restart, monkeypatch, capsys):
    usual = weights(restart)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(versions, "_passed", set())
    monkeypatch.setattr(versions, "NEWEST_TENSORFLOW", "2.9")
    monkeypatch.setattr(adapters.KERAS_3, "newest_tested", "3.9")
    assert weights(restart) == usual
    (said,) = capsys.readouterr().err.splitlines()
    assert all(words in said for words in ("not tested with tensorflow 2.", "or keras 3.", "self-test has passed"))


@pytest.mark.parametrize(
    ("damage", "status", "words"),
    [
        ("", 0, "keras 3.99.0 ... 3.16 ... self-test has passed"),
        (
            "rerail.exchange.rounds.collectives._add = lambda _, out: out.fill(1)",
            1,
            "did not give plain Keras's result",
        ),
        ("del keras.src.losses.loss.scale_loss_for_distribution", 1, "its self-test raised NameError"),
    ],
    ids=["nothing has changed", "the step goes wrong", "a name is gone"],
)
def test_several_workers_train_or_refuse(tmp_path, damage, status, words):
    (tmp_path / "train.py").write_text(SCRIPT.format(damage=damage))
    assert says(rerail("run", "train.py", cwd=tmp_path, expect=status).stderr, words)


def test_a_private_name_that_cannot_be_imported_is_a_refusal(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import wrapt\n"
        "wrapt.register_post_import_hook(lambda k: delattr(k.src.optimizers.base_optimizer, 'BaseOptimizer'), 'keras')"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    said = rerail("run", "--workers=1", SCRIPTS / "paced.py", cwd=tmp_path, env=env, cold=True, expect=1).stderr
    assert says(said, "cannot work ... 'BaseOptimizer'")
    assert "Traceback" not in said
