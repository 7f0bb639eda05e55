"""New pods prefer other nodes than a lost one, and do not stay on it if it is dead."""

import pytest

from rerail_controller.kubernetes import manifests
from rerail_controller.kubernetes.pod_reader import read_pod
from tests.controller.test_queues import owner
from tests.controller.world import START, World

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
ELSEWHERE = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in ("a", "b")]


def with_room_only_on_a_lost_node():
    world = World(workers=2, steps=10_000).train_to(5)
    world.change(lost := world.pod(1), silent_since=world.now)
    world.only_node = lost.node
    return world


def test_a_lost_node_is_in_no_required_term_which_karpenter_would_refuse():
    spec = manifests.pod(owner(), "pod", avoid={"b", "a"})["spec"]
    assert spec["affinity"] == {
        "nodeAffinity": {PREFERRED: [{"weight": 100, "preference": {"matchFields": ELSEWHERE}}]}
    }


def test_none_of_the_templates_wishes_draws_a_pod_to_a_lost_node_and_its_demands_stay():
    spot = {"matchExpressions": [{"key": "spot", "operator": "Exists"}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [dict(spot)]}}
    spread = [{"whenUnsatisfiable": policy} for policy in ("DoNotSchedule", "ScheduleAnyway")]
    affinity = {"nodeAffinity": required | {PREFERRED: [{"weight": 80, "preference": spot}]}}
    job = owner(template={"spec": {"affinity": affinity, "topologySpreadConstraints": spread}})

    spec = manifests.pod(job, "pod", avoid={"a", "b"})["spec"]
    own, _ = spec["affinity"]["nodeAffinity"].pop(PREFERRED)
    assert own == {"weight": 80, "preference": spot | {"matchFields": ELSEWHERE}}
    assert (spec["affinity"]["nodeAffinity"], spec["topologySpreadConstraints"]) == (required, spread[:1])
    spec = manifests.pod(job, "pod")["spec"]
    assert (spec["affinity"], spec["topologySpreadConstraints"]) == (affinity, spread)


def test_a_node_that_is_healthy_again_is_used_at_once():
    world = with_room_only_on_a_lost_node()
    world.run(lambda state: state.status.restarts and state.status.phase == "Running", limit=20)
    assert ([world.pod(1).node], world.made) == (list(world.status.avoided_nodes), 3)


def test_a_replacement_that_lands_on_the_dead_node_is_made_anew_and_is_no_failure():
    world = with_room_only_on_a_lost_node()
    world.dead = {world.only_node}
    world.run(lambda state: state.made == 3).only_node = None
    world.run(lambda state: state.status.phase == "Running", limit=15)
    assert (world.made, world.reasons().count("NoAnswer"), world.status.failures) == (4, 1, 0)
    assert not any(pod.unclaimed_since for pod in world.pods.values())


def test_a_node_that_is_not_known_to_be_lost_has_two_minutes_to_begin_a_pod():
    world = World(workers=1)
    world.dead = {"node0"}
    assert world.wait(115).made == 1
    world.run(lambda state: state.status.phase == "Running", limit=15)
    assert (world.made, list(world.status.avoided_nodes)) == (2, ["node0"])


def test_a_kubelet_that_is_slow_gets_its_two_minutes_again():
    world = with_room_only_on_a_lost_node()
    world.dead = {world.only_node}
    made = world.wait(195).made
    assert world.wait(100).made == made


@pytest.mark.parametrize(
    ("spec", "status", "since"),
    [({}, {}, None), ({"nodeName": "a"}, {}, START), ({"nodeName": "a"}, {"startTime": str(START)}, None)],
)
def test_a_pod_is_unclaimed_from_its_scheduling_to_its_kubelets_first_report(spec, status, since):
    metadata = {"name": "a", "uid": "a", "creationTimestamp": "2029-01-01T00:00:00Z"}
    conditions = [{"type": "PodScheduled", "status": str(bool(spec)), "lastTransitionTime": str(START)}]
    item = {"metadata": metadata, "spec": spec | {"containers": []}, "status": status | {"conditions": conditions}}
    assert read_pod(item).unclaimed_since == since
