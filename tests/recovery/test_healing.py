"""Losses that the survivors heal, and losses that they must not, against an undisturbed run."""

import errno
import shutil
import signal

import pytest

from rerail.rundir.directory import RunDirectory
from rerail_cli.report import run_history
from tests.launching import SCRIPTS, environment, long, read_lines
from tests.recoveries import recoveries
from tests.recovery import soak

STAGES, EPOCHS = "rows,turns,sequence,shards", 4


@pytest.fixture(scope="module", autouse=True)
def _forked_standbys():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment().items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    status, _ = soak.train(folder := tmp_path_factory.mktemp("calm"), 3, STAGES, EPOCHS, heal=False)
    outcome = soak.outcome(folder)
    assert (status.phase, len(outcome)) == ("Succeeded", 11)
    return outcome


def sessions_of(folder, *arguments, **settings):
    seen = {}
    status, events = soak.train(
        folder,
        *arguments,
        on_turn=lambda job: seen.update({session.id: session for session in job.status.sessions}),
        **settings,
    )
    assert status.phase == "Succeeded", status.message
    return list(seen.values()), status, events


def can_heal(job):
    return [agent.progress.no_healing for agent in job.agents().values() if agent.progress.steps_done] == ["", ""]


def ways(sessions):
    return [session.way for session in sessions if session.way not in (None, "joining")]


def test_the_others_stand_in_or_wait_and_no_step_is_lost_and_no_bit_changes(calm, tmp_path, monkeypatch):
    monkeypatch.setenv("STEP_SECONDS", "0.12")
    faults = "rows:step:5:1+2", "rows:step:40:0", "turns:validation:2:2", "sequence:step:3:1:STOP", "shards:step:27:0"
    sessions, status, _ = sessions_of(tmp_path, 3, STAGES, EPOCHS, *faults, every="1h")
    assert soak.outcome(tmp_path) == calm
    assert len(read_lines(tmp_path / "files/faults.jsonl")) == 6
    assert ways(sessions)[-4:] == ["waiting", "standing in", "standing in", "waiting"]
    assert (set(ways(sessions)[:-4]), status.steps_lost) == ({"standing in"}, 0)

    history = run_history.read(RunDirectory.at(str(tmp_path)))
    assert {session.began.partition(",")[0] for session in history.sessions[1:]} == {
        "a healing by standing in",
        "a healing by waiting",
        "joining",
    }
    assert {session.last_step <= session.kept for session in history.sessions if session.samples} == {True}


@pytest.mark.parametrize("workers", [long(1), 2])
def test_the_same_slices_give_the_same_bits_on_fewer_workers(calm, tmp_path, workers):
    status, _ = soak.train(tmp_path, workers, "rows,turns,sequence", EPOCHS, slices=3)
    found = soak.outcome(tmp_path)
    assert status.phase == "Succeeded"
    assert {key: found[key] for key in found if "end" not in key} == {
        key: calm[key] for key in calm if key[:3] not in ("end", "sha")
    }


def test_a_job_finishes_without_the_worker_that_it_has_lost(tmp_path):
    (tmp_path / "rough/files").mkdir(parents=True)
    (tmp_path / "rough/files/no-newcomer").touch()
    soak.train(tmp_path / "calm", 2, "sequence,generator", 2)
    status, _ = soak.train(tmp_path / "rough", 2, "sequence,generator", 2, "sequence:step:5:1")
    found, wanted = soak.outcome(tmp_path / "rough"), soak.outcome(tmp_path / "calm")
    assert (status.phase, status.steps_lost, status.recoveries) == ("Succeeded", 0, {"standing in": 1})
    assert found.items() <= wanted.items()
    assert wanted.keys() - found.keys() == {"end-1.jsonl"}
    assert (tmp_path / "rough/export/model.keras").exists()


def test_a_loss_that_cannot_be_healed_restarts_from_a_checkpoint_that_a_healed_session_took(tmp_path):
    soak.train(tmp_path / "calm", 2, "sparse,generator", 3, heal=False)
    faults = "sparse:step:5:0", "sparse:step:25:0+1", "generator:script:1:1", "generator:step:6:0"
    sessions, status, events = sessions_of(tmp_path / "rough", 2, "sparse,generator", 3, *faults, every="10steps")
    assert soak.outcome(tmp_path / "rough") == soak.outcome(tmp_path / "calm")
    restarts = [session for session in sessions[1:] if not session.survivors]
    assert [session.resumed_step >= step for session, step in zip(restarts, (10, 33), strict=True)] == [True, True]
    assert "not within the epochs" in restarts[1].not_healed
    assert (status.healings, [event.reason for event in events].count("NotHealed")) == (2, 2)


