"""`rerail report`, as a browser shows it."""

import os
import re
import subprocess

import pytest

from rerail.rundir import journal, stores
from tests.launching import rerail

MARKUP = "</td></pre><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"
SCRIPT = f"""
import time, keras, numpy as np, rerail
x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse", metrics=[keras.metrics.MeanAbsoluteError(name="error")])
def step(batch, logs):
    time.sleep(0.03)
    if int(model.optimizer.iterations) == 81 and rerail.rank() and not (once := rerail.directory() / "once").exists():
        once.touch()
        raise ValueError({MARKUP!r})
rerail.fit(model, x, x.sum(1), batch_size=8, epochs=6, validation_split=0.2,
           callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=step)])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = tmp_path_factory.mktemp("report")
    (home / "train.py").write_text(SCRIPT)
    rerail("run", "--dir=<i>run", "--checkpoint-every=20steps", "train.py", cwd=home)
    return home / "<i>run"


def test_each_second_counts_once(folder):
    told = rerail("report", folder, "--json").json()
    times = [entry.time for entries in journal.read(stores.open_store(str(folder))).values() for _, entry in entries]
    assert sum(told["seconds"].values()) == pytest.approx(max(times) - min(times))
    assert all(told["seconds"][use] > 0 for use in ("training", "checkpointing", "redone", "recovery", "startup"))
    assert [(session["resumed"], session["cause"]) for session in told["sessions"]] == [
        (0, f"rank 1: ValueError: {MARKUP}"),
        (60, "finished"),
    ]


def test_the_page_shows_the_run_and_users_text_stays_text(program, folder, tmp_path):
    rerail("report", folder)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"--user-data-dir={tmp_path}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    page = subprocess.check_output(
        [program("chromium"), *flags, "--dump-dom", (folder / "report.html").as_uri()], text=True
    )
    assert "<title>&lt;i&gt;run</title>" in page
    assert "&lt;script&gt;" in page
    assert not re.search("<(script|img|link)", page)
    assert re.findall("<figcaption>(.*?)<", page) == ["loss", "error"]
    assert (page.count('class="failure"'), page.count('class="checkpoint"')) == (2 * 1, 2 * 6)
    assert [len(points.split()) >= 5 for points in re.findall('<polyline points="(.*?)"', page)] == [True] * 4
