"""Losses that the survivors heal, and losses that they must not, against an undisturbed run."""

import errno
import shutil
import signal

import pytest

from rerail.rundir.directory import RunDirectory
from rerail_cli.report import run_history
from tests.launching import SCRIPTS, environment, read_lines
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
        folder, *arguments, on_turn=lambda job: seen.update({it.id: it for it in job.status.sessions}), **settings
    )
    assert status.phase == "Succeeded", status.message
    return list(seen.values()), status, events


def can_heal(job):
    return [it.progress.no_healing for it in job.agents().values() if it.progress.steps_done] == ["", ""]


def test_losses_in_steps_validation_and_callbacks_lose_no_step_and_change_no_bit(calm, tmp_path):
    faults = "rows:step:7:1", "rows:validation:5:0", "rows:epoch:3:0+2", "turns:step:6:2:STOP", "sequence:step:15:0"
    sessions, status, _ = sessions_of(tmp_path, 3, STAGES, EPOCHS, *faults, "shards:step:14:2", every="1h")
    assert soak.outcome(tmp_path) == calm
    assert len(read_lines(tmp_path / "files/faults.jsonl")) == 7
    assert all(it.survivors for it in sessions[1:])
    assert (status.healings, status.steps_lost) == (6, 0)

    history = run_history.read(RunDirectory.at(str(tmp_path)))
    assert {it.began for it in history.sessions[1:]} == {"a healing"}
    assert all(it.last_step <= it.kept for it in history.sessions if it.samples)


def test_a_loss_that_cannot_be_healed_restarts_from_a_checkpoint_that_a_healed_session_took(tmp_path):
    soak.train(tmp_path / "calm", 2, "sparse,generator", 3, heal=False)
    faults = "sparse:step:5:0", "sparse:step:25:0+1", "generator:script:1:1", "generator:step:6:0"
    sessions, status, events = sessions_of(tmp_path / "rough", 2, "sparse,generator", 3, *faults, every="10steps")
    assert soak.outcome(tmp_path / "rough") == soak.outcome(tmp_path / "calm")
    restarts = [it for it in sessions[1:] if not it.survivors]
    assert [it.resumed_step >= step for it, step in zip(restarts, (10, 33), strict=True)] == [True, True]
    assert "not within the epochs of a fit" in restarts[1].not_healed
    assert (status.healings, [it.reason for it in events].count("NotHealed")) == (2, 2)


def test_faults_at_random_moments_change_no_bit(calm, tmp_path):
    status, striker = soak.strike(tmp_path, 3, STAGES, EPOCHS, steps=176, faults=5, seed=1)
    assert (status.phase, soak.outcome(tmp_path)) == ("Succeeded", calm)
    assert status.restarts >= len(striker.struck) > 0


def test_what_a_newcomer_cannot_follow_is_named_and_restarted(tmp_path):
    for name in ("unhealable.py", "witness.py"):
        shutil.copy(SCRIPTS / name, tmp_path)
    sessions, status, _ = sessions_of(tmp_path / "run", 2, script=str(tmp_path / "unhealable.py"), every="5steps")
    reasons = [it.not_healed for it in sessions if it.not_healed]
    causes = (
        "different values of model/sequential/dense/bias",
        "script has been edited",
        "sums or gathers through a tf.distribute",
    )
    assert [cause in reason for cause, reason in zip(causes, reasons, strict=True)] == [True] * 3
    assert (status.restarts, status.step) == (3, 60)


def test_sums_that_outgrow_their_limit_are_kept_only_while_memory_is_free(tmp_path):
    sessions, status, _ = sessions_of(tmp_path, 2, script=str(SCRIPTS / "large_sums.py"), every="1h")
    assert [it.survivors for it in sessions] == [[], [0], [1], []]
    assert sessions[1].replayed_steps * 16e6 > 256 << 20
    assert (sessions[3].not_healed, status.step) == ("the sums since the last backup took too much memory", 72)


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
    assert "CheckpointFailed" in [it.reason for it in events]


@pytest.mark.parametrize("grace", [30, 0], ids=["when it is told to", "when its time is up"])
def test_a_worker_that_is_given_notice_leaves_by_a_healing(tmp_path, grace):
    pids = {}

    def give_notice(job):
        agents = job.agents()
        if not pids and can_heal(job):
            pids.update({rank: it.pid for rank, it in agents.items()})
            job.members()[0].process.send_signal(signal.SIGTERM)
        elif job.status.restarts and job.status.phase == "Running" and "after" not in pids:
            pids["after"] = agents[1].pid
            job.suspend()

    status, _ = soak.train(tmp_path, 2, "rows", 100_000, on_turn=give_notice, grace_seconds=grace)
    assert (status.phase, status.causes, status.steps_lost, status.failures) == ("Suspended", {"PodDeleted": 1}, 0, 0)
    assert (status.sessions[-1].survivors, pids["after"]) == ([1], pids[1])
    assert status.sessions[-1].replayed_steps == 0
    epochs = [int(it.partition(",")[0]) for it in (tmp_path / "files/rows.csv").read_text().splitlines()[1:]]
    assert epochs == list(range(status.checkpoint.step // 11))
