"""A whole job on a real S3 server, with kills, with the server going away, and through a proxy that injects errors."""

import io
import itertools
import os
import signal

import pytest

from rerail.rundir import journal, stores
from rerail.rundir.directory import RunDirectory
from tests.launching import AWKWARD, SCRIPTS, exported_weights, free_port, metric, rerail, started, wait_for

SCRIPT = """
import os, sys, time, keras, numpy as np, rerail
from pathlib import Path
signals, files = Path(sys.argv[1]), rerail.directory()
with rerail.rank_zero_first():
    if rerail.rank() == 0:
        diary = open(files / "diary", "a", buffering=1)
        diary.write("begun\\n")
x = np.random.default_rng(0).normal(size=(400, 4)).astype("float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
def wait(batch, _):
    while batch == 15 and rerail.rank() == 0 and (signals / "halt").exists():
        (signals / "halted").touch()
        time.sleep(0.02)
    (signals / "hurry").exists() or time.sleep(0.1)
pace = keras.callbacks.LambdaCallback(
    on_train_begin=lambda _: (signals / f"pid-{rerail.rank()}").write_text(str(os.getpid())),
    on_epoch_end=lambda epoch, _: rerail.rank() or diary.write(f"{epoch}\\n"),
    on_train_batch_end=wait,
)
writers = [keras.callbacks.CSVLogger(files / "log.csv"), keras.callbacks.ModelCheckpoint(files / "deep/best.keras")]
rerail.fit(model, x, x.sum(1), batch_size=20, epochs=40, verbose=0, callbacks=[pace, *writers])
keras.saving.load_model(files / "deep/best.keras")
(files / f"loaded-by-{rerail.rank()}").write_text("yes")
"""


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """An undisturbed run on a local disk."""
    home = tmp_path_factory.mktemp("calm")
    (home / "train.py").write_text(SCRIPT)
    (home / "hurry").touch()
    rerail("run", "--dir=local", "train.py", ".", cwd=home)
    return home / "local"


def assert_it_ended_like(calm, server, url):
    exported = io.BytesIO(server.files.cat(f"{url}/export/model.keras"))
    assert exported_weights(exported) == exported_weights(calm / "export/model.keras")
    assert server.files.cat(f"{url}/files/log.csv") == (calm / "files/log.csv").read_bytes()
    assert server.files.cat(f"{url}/files/loaded-by-1") == b"yes"


