"""A step that deterministic kernels refuse. XLA refuses max pooling's gradient on a CPU as it does on a GPU."""

import pytest

from tests.launching import exported_weights, long, rerail, resumed_steps
from tests.wording import says

POOLS = """
import os, signal, sys, keras, numpy as np, rerail, tensorflow as tf
from tensorflow.python.framework import config

images = np.random.default_rng(0).normal(size=(64, 6, 6, 1)).astype("float32")
layers = [keras.layers.Conv2D(2, 3), keras.layers.MaxPooling2D(name="pool"), keras.layers.Flatten()]
model = keras.Sequential([keras.Input((6, 6, 1)), *layers, keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=True, steps_per_execution=2 if "repeated" in sys.argv else 1)

def after_step(step, logs):
    assert config.is_op_determinism_enabled()  # or tf.data could change its order
    if "killed" in sys.argv and os.environ["RERAIL_SESSION"].startswith("0001") and step == 12:
        os.kill(os.getpid(), signal.SIGKILL)
    if "drifts" in sys.argv and rerail.rank() == 1:  # as sums in another order would on a GPU
        model.weights[0].assign(model.weights[0] * (1 + 1e-6))

hooks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_step)]
model.fit(images, images.max((1, 2)), batch_size=4, verbose=0, callbacks=hooks)

@tf.function(jit_compile=True)
def saliency(images):
    return tf.gradients(model(images), images)[0]

assert saliency(images[:2]).numpy().any()
"""
NOTICE = "without deterministic kernels"


def train(folder, *options, script=(), expect=0):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(POOLS)
    return rerail("run", "--checkpoint-every=4steps", *options, "train.py", *script, cwd=folder, expect=expect)


@pytest.mark.parametrize(
    ("options", "script"),
    [([], []), long(["--per-replica"], []), long(["--workers=1"], []), long(["--workers=1"], ["repeated"])],
)
def test_by_default_it_trains_and_says_so_once(tmp_path, options, script):
    (line,) = [output for output in train(tmp_path, *options, script=script).stderr.splitlines() if NOTICE in output]
    assert "MaxPoolGrad in " in line
    assert "/pool" in line
    assert exported_weights(tmp_path / "runs/train/export/model.keras")


def test_asking_for_deterministic_ops_refuses_it_at_once(tmp_path):
    said = train(tmp_path, "--deterministic", expect=1).stderr
    assert "/pool" in said
    assert says(said, "no deterministic form ... XLA ... asks for")
    assert len(list(tmp_path.glob("runs/train/sessions/*.json"))) == 1


@pytest.mark.long
def test_workers_that_then_round_differently_are_no_fault(tmp_path):
    assert "after 0 restarts" in train(tmp_path, script=["drifts"]).stderr


@pytest.mark.long
def test_it_resumes_after_a_kill(tmp_path):
    train(tmp_path / "calm")
    train(tmp_path / "killed", script=["killed"])
    assert 0 < resumed_steps(tmp_path / "killed/runs/train")[-1] <= 12
    calm, killed = (exported_weights(tmp_path / name / "runs/train/export/model.keras") for name in ("calm", "killed"))
    assert calm == killed  # XLA's kernels for a CPU give the same bits anyway
