"""Too little room, and pods that do not do their part."""

from datetime import timedelta

import pytest

from rerail_controller.kubernetes.pod_events import is_under_way
from rerail_controller.kubernetes.pod_reader import read_pod
from rerail_controller.model import Ending
from tests.controller.world import START, World, phases_of_two_rivals


def short_of_one(how="room", **controls):
    """A job of four that has lost a pod, for which there is no room."""
    world = World(workers=4, steps=10_000, **controls).train_to(15)
    del world.pods[world.status.members[1].uid]
    setattr(world, how, 3)
    return world, set(world.pods)


def alive(world):
    return {uid for uid, pod in world.pods.items() if not pod.deadline}


def sizes(world):
    return [int(event.message.split()[-2]) for event in world.events if event.reason == "SessionStarted"]


@pytest.mark.parametrize("how", ["room", "quota"])
def test_a_job_that_has_trained_keeps_its_pods_for_half_an_hour(how):
    world, survivors = short_of_one(how)
    assert survivors <= alive(world.wait(1795))
    assert not survivors & alive(world.wait(15))
    assert world.reasons().count("HalfScheduled") == 1


def test_it_goes_on_with_its_survivors_when_a_node_comes():
    world, survivors = short_of_one()
    world.wait(600).room = 4
    assert survivors < {member.uid for member in world.reach("Running").status.members}


def test_no_pod_is_given_back_while_room_is_coming_or_a_gate_holds_one():
    coming, gated = World(workers=3), World(workers=3)
    coming.room = 2
    coming.decide()
    coming.change(next(pod for pod in coming.pods.values() if pod.unschedulable), room_coming=True)
    gated.decide(crash_after=2)
    gated.gated = True
    for world in (coming, gated):
        assert (len(alive(world.wait(300))), world.made) == (3, 3)


def test_two_new_jobs_that_each_hold_half_do_not_wait_for_ever():
    assert phases_of_two_rivals() == ["Succeeded"] * 2


@pytest.mark.parametrize("how", ["room", "quota"])
def test_it_trains_on_smaller_and_grows_back_without_losing_a_step(how):
    world, survivors = short_of_one(how, min_workers=2, keep_pods_seconds=100)
    status = world.wait(15).status
    assert (status.phase, status.workers, {member.uid for member in status.members}) == ("Running", 3, survivors)
    lost = world.wait(200).status.steps_lost
    setattr(world, how, 4)
    status = world.wait(15).status
    assert (status.phase, status.workers, status.steps_lost, sizes(world)) == ("Running", 4, lost, [4, 3, 4])
    assert world.reasons().count("ShortOfWorkers") == 1


def test_a_replacement_that_finds_room_is_waited_for():
    world = World(workers=4, min_workers=1).train_to(15)
    del world.pods[world.status.members[1].uid]
    assert sizes(world.reach("Succeeded")) == [4, 4]


def test_a_small_session_restarts_at_once_but_not_below_the_least():
    world, _ = short_of_one(min_workers=3, keep_pods_seconds=100)
    world.wait(200).end(world.pod(0), "killed")
    assert len(world.decide().assign) == 3
    del world.pods[world.wait(5).status.members[0].uid]
    world.room = 2
    kept = {uid for uid, pod in world.pods.items() if pod.node}
    assert kept <= alive(world.wait(95))
    assert (world.status.order, sizes(world)) == (None, [4, 3, 3])


def test_room_that_comes_a_pod_at_a_time_is_taken_in_few_sessions():
    world = World(workers=12, min_workers=2, steps=10_000)
    for world.room in range(2, 13):
        world.wait(20)
    assert sizes(world.wait(60)) == [2, 8, 12]


def test_scaling_below_the_least_is_obeyed():
    world = World(workers=4, min_workers=3).train_to(5)
    world.edit(workers=2)
    assert sizes(world.reach("Succeeded")) == [4, 2]


def test_a_pod_on_a_node_that_shuts_down_is_not_told_to_train_on():
    world = World(workers=2).train_to(5)
    world.hear(world.pod(1), leaving=True)
    assert (len(world.decide().create), world.status.order) == (1, "train")
    world.change(world.pod(1), deadline=world.now + timedelta(seconds=30))  # it was a deletion after all
    assert world.decide().status.order == "handover"


def test_a_spare_that_is_turned_away_is_made_again_ever_more_slowly():
    world = World(workers=1, steps=10_000).train_to(5)
    world.edit(spares=1)
    for _ in range(1000):
        world.decide()
        for pod in [other for other in world.pods.values() if not other.agent]:
            world.change(pod, ended=Ending("OutOfcpu", disrupted=True))
        world.tick()
    assert (world.made, world.status.phase, world.status.failures) == (10, "Running", 0)
    assert (world.wait(300).status.failed_spares, len(alive(world))) == (0, 2)


def test_a_dead_pod_that_cannot_be_deleted_is_one_failure():
    world = World(workers=2)
    world.decide()
    for pod in list(world.pods.values()):
        world.change(pod, ended=Ending("Error", code=1))
    for _ in range(20):
        world.decide(crash_after=0)
        world.tick()
    assert (world.status.failures, world.status.phase) == (1, "Pending")


@pytest.mark.parametrize(("silent", "cause"), [(False, "NotTaken"), (True, "NodeLost")])
def test_a_pod_that_does_not_take_its_session_is_replaced(silent, cause):
    world = World(workers=2)
    world.deaf = {"u1"}
    world.run(lambda state: state.status.order)
    if silent:
        world.change(world.pods["u1"], silent_since=world.now)
    status = world.reach("Succeeded").status
    assert ({member.uid for member in status.members}, status.causes) == ({"u0", "u2"}, {cause: 1})


@pytest.mark.parametrize(
    ("events", "under_way"),
    [
        ({"FailedScheduling": 1}, False),
        ({"TriggeredScaleUp": 5, "FailedScheduling": 1}, True),
        ({"NotTriggerScaleUp": 6, "Nominated": 5}, True),
        ({"TriggeredScaleUp": 5, "FailedScaleUp": 4}, False),
        ({"TriggeredScaleUp": 16}, False),
    ],
)
def test_a_scale_up_is_told_by_the_newest_event(events, under_way):
    told = [{"reason": reason, "lastTimestamp": str(START - timedelta(minutes=ago))} for reason, ago in events.items()]
    assert is_under_way(told, START) == under_way


@pytest.mark.parametrize(("reason", "unschedulable"), [("Unschedulable", True), ("SchedulingGated", False)])
def test_a_gated_pod_is_not_unschedulable(reason, unschedulable):
    metadata = {"name": "a", "uid": "a", "creationTimestamp": str(START)}
    status = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": reason}]}
    pod = read_pod({"metadata": metadata, "spec": {"containers": []}, "status": status})
    assert (pod.unschedulable, pod.waiting) == (unschedulable, reason)
