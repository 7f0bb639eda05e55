"""Stopping `rerail run`, and going on with another number of workers."""

import signal

import psutil
import pytest

from tests.launching import (
    SCRIPTS,
    committed_steps,
    exported_weights,
    free_port,
    long,
    metric,
    rerail,
    resumed_steps,
    started,
    steps_of,
    wait_for,
    wait_for_steps,
)


def alive(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def family():
    """For the processes that a test has seen. Stopped ones would outlive a test that fails."""
    yield (processes := [])
    for process in alive(processes):
        process.kill()


def worker(folder, rank):
    """Its agent, standby and trainer."""
    trainer = psutil.Process(int((folder / f"files/pid-{rank}").read_text()))
    return trainer.parent().parent(), trainer.parent(), trainer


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


def test_stopped_agents_are_replaced_and_ctrl_c_meanwhile_saves_the_survivors_steps(undisturbed_run, tmp_path, family):
    folder, scratch = tmp_path / "runs/paced", tmp_path / "scratch"
    scratch.mkdir()
    options = {"cwd": tmp_path, "env": {"TMPDIR": str(scratch)}, "cold": True}
    arguments = ("run", "--checkpoint-every=1h", SCRIPTS / "paced.py", "--epochs=3", "--plot")
    with started(*arguments, **options) as command:
        wait_for_steps(folder, 15)
        family += command.children(recursive=True)
        for process in worker(folder, 1):
            process.suspend()
        wait_for(lambda: "its agent gave no sign of life" in (tmp_path / "output").read_text(), "the verdict", 30)
        _, reached = steps_of(folder)[-1]
        assert max(committed_steps(folder), default=0) < 15
        command.send_signal(signal.SIGINT)
        wait_for(lambda: family.extend(command.children(recursive=True)) or len(set(family)) >= 8, "a new worker", 30)
        assert command.wait(120) == 130
    assert not alive(family)
    assert not list(scratch.glob("rerail-*"))
    _, stopped = steps_of(folder)[-1]
    assert reached <= committed_steps(folder)[-1] == stopped < 150

    # Rank 0's script ends while its agent and standby are stopped.
    (folder / "files/hurry").touch()
    with started(*arguments, **options) as command:
        wait_for(lambda: committed_steps(folder)[-1] == 150, "the last step")
        family += command.children(recursive=True)
        for process in worker(folder, 0)[:2]:
            process.suspend()
        (folder / "files/plotted").touch()
        assert command.wait(120) == 0
    assert not alive(family)
    assert [step for _, step in steps_of(folder)] == list(range(1, 151))
    assert stopped in resumed_steps(folder)
    assert exported_weights(folder / "export/model.keras") == exported_weights(undisturbed_run / "export/model.keras")


@pytest.mark.parametrize("first", [long("the loss"), long("Ctrl-C")])
def test_ctrl_c_around_the_loss_of_an_agent_saves_the_survivors_steps(tmp_path, family, first):
    folder = tmp_path / "runs/paced"
    with started("run", "--checkpoint-every=1h", SCRIPTS / "paced.py", cwd=tmp_path, cold=True) as command:
        wait_for_steps(folder, 15)
        family += command.children(recursive=True)
        agent, standby, trainer = worker(folder, 1)
        if first == "Ctrl-C":  # rank 0 is told to pause, and cannot without rank 1
            for process in (agent, standby, trainer):
                process.suspend()
        else:
            standby.suspend()
            agent.kill()
            wait_for(lambda: "status -9" in (tmp_path / "output").read_text(), "the verdict", 30)
        assert max(committed_steps(folder), default=0) < 15
        command.send_signal(signal.SIGINT)
        assert command.wait(120) == 130
    assert not alive(family)
    assert 15 <= committed_steps(folder)[-1] == steps_of(folder)[-1][1] < 1000
