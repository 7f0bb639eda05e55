"""What a job does while its queue holds it, and what it owes its Workload."""

from datetime import timedelta

import pytest

from rerail.errors import RerailError
from rerail_controller.kubernetes import manifests, workloads
from rerail_controller.kubernetes.placement import Placement
from rerail_controller.spec import JobSpec
from tests.controller.world import START, World, phases_of_two_rivals
from tests.wording import says


def owner(name="job", **spec):
    spec = {"image": "image", "script": "a.py", "checkpoint": {"claimName": "claim"}, **spec}
    return manifests.Owner("team", name, "0123456789", JobSpec.model_validate(spec))


def workload(*true, **reasons):
    item = workloads.manifest(workloads.Request(owner(), "team"), {})
    item["metadata"]["generation"] = 1
    common = {"status": "True", "lastTransitionTime": str(START)}
    conditions = [common | {"type": kind, "reason": reasons.get(kind, kind)} for kind in true]
    return item | {"status": {"conditions": conditions, "admission": {}}}


def test_time_in_the_queue_makes_no_pod_and_does_not_count_against_the_deadline():
    world = World(active_deadline_seconds=100)
    world.queued = "waiting in the queue team"
    world.wait(300)
    assert (world.status.phase, world.status.message, world.made) == ("Queued", world.queued, 0)
    world.queued = None
    assert world.reach("Succeeded").reasons()[:2] == ["Queued", "Admitted"]


def test_an_eviction_is_no_failure_and_loses_no_step():
    world = World(spares=1).train_to(15)
    world.queued = "evicted"
    world.run(lambda state: not state.pods)
    assert (world.status.phase, world.status.checkpoint.step) == ("Queued", world.status.step)
    world.queued = None
    status = world.reach("Succeeded").status
    assert (status.restarts, status.failures, status.steps_lost) == (0, 0, 0)


def test_a_queued_job_that_is_suspended_says_so():
    world = World()
    world.queued = "waiting"
    world.reach("Queued").edit(suspend=True)
    assert world.reach("Suspended").status.message == ""


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        ({"args": ["--fast"], "image": "other", "backoffLimit": 9}, True),
        ({"workers": 3}, False),
        ({"spares": 1}, False),
        ({"template": {"spec": {"nodeSelector": {"a": "b"}}}}, False),
    ],
)
def test_only_an_edit_of_what_the_job_needs_costs_its_admission(edit, kept):
    assert workloads.serves(workload("Admitted"), workloads.Request(owner(**edit), "team")) == kept


def test_another_queue_or_another_go_needs_a_new_workload():
    assert not workloads.serves(workload(), workloads.Request(owner(), "other"))
    assert not workloads.serves(workload("Finished"), workloads.Request(owner(), "team"))


@pytest.mark.parametrize(
    ("reason", "requeued"), [("Preempted", True), ("PodsReadyTimeout", False), ("Deactivated", False)]
)
def test_kueue_decides_when_to_admit_again_except_after_a_preemption(reason, requeued):
    item = workloads.released(workload("QuotaReserved", "Admitted", "Evicted", Evicted=reason), START)
    assert (workloads.holds(item, "Requeued"), "admission" in item["status"]) == (requeued, False)
    assert workloads.released(item, START) is item


@pytest.mark.parametrize(
    ("label", "seconds"), [("90", 90), (None, None), ("0", None), ("1h", None), ("2147483648", None)]
)
def test_a_time_limit_is_read_as_kueue_reads_it_and_needs_a_new_workload(label, seconds):
    request = workloads.Request(owner(), "team", time_limit=label)
    assert workloads.manifest(request, {})["spec"].get("maximumExecutionTimeSeconds") == seconds
    assert workloads.serves(workload(), request) == (seconds is None)


def test_the_time_of_each_admission_is_added_up_so_that_an_eviction_does_not_renew_the_limit():
    item = workload("QuotaReserved", "Admitted", "Evicted")
    item["status"]["accumulatedPastExecutionTimeSeconds"] = 5
    later = START + timedelta(seconds=60)
    assert workloads.released(item, later)["status"]["accumulatedPastExecutionTimeSeconds"] == 65
    assert item["status"]["accumulatedPastExecutionTimeSeconds"] == 5  # the write may fail, and be made again
    unadmitted = workloads.released(workload("QuotaReserved", "Evicted"), later)
    assert "accumulatedPastExecutionTimeSeconds" not in unadmitted["status"]


def test_a_job_whose_workload_is_deactivated_says_how_to_go_on():
    item = workload("QuotaReserved", "Admitted", "Evicted")
    item["spec"]["active"], workloads.condition(item, "Evicted")["message"] = False, "out of time"
    for state in (item, workloads.released(item, START)):
        assert says(workloads.why_queued(state), "suspended and resumed ... out of time")


def test_two_jobs_whose_pods_queue_one_by_one_do_not_hold_half_of_the_quota_each_for_ever():
    gated = {"queue": "default", "unschedulable": False}  # a gate keeps a pod from the scheduler
    assert phases_of_two_rivals(**gated) == ["Succeeded"] * 2


def test_pods_that_have_been_ready_wait_for_recovery_and_not_for_their_start():
    item, told = workload("QuotaReserved", "Admitted"), []
    for ready in (False, True, True, False, True):
        item = workloads.with_pods(item, ready=ready, now=START)
        told.append(workloads.condition(item, "PodsReady").get("reason"))
    assert told == [None, "Started", "Started", "WaitForRecovery", "Recovered"]


def test_a_flavour_that_contradicts_the_template_is_named():
    pod = manifests.pod(owner(template={"spec": {"nodeSelector": {"pool": "a"}}}), "pod")
    with pytest.raises(RerailError, match=r"pool=b.* for a"):
        Placement(node_selector={"pool": "b"}).add_to(pod)


def test_the_longest_name_gives_a_group_name_that_fits_in_a_label():
    assert owner("x" * 53 + "." + "y" * 9).group_name == "x" * 53 + "-01234567"
    assert len(owner("x" * 63).group_name) == 63