def test_faults_at_random_moments_change_no_bit(calm, tmp_path):
    status, striker = soak.strike(tmp_path, 3, STAGES, EPOCHS, steps=176, faults=5, seed=1)
    assert (status.phase, soak.outcome(tmp_path)) == ("Succeeded", calm)
    assert status.restarts >= len(striker.struck) > 0
    lost = [recovery.reached + 1 - recovery.first_step for recovery in recoveries(tmp_path)]
    assert max(lost) <= 3 * 7  # a healing drops the checkpoint in flight


def test_what_a_newcomer_cannot_follow_is_named_and_restarted(tmp_path):
    for name in ("unhealable.py", "witness.py"):
        shutil.copy(SCRIPTS / name, tmp_path)
    sessions, status, events = sessions_of(tmp_path / "run", 2, script=str(tmp_path / "unhealable.py"), every="5steps")
    reasons = [event.message for event in events if event.reason in ("NotHealed", "NotJoined")]
    causes = "state of the callback Faults", "script has been edited", "through a tf.distribute"
    assert [cause in reason for cause, reason in zip(causes, reasons, strict=True)] == [True] * 3
    assert (ways(sessions), status.step) == (["restart", "standing in", "restart"], 80)
    assert [session.resumed_step >= 5 for session in sessions if session.way == "restart"] == [True, True]


def test_a_worker_leaves_though_each_epoch_has_one_batch_and_its_checkpoint_fails(tmp_path):
    def give_notice(job):
        if not failing.exists() and not job.status.restarts and can_heal(job):
            failing.write_text(str(errno.ENOSPC))
            job.members()[1].process.send_signal(signal.SIGTERM)
        elif job.status.restarts:
            failing.unlink(missing_ok=True)
            job.suspend()

    failing = tmp_path / "files/errno"
    status, events = soak.train(tmp_path, 2, on_turn=give_notice, script=str(SCRIPTS / "whole_batches.py"), every="1h")
    assert (status.causes, status.failures) == ({"PodDeleted": 1}, 0)
    assert "CheckpointFailed" in [event.reason for event in events]


@pytest.mark.parametrize("grace", [30, 0], ids=["when it is told to", "when its time is up"])
def test_a_worker_that_is_given_notice_leaves_by_a_healing(tmp_path, grace):
    pids = {}

    def give_notice(job):
        agents = job.agents()
        if not pids and can_heal(job):
            pids.update({rank: agent.pid for rank, agent in agents.items()})
            job.members()[0].process.send_signal(signal.SIGTERM)
        elif job.status.restarts and job.status.phase == "Running" and "after" not in pids:
            pids["after"] = agents[1].pid
            job.suspend()

    status, _ = soak.train(tmp_path, 2, "rows", 100_000, on_turn=give_notice, grace_seconds=grace)
    assert (status.phase, status.causes, status.steps_lost, status.failures) == ("Suspended", {"PodDeleted": 1}, 0, 0)
    assert (status.sessions[-1].survivors, pids["after"]) == ([1], pids[1])
    epochs = [int(row.partition(",")[0]) for row in (tmp_path / "files/rows.csv").read_text().splitlines()[1:]]
    assert epochs == list(range(status.checkpoint.step // 11))


@pytest.mark.long
def test_a_newcomer_makes_no_self_test_in_a_later_stage(tmp_path):
    sessions, _, _ = sessions_of(tmp_path, 2, "untested", script=str(SCRIPTS / "joined.py"), every="3steps")
    assert ways(sessions) == ["standing in"]


@pytest.mark.long
@pytest.mark.parametrize("rank", ["first", "last"])
def test_the_loss_of_state_that_one_rank_alone_had_is_a_restart(tmp_path, rank):
    """The first is lost when the only survivor has just joined."""
    sessions, _, _ = sessions_of(tmp_path, 2, rank, script=str(SCRIPTS / "joined.py"), every="3steps")
    (counts,) = read_lines(tmp_path / "files/counts.jsonl")
    assert counts["counted"] == counts["made"]
    assert ways(sessions)[-1] == "restart"


@pytest.mark.long
def test_a_newcomer_validates_an_eager_model_in_step_with_the_others(tmp_path):
    sessions, _, _ = sessions_of(tmp_path, 2, script=str(SCRIPTS / "eager_shards.py"), every="3steps")
    losses = [loss for end in read_lines(tmp_path / "files/ends.jsonl") for loss in end["losses"]]
    assert (ways(sessions), losses) == (["waiting"], [losses[0]] * 4)