def test_an_understudy_gets_the_files_that_were_written_while_it_waited(server, calm, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    port, url = free_port(), "s3://bucket/understudied"
    options = ("--understudy", "--dir", url, "--checkpoint-every=10steps", "--metrics-port", port)
    with started("run", *options, "train.py", tmp_path, cwd=tmp_path, env=server.env, cold=True) as run:
        wait_for(lambda: metric(port, "rerail_understudy_ready"), "the understudy")
        step = metric(port, "rerail_step")
        wait_for(lambda: metric(port, "rerail_checkpoint_step") > step + 20, "another epoch's row")
        (tmp_path / "halt").touch()  # between two epochs the others could not wait for it
        wait_for((tmp_path / "halted").exists, "the middle of an epoch")
        waiting = [process.pid for process in run.children(recursive=True)]
        os.kill(first := int((tmp_path / "pid-0").read_text()), signal.SIGKILL)
        (tmp_path / "halt").unlink()
        wait_for(lambda: metric(port, "rerail_job_recovery_seconds"), "the recovery")
        assert first != int((tmp_path / "pid-0").read_text()) in waiting
        (tmp_path / "hurry").touch()
        assert run.wait(120) == 0
    assert_it_ended_like(calm, server, url)
    assert set(server.files.cat(f"{url}/files/diary").split()) == set((calm / "files/diary").read_bytes().split())
    assert rerail("report", url, "--json", cwd=tmp_path, env=server.env).json()["sessions"][-1]["resumed"] > step + 20


def test_a_job_lives_on_s3_through_outages_at_its_start_in_a_recovery_and_at_its_end(server, proxy, calm, tmp_path):
    def waits():
        return (tmp_path / "output").read_text().count(f"waiting for storage at {url} (")

    (tmp_path / "train.py").write_text(SCRIPT)
    port, url = free_port(), "s3://bucket/team/run"
    options = ("--dir", url, "--checkpoint-every=2s", "--metrics-port", port)
    command, fault = ("run", *options, "train.py", tmp_path), proxy.inject(status=500, match="probe", once_each=True)
    with started(*command, cwd=tmp_path, env=proxy.env) as run:
        saved = wait_for(lambda: (step := metric(port, "rerail_checkpoint_step")) > 25 and step, "a checkpoint")
        assert fault.hits >= 3, "the command's probe and each agent's"
        assert "in use by another run" in rerail(*command, cwd=tmp_path, env=server.env, expect=1).stderr

        server.stop()
        before = metric(port, "rerail_step")
        wait_for(lambda: metric(port, "rerail_checkpoint_failing"), "checkpoints to fail")
        assert (metric(port, "rerail_step") > before, waits()) == (True, 0)
        os.kill(int((tmp_path / "pid-0").read_text()), signal.SIGKILL)
        wait_for(waits, "the recovery to wait")
        server.start()
        wait_for(lambda: metric(port, "rerail_job_recovery_seconds"), "the recovery")
        assert saved < metric(port, "rerail_step") < 800

        proxy.inject(status=503, match="PUT .*step-000000800.*/manifest")
        said = waits()
        (tmp_path / "hurry").touch()
        wait_for(lambda: waits() > said, "the last checkpoint to wait")
        fault = proxy.inject(status=502, match="/export", once_each=True)
        assert run.wait(120) == 0
        assert fault.hits

    assert "after 1 restarts" in (tmp_path / "output").read_text()
    assert_it_ended_like(calm, server, url)
    assert [result["problem"] for result in rerail("checkpoints", "verify", url, "--json", env=server.env).json()] == [
        None
    ] * 3
    sessions = rerail("report", url, "--json", cwd=tmp_path, env=server.env).json()["sessions"]
    assert sessions[-1]["resumed"] >= saved


def test_the_first_checkpoint_waits_for_the_store_and_auto_leaves_a_slow_one_idle(store, proxy, tmp_path):
    def commits():
        return [entry for _, entry in itertools.chain(*journal.read(store).values()) if entry.event == "commit"]

    (tmp_path / "train.py").write_text(SCRIPT)
    url = store.location
    proxy.inject(status=503, match="PUT .*/step-")
    with started("run", "--workers=1", "--dir", url, "train.py", tmp_path, cwd=tmp_path, env=proxy.env):
        said = f"rerail: warning: waiting for storage at {url} (HTTP 503"
        wait_for(lambda: said in (tmp_path / "output").read_text(), "the event", 60)
        proxy.inject(delay=0.25, match="PUT .*/step-")
        first, second, third = wait_for(lambda: len(found := commits()) > 2 and found[:3], "three commits")
    uploads = sum(f"/step-{second.step:09d}" in request for request, _ in proxy.requests if request.startswith("PUT"))
    assert (first.step, uploads >= 5) == (1, True)
    assert third.time - second.time > 4 * uploads * 0.25
    assert second.step < 400, "the wait for the first is no reason to put it off"


@pytest.mark.parametrize(
    ("url", "change"), [("s3://absent/run", {}), ("s3://bucket/run", {"AWS_SECRET_ACCESS_KEY": "wrong"})]
)
def test_a_missing_bucket_and_a_wrong_key_get_one_message(server, url, change):
    said = rerail("run", "--dir", url, SCRIPTS / "paced.py", env=server.env | change, expect=1).stderr
    assert said.startswith(f"rerail: error: cannot write to {url}")
    assert "Traceback" not in said


def test_a_url_of_any_name_resumes_and_keeps_the_users_objects_and_its_neighbours(server, store, tmp_path):
    (tmp_path / "short.py").write_text(
        "import keras, numpy, rerail, sys\n"
        "model = keras.Sequential([keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\n"
        "rerail.fit(model, numpy.ones((4, 1)), numpy.ones(4), batch_size=1, epochs=int(sys.argv[1]))\n"
    )
    neighbour = "units=6 ab 100%s {0} é/export/model.keras"  # which the run's name matches as a pattern
    theirs = [f"{AWKWARD}/export/table.csv", f"{AWKWARD}/checkpoint/notes.txt", neighbour]
    for name in theirs:
        store.write(name, [b"mine"])
    options = ("--workers=1", "--dir", url := f"{store.location}/{AWKWARD}", "--checkpoint-every=1steps", "--keep=2")
    for more in (["short.py", 1], ["short.py", 2], ["--fresh", "short.py", 1]):
        said = rerail("run", *options, *more, cwd=tmp_path, env=server.env).stderr
        assert said.endswith(f"after 0 restarts; the model is in {url}/export\n")
        assert ("resumed from step 4" in said) == (more[1] == 2)
    assert [stores.read(store, name) for name in theirs] == [b"mine"] * 3
    assert [name.step for name in RunDirectory.at(url).found()] == [3, 4, 4, 7, 8]
