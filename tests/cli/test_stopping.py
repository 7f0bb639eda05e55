"""Stopping `rerail run`, and going on with another number of workers."""

import signal

import psutil

from tests.launching import (
    SCRIPTS,
    committed_steps,
    free_port,
    metric,
    rerail,
    started,
    steps_of,
    wait_for,
    wait_for_steps,
)


def alive(processes):
    return [it for it in processes if it.is_running() and it.status() != psutil.STATUS_ZOMBIE]


def test_ctrl_c_loses_no_step_and_neither_it_nor_a_sigkill_leaves_a_process(tmp_path):
    folder, port, scratch = tmp_path / "runs/paced", free_port(), tmp_path / "scratch"
    scratch.mkdir()
    options = {"cwd": tmp_path, "env": {"TMPDIR": str(scratch)}, "cold": True}
    script = (SCRIPTS / "paced.py", "--arrays")
    with started("run", "--metrics-port", port, *script, **options) as command:
        wait_for_steps(folder, 15)
        wait_for(lambda: metric(port, "rerail_step", rank="1") and metric(port, "rerail_checkpoint_step"), "metrics")
        assert metric(port, "rerail_job_phase", phase="Running") == 1
        assert "is in use by another run" in rerail("run", *script, cwd=tmp_path, expect=1).stderr
        family = command.children(recursive=True)
        command.send_signal(signal.SIGINT)
        assert command.wait(60) == 130
    assert len(family) == 6  # two each of agents, standbys and trainers
    wait_for(lambda: not alive(family), "the workers to end", 10)
    _, stopped = steps_of(folder)[-1]
    assert committed_steps(folder)[-1] == stopped < 1000

    with started("run", "--workers=1", *script, **options) as command:
        wait_for_steps(folder, 3, session=2)
        family = command.children(recursive=True)
        command.kill()
    wait_for(lambda: not alive(family), "the workers to end", 10)
    assert next(step for session, step in steps_of(folder) if session == 2) == stopped + 1
    said = (tmp_path / "output").read_text()
    assert f"resuming {folder} from step {stopped}" in said
    assert "1 workers, not 2" in said
    assert not list(scratch.glob("rerail-*"))
