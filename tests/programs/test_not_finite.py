"""Weights that turn NaN are named at once, with the way back, and are never exported unasked."""

import re
import shlex

import keras
import numpy as np
import pytest

import rerail as library
from rerail.rundir.directory import RunDirectory
from tests.launching import exported_weights, in_process, local_job, rerail
from tests.programs.test_edits import X, Y, make
from tests.wording import says

SCRIPT = """
import sys, keras, numpy as np
x = np.random.default_rng(0).normal(size=(160, 3)).astype("float32")
if "--mended" not in sys.argv:
    x[4 * 22 + 3, 0] = np.nan
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, np.ones(160), batch_size=4, epochs=2, shuffle=False, verbose=0)
"""
FOUND = "infinite from step 23"


def test_a_run_says_when_and_its_command_leads_back_to_a_sound_model(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options, folder = ("--dir=a run", "--checkpoint-every=10steps"), tmp_path / "a run"
    said = rerail("run", *options, "train.py", cwd=tmp_path).stderr.splitlines()
    command = f"rerail checkpoints rollback '{folder}' --step 20"
    advice = f"{FOUND} ... `{command}`"
    assert says(said[0], f"rerail: warning: ... {advice}")
    assert says(said[-1], f"step 80 after 0 restarts ... no model ... {advice}")
    assert not list(folder.glob("export*"))

    listed = in_process("checkpoints", "list", folder)
    assert re.findall(r"^(\d+) .*?(finite|NOT FINITE)", listed.stdout, re.M)[:2] == [
        ("20", "finite"),
        ("60", "NOT FINITE"),
    ]
    assert says(listed.stderr, advice)
    in_process("report", folder)
    assert re.search(f'role="alert">[^<]*{FOUND}', (folder / "report.html").read_text())
    assert FOUND in in_process("checkpoints", "export", folder, "-o", tmp_path / "nan.keras", expect=1).stderr

    in_process(*shlex.split(command)[1:])
    assert "the model is in" in rerail("run", *options, "train.py", "--mended", cwd=tmp_path).stderr
    weights = exported_weights(folder / "export/model.keras")
    assert np.isfinite(np.frombuffer(weights["layers/dense/vars/0"], "float32")).all()


def test_a_jobs_status_and_event_have_it_and_an_export_that_was_asked_for_is_made(tmp_path, monkeypatch):
    source = f"{SCRIPT}import rerail\nrerail.export(model)\n"
    status, events = local_job(tmp_path, monkeypatch, source, every="10steps", take_over=True, job="team/digits")
    command = "`rerail checkpoints rollback --job digits --namespace team --step 20`"
    (event,) = [candidate for candidate in events if candidate.reason == "NotFinite"]
    assert status.phase == "Succeeded"
    for text in (event.message, status.not_finite, status.message):
        assert FOUND in text
        assert text.endswith(command)
    assert (tmp_path / "run/export/model.keras").exists()


def manifests(folder):
    return list(RunDirectory.at(str(folder)).checkpoints().values())


def spoiler(model, step):
    def spoil(batch, logs):
        if int(model.optimizer.iterations) == step:
            model.weights[0].assign(model.weights[0] * np.inf)

    return keras.callbacks.LambdaCallback(on_train_batch_end=spoil)


def test_weights_that_are_spoilt_after_the_last_loss_are_found(restart, tmp_path, capsys):
    restart(tmp_path)
    library.fit(model := make(), X, Y, batch_size=4, verbose=0, callbacks=[spoiler(model, 6)])
    assert "from step 6 on" in capsys.readouterr().err
    assert [(manifest.step, manifest.finite, manifest.spoilt_step) for manifest in manifests(tmp_path)[-2:]] == [
        (4, True, None),
        (6, False, 6),
    ]


def test_weights_that_a_callback_mends_count_as_sound_again(restart, tmp_path):
    restart(tmp_path)
    model = make()
    first = model.get_weights()
    mend = keras.callbacks.LambdaCallback(on_train_end=lambda _: model.set_weights(first))
    library.fit(model, X, Y, batch_size=4, verbose=0, callbacks=[spoiler(model, 2), mend])
    assert [(manifest.finite, manifest.spoilt_step) for manifest in manifests(tmp_path)[-2:]] == [
        (False, 3),
        (True, None),
    ]


class Masked(keras.layers.Layer):
    def build(self, shape):
        self.mask = self.add_weight(shape=(2,), initializer=keras.initializers.Constant([0, -np.inf]))

    def call(self, rows):
        return rows * keras.ops.softmax(self.mask)[0]


@pytest.mark.parametrize("loss", ["mse", lambda y, out: keras.ops.square(y - out[:, 0]) + np.inf])
def test_neither_an_infinite_mask_nor_an_infinite_loss_is_an_alarm(restart, tmp_path, capsys, loss):
    restart(tmp_path)
    model = keras.Sequential([keras.Input((3,)), Masked(), keras.layers.Dense(1)])
    model.compile("sgd", loss)
    library.fit(model, X, Y, batch_size=4, verbose=0)
    assert "NaN" not in capsys.readouterr().err
    assert {(manifest.finite, manifest.spoilt_step) for manifest in manifests(tmp_path)} == {(True, None)}
