"""Trainers that stall, lag or leave, and a node that is drained."""

import pytest

from tests.cluster.kube import kubectl, prometheus
from tests.launching import wait_for

EVERY = 20


def test_a_slow_a_frozen_and_a_hung_rank_are_each_named_and_a_drain_loses_no_step(namespace, undisturbed, faulty_nodes):
    job = namespace.start("stalling", hangTimeoutSeconds=15)
    session = job.training()
    namespace.shell(f"touch {job.directory}/files/slow")
    job.until(lambda status: status.get("slowRank") == 1, "the slow rank")
    wait_for(lambda: prometheus('rerail_job_slow_rank{training_job="stalling",rank="1"}'), "its metric")
    assert "waiting for rank 1" in dict(job.events())["SlowRank"]
    namespace.shell(f"rm {job.directory}/files/slow")

    job.signal_trainer(0, "STOP")
    session = job.training(after=session)
    cause = job.status()["lastFailure"]
    assert (cause["reason"], cause["rank"]) == ("Frozen", 0)

    namespace.shell(f"touch {job.directory}/files/hang")
    session = job.training(after=session)
    cause = job.status()["lastFailure"]
    assert (cause["reason"], cause["rank"]) == ("Hung", 1)
    assert "in misbehave\n    time.sleep(3600)" in cause["message"]

    node = job.status()["members"][1]["node"]
    try:
        kubectl("drain", node, "--pod-selector=rerail.dev/job=stalling", "--delete-emptydir-data")
        job.training(after=session)
    finally:
        kubectl("uncordon", node)
    assert node not in [member["node"] for member in job.status()["members"]]
    assert job.finish() == undisturbed
    frozen, hung, drained = job.redone()
    assert (-1 <= frozen < 2 * EVERY, 0 <= hung < 2 * EVERY, drained) == (True, True, 0)


@pytest.mark.long
def test_an_understudy_takes_over_from_a_killed_trainer_and_a_deleted_pod(namespace, undisturbed):
    grace = {"spec": {"terminationGracePeriodSeconds": 120}}  # ample for a replacement and its understudy
    job = namespace.start("understudied", understudy=True, template=grace)
    session = job.training()
    ready = 'rerail_understudy_ready{training_job="understudied"} == 1'
    wait_for(lambda: len(prometheus(ready)) == 1, "the understudy")
    job.early_in_an_epoch()
    job.signal_trainer(1, "KILL")
    session = job.training(after=session)
    namespace.kubectl("delete", "pod", job.pod(0), "--wait=false")
    session = job.training(after=session)
    line = wait_for(lambda: job.status().get("understudies", {}).get("waitsAt"), "an understudy in the new spare")
    assert line.endswith(" of paced.py")
    job.early_in_an_epoch()
    namespace.kubectl("delete", "pod", job.pod(1), "--force", "--grace-period=0")
    job.training(after=session)
    assert job.finish() == undisturbed
    killed, deleted, forced = job.redone()
    assert (0 <= killed < 2 * EVERY, deleted, 0 <= forced < 2 * EVERY) == (True, 0, True)
    assert job.status()["healings"] == 3

    last_steps = {note["session"]: note["time"] for note in job.notes("steps")}
    early = [
        (trainer["session"], trainer["rank"])
        for trainer in job.notes("trainers")
        if trainer["started"] < last_steps.get(trainer["session"] - 1, 0)
    ]
    assert sorted(early) == [(2, 1), (3, 0), (4, 1)]


@pytest.mark.long
def test_a_rank_that_exits_0_while_another_is_in_fit_is_no_success(namespace):
    cause = namespace.start("deserted", "--fault=exit", backoffLimit=1).reach("Failed")["lastFailure"]
    assert (cause["reason"], cause["rank"], cause["exitCode"]) == ("ExitedEarly", 1, 0)
