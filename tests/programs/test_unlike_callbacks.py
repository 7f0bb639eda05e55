"""Keras's own callbacks where only rank 0 runs them: because they write files, or because the script says so."""

import pytest

from tests.launching import SCRIPTS, read_lines, rerail

pytestmark = pytest.mark.long

SCRIPT = """
import keras, numpy as np, rerail
from keras.callbacks import *
x = np.random.default_rng(0).normal(size=(12, 3))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
rerail.fit(model, x, x.sum(1), 4, epochs=4, verbose=0, callbacks=[{callback}] if rerail.rank() == 0 else [])
open(f"weights-{{rerail.rank()}}", "wb").write(model.get_weights()[0].tobytes())
"""


@pytest.mark.parametrize(
    "callback",
    ["ModelCheckpoint('model.keras')", "ReduceLROnPlateau('loss', patience=1, min_delta=100)"],
    ids=["it saves the model", "it sets the rate"],
)
def test_the_other_ranks_follow(tmp_path, callback):
    (tmp_path / "train.py").write_text(SCRIPT.format(callback=callback))
    rerail("run", "--workers=2", "--dir=run", "train.py", cwd=tmp_path)
    assert (tmp_path / "weights-0").read_bytes() == (tmp_path / "weights-1").read_bytes()
    assert len(list(tmp_path.glob("run/sessions/*.json"))) == 1


READING_BEST = """
import {package} as keras, numpy as np, witness
x = np.random.default_rng(0).normal(size=(40, 3))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
saver = keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True)

def go_back(epoch, logs):
    witness.note("best", epoch=epoch, best=saver.best, now=logs["val_loss"])
    if logs["val_loss"] > saver.best:
        model.load_weights("best.weights.h5")

hook = keras.callbacks.LambdaCallback(on_epoch_end=go_back)
model.fit(x, x.sum(1), 4, epochs=8, verbose=0, validation_data=(x, -9 * x.sum(1)), callbacks=[saver, hook])
witness.note("best", epoch=None, best=saver.best, now=model.evaluate(x, -9 * x.sum(1), 4, verbose=0))
"""


@pytest.mark.parametrize(
    ("package", "heal"), [("keras", "--heal"), ("keras", "--no-heal"), ("tf_keras", "--heal")], ids=str
)
def test_every_rank_knows_a_model_checkpoints_best_through_recoveries(tmp_path, package, heal):
    (tmp_path / "train.py").write_text(READING_BEST.format(package=package))
    options = "--workers=2", heal, "--checkpoint-every=4steps", "--dir=run", SCRIPTS / "dying.py", "13:1,73:0"
    said = rerail("run", *options, "train.py", cwd=tmp_path).stderr
    first, *others = notes = read_lines(tmp_path / "run/files/best.jsonl")
    assert {note["best"] for note in notes} == {first["now"]}
    assert all(note["now"] > first["now"] for note in others if note["epoch"])
    assert {note["rank"]: note["now"] for note in notes if note["epoch"] is None} == pytest.approx(
        dict.fromkeys((0, 1), first["now"])
    )
    assert "after 2 restarts" in said


ADDING_LOGS = """
import {package} as keras, numpy as np, witness
x = np.random.default_rng(0).normal(size=(40, 3))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")

class Saver(keras.callbacks.ModelCheckpoint):
    def on_epoch_end(self, epoch, logs):
        logs["score"] = np.float32(abs(epoch - 2))
        super().on_epoch_end(epoch, logs)

class Board(keras.callbacks.TensorBoard):
    pass

saver = Saver("best.weights.h5", "score", save_best_only=True, save_weights_only=True, mode="min")
callbacks = [saver, keras.callbacks.CSVLogger("log.csv"), keras.callbacks.EarlyStopping("score", 0, 5, mode="min")]
callbacks.append(Board("board"))
history = model.fit(x, x.sum(1), 4, epochs=20, verbose=0, callbacks=callbacks).history
witness.note("ends", scores=history["score"], best=saver.best)
"""


@pytest.mark.parametrize(("package", "heal"), [("keras", "--heal"), ("tf_keras", "--heal"), ("tf_keras", "--no-heal")])
def test_what_a_writer_adds_to_the_logs_reaches_every_rank_and_the_csv_file_keeps_its_rows(tmp_path, package, heal):
    (tmp_path / "train.py").write_text(ADDING_LOGS.format(package=package))
    options = "--workers=2", heal, "--checkpoint-every=4steps", "--dir=run", SCRIPTS / "dying.py", "35:0"
    said = rerail("run", *options, "train.py", cwd=tmp_path).stderr
    ends = read_lines(tmp_path / "run/files/ends.jsonl")
    assert [(end["scores"], end["best"]) for end in ends] == [([2, 1, 0, 1, 2, 3, 4, 5], 0)] * 2
    assert [row.partition(",")[0] for row in (tmp_path / "log.csv").read_text().split()] == ["epoch", *"01234567"]
    assert ("took the state" if heal == "--heal" else "starts again") in said


FINDING_LATEST = """
import tf_keras as keras, numpy as np, tensorflow as tf, witness
x = np.random.default_rng(0).normal(size=(40, 3))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
saver, found = keras.callbacks.ModelCheckpoint("saved/{epoch}", save_weights_only=True), []
model.save_weights("saved/0")
for first in (0, 2):
    found.append(tf.train.latest_checkpoint("saved"))
    model.fit(x, x.sum(1), 4, epochs=first + 2, initial_epoch=first, verbose=0, callbacks=[saver])
witness.note("ends", found=[*found, tf.train.latest_checkpoint("saved")])
"""


def test_the_latest_checkpoint_of_keras_2_is_the_one_that_the_script_first_found(tmp_path):
    (tmp_path / "train.py").write_text(FINDING_LATEST)
    options = "--workers=2", "--no-heal", "--checkpoint-every=4steps", "--dir=run", SCRIPTS / "dying.py", "38:1"
    assert "starts again" in rerail("run", *options, "train.py", cwd=tmp_path).stderr
    ends = read_lines(tmp_path / "run/files/ends.jsonl")
    assert [end["found"] for end in ends] == [["saved/0", "saved/2", "saved/4"]] * 2
