"""Output that cannot be written stops neither the training nor a checkpoint."""

import os
import pty
import signal
import subprocess

import pytest

from tests.launching import RERAIL, SCRIPTS, committed_steps, environment, long, steps_of, wait_for, wait_for_steps

NOISY = "import runpy, sys; print('x' * 300_000); sys.path.insert(0, {folder!r}); runpy.run_path({script!r})"


def start(folder, output, *arguments, **options):
    """The script first prints more than a pipe holds."""
    (folder / "train.py").write_text(NOISY.format(folder=str(SCRIPTS), script=str(SCRIPTS / "paced.py")))
    command = [RERAIL, "run", "--workers=1", "--dir=run", "--checkpoint-every=1h", "train.py", *arguments]
    process = subprocess.Popen(
        command, cwd=folder, env=environment(), stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
    )
    os.close(output)
    return process


@pytest.mark.parametrize("kind", ["pipe", "terminal"])
def test_a_run_whose_reader_never_reads_and_then_goes_stops_at_a_checkpoint(tmp_path, kind):
    def heed_hang_ups():  # even if the tests run under nohup
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    reader, output = os.pipe() if kind == "pipe" else pty.openpty()
    with start(tmp_path, output, preexec_fn=heed_hang_ups) as command:
        try:
            wait_for_steps(tmp_path / "run", 5)
            os.close(reader)
            for number in [signal.SIGINT] if kind == "pipe" else [signal.SIGHUP] * 2:
                command.send_signal(number)
                wait_for(lambda: len(steps_of(tmp_path / "run")) > 5, "a step")
            assert command.wait(60) == 130
        finally:
            command.kill()
    assert 5 <= committed_steps(tmp_path / "run")[-1] == steps_of(tmp_path / "run")[-1][1] < 1000


@pytest.mark.parametrize("hang_up", [False, long(True)], ids=["alone", "under nohup"])
def test_a_log_on_a_full_disk_fails_no_run(tmp_path, hang_up):
    def ignore_hang_ups():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    with start(tmp_path, os.open("/dev/full", os.O_WRONLY), "--epochs=2", preexec_fn=ignore_hang_ups) as command:
        try:
            wait_for_steps(tmp_path / "run", 2)
            if hang_up:
                command.send_signal(signal.SIGHUP)
            (tmp_path / "run/files/hurry").touch()
            assert command.wait(120) == 0
        finally:
            command.kill()
    assert (tmp_path / "run/export/model.keras").exists()
    assert committed_steps(tmp_path / "run")[-1] == 100
