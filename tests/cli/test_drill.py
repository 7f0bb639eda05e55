"""A drill's second run does not find the files of its first."""

import os

import numpy as np

from rerail_cli import left_files
from rerail_cli.leftovers import Leftovers
from tests.launching import rerail
from tests.wording import says

SKIPS_FINISHED_WORK = """
import os, time
import keras, numpy as np, rerail

if not os.path.exists("out/done"):
    rows = np.load("../rows.npy")
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    slow = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: time.sleep(0.03))
    rerail.fit(model, rows, rows[:, 0], batch_size=1, verbose=0, callbacks=[slow])
    with open("out/done", "a") as file:
        file.write("once")
"""


def test_a_script_that_skips_finished_work_passes(tmp_path):
    (home := tmp_path / "project").mkdir()
    (home / "out").mkdir()
    (home / "train.py").write_text(SKIPS_FINISHED_WORK)
    np.save(tmp_path / "rows.npy", np.linspace(0, 1, 120).reshape(60, 2))
    result = rerail("drill", "--workers=1", "--kills=1", "train.py", cwd=home)
    assert "bit-identical" in result.stdout
    assert "the first run left out/done here" in result.stderr
    assert (home / "out/done").read_text() == "once"


def test_work_that_is_skipped_for_a_file_elsewhere_is_named(tmp_path):
    (home := tmp_path / "project").mkdir()
    (home / "train.py").write_text(SKIPS_FINISHED_WORK.replace("out/done", f"{tmp_path}/done"))
    np.save(tmp_path / "rows.npy", np.ones((4, 2)))
    result = rerail("drill", "--workers=1", "--kills=1", "train.py", cwd=home, expect=1)
    assert says(result.stdout, "0 steps, not 4 ... skip work")


def test_the_view_has_all_but_what_was_made_and_what_was_changed_is_named(tmp_path, monkeypatch):
    home, place = tmp_path / "home", tmp_path / "home/scratch"
    for folder in ("data", "out", "scratch"):
        (home / folder).mkdir(parents=True)
    for name in ("data/rows", "out/old", "gone"):
        (home / name).write_text("before")
    monkeypatch.chdir(home)
    leftovers = Leftovers(ignored=place)
    assert leftovers.find() == ([], [])

    for folder in ("trials", "__pycache__", "scratch/run"):
        (home / folder).mkdir()
    (home / "out/new").touch()
    os.utime(home / "out/old", (0, 0))
    (home / "gone").unlink()
    made, changed = leftovers.find()
    assert (made, changed) == ([home / "out/new", home / "trials"], [home / "gone", home / "out/old"])

    view = leftovers.view_without(made, place / "view")
    assert sorted(os.listdir(view)) == ["__pycache__", "data", "out", "scratch"]
    assert (os.listdir(view / "out"), (view / "data/rows").read_text()) == (["old"], "before")
    assert (home / "out/new").exists()


def test_files_may_differ_in_their_numbers_and_in_nothing_else(tmp_path):
    def left(name, files):
        for path, text in files.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text.format(home=tmp_path / name))
        return left_files.describe([(tmp_path / name, tmp_path / name)])

    calm = left("calm", {"20300101-1200/log": "12:00 epoch 1 took 9.5 s in {home}\n", "best": "a"})
    assert not left_files.differences(
        calm, left("same", {"20300102-0900/log": "09:00 epoch 1 took 10 s in {home}\n", "best": "a"})
    )
    twice = left("twice", {"20300102-0900/log": "09:00 epoch 1 took 10 s in {home}\n" * 2})
    assert [line.partition(" ")[0] for line in left_files.differences(calm, twice)] == ["##/log", "best"]
