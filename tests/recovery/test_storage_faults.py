"""Faults of the storage, under real workers."""

import errno
import os
import shutil
import signal

import pytest

import rerail as library
from rerail.rundir import stores
from tests.feeds.interrupted import X, Y, linear
from tests.launching import (
    SCRIPTS,
    committed_steps,
    exported_weights,
    free_port,
    in_process,
    metric,
    rerail,
    resumed_steps,
    started,
    steps_of,
    wait_for,
)
from tests.recoveries import recoveries
from tests.wording import says

OPTIONS = ("--checkpoint-every=10steps", "--keep=2")
PACED = (SCRIPTS / "paced.py", "--epochs=3")


def test_a_copy_that_is_rolled_back_and_damaged_falls_back_and_ends_with_the_same_bits(undisturbed_run, tmp_path):
    folder, port = shutil.copytree(undisturbed_run, tmp_path / "run"), free_port()
    in_process("checkpoints", "rollback", folder, "--step=70")
    part = next(folder.glob("step-000000070_*/model.data-00001-of-00002"))
    part.write_bytes(bytes([part.read_bytes()[0] ^ 1]) + part.read_bytes()[1:])

    arguments = "--dir", folder, "--metrics-port", port, *OPTIONS, *PACED
    with started("run", *arguments, cwd=tmp_path, goes_back=True) as command:
        wait_for(lambda: metric(port, "rerail_job_checkpoint_fallbacks_total") == 1, "the metric")
        (folder / "files/hurry").touch()
        assert command.wait(120) == 0
    assert says((tmp_path / "output").read_text(), f"{part.name} ... checksum ... step 60")
    assert resumed_steps(folder) == [0, 70, 60]
    assert [step for session, step in steps_of(folder) if session == 3] == list(range(61, 151))
    assert exported_weights(folder / "export/model.keras") == exported_weights(undisturbed_run / "export/model.keras")


def test_training_goes_on_while_writes_fail_but_the_job_does_not_succeed_without_its_last(tmp_path):
    folder, port = tmp_path / "run", free_port()
    script = (SCRIPTS / "paced.py", "--fault=disk", "--epochs=10")
    with started(
        "run", "--dir", folder, "--metrics-port", port, "--backoff-limit=1", *OPTIONS, *script, cwd=tmp_path
    ) as command:
        wait_for(lambda: metric(port, "rerail_checkpoint_step") >= 20, "two checkpoints")
        for failures, number in enumerate((errno.EIO, errno.ESTALE), 1):
            (folder / "files/errno").write_text(str(number))
            wait_for(lambda count=failures: metric(port, "rerail_checkpoint_failures_total") >= count, "a failed write")
        good = committed_steps(folder)
        assert metric(port, "rerail_checkpoint_failing") == 1
        assert len(good) >= 2
        assert steps_of(folder)[-1] > (1, good[-1] + 10)

        (folder / "files/errno").unlink()
        wait_for(lambda: metric(port, "rerail_checkpoint_failing") == 0, "a write to succeed again")
        (folder / "files/errno").write_text(str(errno.EROFS))
        (folder / "files/hurry").touch()
        assert command.wait(120) == 1
    said = (tmp_path / "output").read_text()
    assert "are failing; training goes on" in said
    assert says(said, f"not save step 500 ... {folder} ... rank 0: [Errno 30]")
    assert steps_of(folder) == [(1, step) for step in range(1, 501)]
    in_process("checkpoints", "verify", folder)


def test_a_run_whose_directory_is_removed_does_not_start_again_in_silence(tmp_path):
    folder, port = tmp_path / "run", free_port()
    with started(
        "run", "--workers=1", "--dir", folder, "--metrics-port", port, *OPTIONS, *PACED, cwd=tmp_path
    ) as command:
        wait_for(lambda: metric(port, "rerail_job_step") > 20, "a checkpoint")
        trainer = int((folder / "files/pid-0").read_text())
        os.kill(trainer, signal.SIGSTOP)
        shutil.rmtree(folder.rename(tmp_path / "gone"))
        os.kill(trainer, signal.SIGCONT)
        assert command.wait(120) == 1
    assert f"run directory {folder} is gone" in (tmp_path / "output").read_text()


def test_workers_that_do_not_see_the_same_directory_fail_at_the_start(tmp_path):
    (tmp_path / "apart.py").write_text(
        "import keras, numpy, rerail\n"
        "from rerail.session.identity import current\n"
        "if rerail.rank():\n"
        "    current().settings = type(current().settings)(directory='.', volume='the claim training')\n"
        "model = keras.Sequential([keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\n"
        "rerail.fit(model, numpy.ones((4, 1)), numpy.ones(4))\n"
    )
    said = rerail("run", "apart.py", cwd=tmp_path, expect=1).stderr
    assert says(said, "rank 1 does not see ... claim training")


def test_a_job_whose_export_cannot_be_published_exports_again(tmp_path):
    (tmp_path / "once.py").write_text(
        "import keras, numpy, os, rerail\n"
        "model = keras.Sequential([keras.layers.Dense(1)])\n"
        "model.compile('sgd', 'mse')\n"
        "rerail.fit(model, numpy.ones((4, 1)), numpy.ones(4))\n"
        "rerail.export(model)\n"
        "if os.environ['RERAIL_SESSION'].startswith('0001'):\n"
        "    next(rerail.directory().parent.rglob('model.keras')).unlink()\n"
    )
    said = rerail("run", "--workers=1", "--dir=run", "once.py", cwd=tmp_path).stderr
    assert f"could not write {tmp_path}/run/export" in said
    assert "after 1 restarts" in said
    assert (resumed_steps(tmp_path / "run"), recoveries(tmp_path / "run")) == ([0, 1], [])  # it trains nothing again
    assert exported_weights(tmp_path / "run/export/model.keras")


@pytest.mark.parametrize("outage", [None, "worker-0.json", "model.index"], ids=["none", "in a write", "in the commit"])
def test_an_outage_is_not_taken_for_a_checkpoint_that_needs_more_grace(restart, tmp_path, monkeypatch, capsys, outage):
    write, faults = stores.FolderStore.write, [OSError(errno.EIO, "away")]

    def failing_once(store, path, chunks):
        if outage and path.endswith(outage) and faults:
            raise faults.pop()
        return write(store, path, chunks)

    monkeypatch.setattr(stores.FolderStore, "write", failing_once)
    restart(tmp_path, grace_seconds=0)
    library.fit(linear(), X[:1], Y[:1], verbose=0)
    assert committed_steps(tmp_path) == [1]
    assert [bool(faults), "terminationGracePeriodSeconds" in capsys.readouterr().err] == [not outage] * 2
