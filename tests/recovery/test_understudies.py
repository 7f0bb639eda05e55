"""One waiting trainer, which takes whichever rank is lost."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from tests.launching import (
    SCRIPTS,
    environment,
    exported_weights,
    fetch,
    free_port,
    metric,
    read_lines,
    rerail,
    started,
    wait_for,
)
from tests.recoveries import recoveries
from tests.recovery import soak

EVERY, HALTS, VICTIMS = 10, (35, 65, 95), (1, 0, 1)
COMMAND = (f"--checkpoint-every={EVERY}steps", SCRIPTS / "understudied.py")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """Two kills that an understudy takes over from, and one after it has failed."""
    home, port = tmp_path_factory.mktemp("understudied"), free_port()
    (files := home / "run/files").mkdir(parents=True)
    for step in HALTS:
        (files / f"halt-{step}").touch()
    seen = SimpleNamespace(folder=home / "run", files=files, kills=[], before=[])

    def sessions():
        return len(list(home.glob("run/sessions/*.json")))

    with started("run", "--understudy", "--dir=run", "--metrics-port", port, *COMMAND, cwd=home, cold=True) as command:
        for session, (step, rank) in enumerate(zip(HALTS, VICTIMS, strict=True), 1):

            def halted(step=step, rank=rank):
                return [note for note in read_lines(files / f"steps-{rank}.jsonl") if note["step"] == step]

            (line,) = wait_for(halted, "a halt")
            if session < 3:
                wait_for(lambda: metric(port, "rerail_understudy_ready"), "the understudy")
                if session == 2:
                    (files / "spoilt").touch()
            else:
                wait_for(lambda: "understudy ended" in (home / "output").read_text(), "the warning")
                wait_for(lambda: len(command.children(recursive=True)) == 8, "the understudy to be ended")
                (files / "spoilt").unlink()
            seen.before.append(
                SimpleNamespace(
                    output=(home / "output").read_text(),
                    sessions=sessions(),
                    writers=len(read_lines(files / "writers.jsonl")),
                    ranks=fetch(f"http://127.0.0.1:{port}/metrics").count("\nrerail_rank{"),
                    family=command.children(recursive=True),
                )
            )
            seen.kills.append(time.time())
            os.kill(line["pid"], signal.SIGKILL)
            (files / f"halt-{step}").unlink()
            wait_for(lambda session=session: sessions() > session, "the next session")
        assert command.wait(120) == 0
    seen.output = (home / "output").read_text()
    return seen


def test_the_bits_and_the_log_are_those_of_an_undisturbed_run_without_them(seen, tmp_path):
    rerail("run", "--dir", tmp_path, *COMMAND)
    assert exported_weights(seen.folder / "export/model.keras") == exported_weights(tmp_path / "export/model.keras")
    assert (seen.files / "log.csv").read_text() == (tmp_path / "files/log.csv").read_text()
    assert "after 3 restarts" in seen.output
    first_steps = [recovery.first_step for recovery in recoveries(seen.folder)]
    assert [halt <= step <= halt + 1 for halt, step in zip(HALTS, first_steps, strict=True)] == [True] * 3


def test_the_step_was_traced_before_the_kill_unless_the_understudy_failed(seen):
    ahead = []
    for session, (kill, rank) in enumerate(zip(seen.kills, VICTIMS, strict=True), 2):
        line = next(note for note in read_lines(seen.files / f"steps-{rank}.jsonl") if note["session"] == session)
        ahead.append((line["started"] < kill, line["traced"] < kill))
    assert ahead == [(True, True), (True, True), (False, False)]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_survivor_keeps_its_process(seen, rank):
    assert len({note["pid"] for note in read_lines(seen.files / f"steps-{rank}.jsonl")}) == 1 + VICTIMS.count(rank)


def test_while_it_waits_it_shows_no_output_records_no_session_and_opens_no_writer(seen):
    for session, (before, rank) in enumerate(zip(seen.before, VICTIMS, strict=True), 1):
        assert (before.sessions, before.writers) == (session, 1 + VICTIMS[: session - 1].count(0))
        assert f"session {session + 1} begins" not in before.output
        assert f"session {session + 1} begins" in seen.output
        (log,) = seen.folder.glob(f"logs/session-{session + 1:04d}-*_rank-{rank}.log")
        assert log.read_text().count("begins") == 1


def test_a_failed_one_is_named_once(seen):
    assert seen.output.count("understudy ended: ValueError: the data is locked") == 1


def test_a_worker_that_has_become_the_spare_shows_no_rank(seen):
    assert [moment.ranks for moment in seen.before] == [2, 2, 2]


def test_there_is_one_and_no_process_is_left_over(seen):
    assert len(seen.before[1].family) == 9  # three each of agents and standbys, two trainers and the understudy
    family = [process for before in seen.before for process in before.family]
    wait_for(
        lambda: all(not process.is_running() or process.status() == "zombie" for process in family), "them to end", 10
    )


@pytest.fixture
def understudied(tmp_path, monkeypatch):
    """Trains a script that waits for an understudy before each fault. Returns the status, and where each waited."""
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    (ready := tmp_path / "run/files/ready").mkdir(parents=True)

    def say_when_ready(job):
        if (planned := job.status.understudies) and any(
            pod.agent and pod.agent.understudy and (pod.agent.understudy.ready or pod.agent.understudy.failure)
            for pod in job.pods()
        ):
            (ready / str(int(planned.session[:4]) - 1)).touch()

    def train(*arguments, not_healed=(), **settings):
        status, events = soak.train(tmp_path / "run", *arguments, on_turn=say_when_ready, understudy=True, **settings)
        assert status.phase == "Succeeded", status.message
        troubles = [event.message for event in events if event.reason in ("UnderstudyFailed", "NotHealed")]
        assert len(troubles) == len(not_healed), troubles
        assert all(cause in trouble for cause, trouble in zip(not_healed, troubles, strict=True)), troubles
        return status, [event.message for event in events if event.reason == "UnderstudyWaits"]

    return train


def test_each_way_to_learn_the_rank_waits_for_the_true_one(understudied, tmp_path):
    status, waits = understudied(3, script=str(SCRIPTS / "asking.py"))
    learnt = [(line["rank"], line["learnt"], line["chief"]) for line in read_lines(tmp_path / "run/files/learnt.jsonl")]
    assert learnt[3:] == [(rank, rank, False) for rank in (2, 1, 2, 1, 2)]
    assert status.healings == 5
    assert len(set(waits)) == 5
    assert all("of asking.py" in wait for wait in waits)


def test_one_that_reads_tf_config_after_it_has_joined_writes_for_itself(understudied, tmp_path):
    status, waits = understudied(2, script=str(SCRIPTS / "asking_late.py"))
    assert (tmp_path / "run/files/whole").read_text() == "of rank 0, of rank 1"
    assert (status.healings, status.restarts, waits) == (1, 1, [])


@pytest.mark.long
@pytest.mark.parametrize("stage", ["turns", "sequence", "shards", "generator"])
def test_it_serves_in_the_stage_that_it_has_traced_and_in_a_later_one(understudied, tmp_path, stage):
    status, waits = understudied(2, f"{stage},sparse", 2, f"{stage}:step:5:1", "sparse:step:5:0")
    soak.train(tmp_path / "calm", 2, f"{stage},sparse", 2, heal=False)
    assert soak.outcome(tmp_path / "run") == soak.outcome(tmp_path / "calm")
    assert (status.healings, bool(waits)) == (2, stage == "shards")


def test_a_jobs_only_worker_has_it_in_its_own_pod(understudied, tmp_path):
    status, _ = understudied(1, "rows", 2, "rows:step:15:0", every="5steps")
    soak.train(tmp_path / "calm", 1, "rows", 2)
    assert soak.outcome(tmp_path / "run") == soak.outcome(tmp_path / "calm")
    assert status.restarts == 1
    assert 5 <= status.sessions[-1].resumed_step < 15


@pytest.mark.long
@pytest.mark.parametrize("version", [(), ("3.99.0",)], ids=["a tested Keras", "one that needs the self-test"])
def test_a_table_of_rank_0_alone_means_a_restart_that_gives_each_callback_its_own(understudied, tmp_path, version):
    script = str(SCRIPTS / "counting_tables.py")
    status, _ = understudied(2, *version, script=script, every="5steps", not_healed=["lookup table"])
    counts = {line["rank"]: line["counts"] for line in read_lines(tmp_path / "run/files/counts.jsonl")}
    assert (status.restarts, counts) == (1, {0: [20, 2000], 1: [0, 2000]})
    assert 5 <= status.sessions[-1].resumed_step <= 13
