"""A file system that is really full."""

import contextlib
import os
import re
import signal
import subprocess

import pytest
import tensorflow  # noqa: F401 - or `checkpoints verify` would take seconds to load it while the run goes on

from tests.launching import (
    SCRIPTS,
    committed_steps,
    exported_weights,
    free_port,
    in_process,
    long,
    metric,
    started,
    steps_of,
    wait_for,
)


@pytest.fixture
def disk(tmp_path):
    if os.geteuid():
        pytest.skip("mounting a small file system takes root")
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_training_goes_on_and_nothing_good_is_deleted(disk, tmp_path, undisturbed_run):
    (tmp_path / "files").mkdir()
    (disk / "files").symlink_to(tmp_path / "files")  # the script's own notes must not fail
    port, script = free_port(), (SCRIPTS / "paced.py", "--epochs=3")
    with started(
        "run", "--dir", disk, "--checkpoint-every=10steps", "--metrics-port", port, *script, cwd=tmp_path
    ) as run:
        wait_for(lambda: metric(port, "rerail_checkpoint_step") >= 20, "two checkpoints")
        with contextlib.suppress(OSError):
            (disk / "ballast").write_bytes(bytes(16 << 20))
        wait_for(lambda: metric(port, "rerail_checkpoint_failing"), "checkpoints to fail")
        assert committed_steps(disk)[:2] == [10, 20]
        in_process("checkpoints", "verify", disk)
        (disk / "ballast").unlink()
        (disk / "files/hurry").touch()
        assert run.wait(120) == 0
    assert "after 0 restarts" in (tmp_path / "output").read_text()
    assert exported_weights(disk / "export/model.keras") == exported_weights(undisturbed_run / "export/model.keras")


@pytest.mark.parametrize("lost", [1, long(0)])
def test_a_survivor_keeps_its_steps_through_a_kill_on_a_full_disk(disk, tmp_path, undisturbed_run, lost):
    (tmp_path / "files").mkdir()
    (disk / "files").symlink_to(tmp_path / "files")
    with started(
        "run", "--dir", disk, "--checkpoint-every=10steps", SCRIPTS / "paced.py", "--epochs=3", cwd=tmp_path
    ) as run:

        def said(words):
            assert run.poll() is None
            return words in (tmp_path / "output").read_text()

        wait_for(lambda: committed_steps(disk), "a checkpoint")
        for name in ("ballast", "more"):  # pruning may have freed some
            with contextlib.suppress(OSError):
                (disk / name).write_bytes(bytes(16 << 20))
            wait_for(lambda: said("are failing"), "a checkpoint to fail")
        _, reached = steps_of(disk)[-1]
        os.kill(int((disk / f"files/pid-{lost}").read_text()), signal.SIGKILL)
        wait_for(lambda: said(f"waiting for storage at {disk} (No space left on device)"), "the job to wait")
        assert committed_steps(disk)[-1] < reached < 150
        (disk / "ballast").unlink()
        (disk / "files/hurry").touch()
        assert run.wait(120) == 0
    output = (tmp_path / "output").read_text()
    assert "so no checkpoint was needed" in output
    assert int(re.search(r"resumed from step (\d+)", output)[1]) >= reached
    assert exported_weights(disk / "export/model.keras") == exported_weights(undisturbed_run / "export/model.keras")
