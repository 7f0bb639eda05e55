"""What rerail cannot train is said at the start, with the mend."""

import re
import textwrap

import pytest

from tests.launching import committed_steps, in_process, long, rerail


@pytest.mark.parametrize(
    ("first_line", "env"),
    [
        ("os.environ['KERAS_BACKEND'] = 'jax'", {}),
        ("os.environ.setdefault('KERAS_BACKEND', 'torch')", {}),
        long("import keras; keras.config.set_backend('jax')", {}),
        ("", {"KERAS_BACKEND": "torch"}),
    ],
)
def test_another_backend_is_refused_before_the_script_goes_on(tmp_path, first_line, env):
    (tmp_path / "train.py").write_text(f"import os\n{first_line}\nimport keras\nopen('went on', 'w')\n")
    said = rerail("run", "--workers=1", "train.py", cwd=tmp_path, env=env, expect=1).stderr
    assert re.search(r"error: KERAS_BACKEND is '(jax|torch)'.*only on TensorFlow", said)
    assert not (tmp_path / "went on").exists()


@pytest.mark.parametrize("command", ["run", "drill", "check", "submit"])
def test_a_notebook_gets_the_command_that_makes_a_script(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model.ipynb").write_text('{"cells": []}')
    assert "jupyter nbconvert --to script 'my model.ipynb'" in in_process(command, "my model.ipynb", expect=2).stderr


@pytest.mark.parametrize("command", ["run", "drill"])
def test_nccl_opens_no_port_unasked(tmp_path, command):
    (script := tmp_path / "train.py").touch()
    assert "give --open-port" in in_process(command, "--exchange=nccl", script, expect=2).stderr


START = """
import keras, numpy as np, tensorflow as tf, rerail
x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
y = x.sum(1, keepdims=True)
def compiled():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
"""
OWN_LOOP = """
model = compiled()
def gradients():
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    return zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
def by_hand():
    for gradient, variable in gradients():
        variable.assign_sub(0.1 * gradient)
traced = tf.function(lambda: model.optimizer.apply_gradients(gradients()))
for _ in range(6):
    gradients()
compiled().fit(x, y, epochs=3, verbose=0)
for number in range(6):
    print("update", number, flush=True)
    STEP
"""


@pytest.mark.parametrize("step", ["model.train_on_batch(x, y)", "by_hand()", long("traced()")])
def test_a_loop_that_trains_alone_is_told_after_a_few_updates(tmp_path, step):
    (tmp_path / "train.py").write_text(START + OWN_LOOP.replace("STEP", step))
    said = rerail("run", "--dir=run", "train.py", cwd=tmp_path).stderr
    assert said.count("2 workers trains alone") == 1
    log = next(tmp_path.glob("run/logs/*rank-0.log")).read_text()
    assert log.index("update 1") < log.index("outside fit") < log.index("update 5")
    if step != "by_hand()":
        return

    lines = textwrap.dedent("\n".join(line for line in said.splitlines() if line.startswith("    ")))
    for filling in ("compiled()", "model.optimizer", "20", "16"):
        lines = lines.replace("...", filling, 1)
    ending = "\nprint('error', float(np.abs(model(x) - y).mean()), model.get_weights()[0].tobytes())"
    (tmp_path / "train.py").write_text(START + lines + ending)
    followed = rerail("run", "--dir=followed", "train.py", cwd=tmp_path)
    assert "warning" not in followed.stderr
    assert committed_steps(tmp_path / "followed")[-1] == 80
    (error,) = re.findall(r"error (\S+)", followed.stdout)  # once, since both ranks print the same weights
    assert float(error) < 0.8
