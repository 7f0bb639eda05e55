"""Two kills that understudies take over from, and one after they have failed."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from tests.launching import (
    SCRIPTS,
    exported_weights,
    free_port,
    metric,
    read_lines,
    rerail,
    resumed_steps,
    started,
    wait_for,
)

EVERY, HALTS = 10, (35, 65, 95)
COMMAND = (f"--checkpoint-every={EVERY}steps", SCRIPTS / "understudied.py")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("understudied"), free_port()
    (files := home / "run/files").mkdir(parents=True)
    for step in HALTS:
        (files / f"halt-{step}").touch()
    seen = SimpleNamespace(folder=home / "run", files=files, kills=[], before=[])

    with started("run", "--understudy", "--dir=run", "--metrics-port", port, *COMMAND, cwd=home, cold=True) as command:
        for session, step in enumerate(HALTS, 1):

            def halted(step=step):
                return [it for it in read_lines(files / "steps-1.jsonl") if it["step"] == step]

            (line,) = wait_for(halted, "a halt")
            if session < 3:
                wait_for(lambda: all(metric(port, "rerail_understudy_ready", rank=it) for it in "01"), "understudies")
                if session == 2:
                    (files / "spoilt").touch()
            else:
                wait_for(lambda: "understudy ended" in (home / "output").read_text(), "the warning")
                wait_for(lambda: len(command.children(recursive=True)) == 6, "rank 0's understudy to be ended")
                (files / "spoilt").unlink()
            seen.before.append(
                SimpleNamespace(
                    output=(home / "output").read_text(),
                    sessions=len(resumed_steps(home / "run")),
                    writers=len(read_lines(files / "writers.jsonl")),
                    family=command.children(recursive=True),
                )
            )
            seen.kills.append(time.time())
            os.kill(line["pid"], signal.SIGKILL)
            (files / f"halt-{step}").unlink()
            wait_for(lambda session=session: len(resumed_steps(home / "run")) > session, "the next session")
        assert command.wait(120) == 0
    seen.output = (home / "output").read_text()
    return seen


def test_the_bits_and_the_log_are_those_of_an_undisturbed_run_without_them(seen, tmp_path):
    rerail("run", "--dir", tmp_path, *COMMAND)
    assert exported_weights(seen.folder / "export/model.keras") == exported_weights(tmp_path / "export/model.keras")
    assert (seen.files / "log.csv").read_text() == (tmp_path / "files/log.csv").read_text()
    for halt, resumed in zip(HALTS, resumed_steps(seen.folder)[1:], strict=True):
        assert halt - 2 * EVERY < resumed < halt


@pytest.mark.parametrize("rank", [0, 1])
def test_the_script_had_begun_before_the_kill_unless_its_understudy_failed(seen, rank):
    began = {it["session"]: it["started"] for it in read_lines(seen.files / f"steps-{rank}.jsonl")}
    assert [began[session] < kill for session, kill in enumerate(seen.kills, 2)] == [True, True, False]


def test_while_they_wait_they_show_no_output_record_no_session_and_open_no_writer(seen):
    for session, before in enumerate(seen.before, 1):
        assert (before.sessions, before.writers) == (session, session)
        assert f"session {session + 1} begins" not in before.output
        assert f"session {session + 1} begins" in seen.output
        (log,) = seen.folder.glob(f"logs/session-{session + 1:04d}-*_rank-0.log")
        assert log.read_text().count("begins") == 1


def test_a_failed_one_is_named_once_and_costs_no_restart(seen):
    assert seen.output.count("rank 1's understudy ended: ValueError: the data is locked") == 1
    assert "after 3 restarts" in seen.output


def test_no_process_is_left_over(seen):
    assert len(seen.before[1].family) == 8  # two each of agents, standbys, trainers and understudies
    family = [it for before in seen.before for it in before.family]
    wait_for(lambda: all(not it.is_running() or it.status() == "zombie" for it in family), "them to end", 10)
