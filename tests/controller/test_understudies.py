from datetime import timedelta

import pytest

from tests.controller.world import World


@pytest.fixture
def world():
    return World(understudies=True, workers=3).train_to(15)


def spoil(world, rank, **fields):
    world.hear(world.pod(rank), understudy=world.pod(rank).agent.understudy.model_copy(update=fields))


def test_an_agent_that_offers_no_port_is_asked_for_none():
    world = World(workers=2).train_to(15)
    assert (world.status.understudies, world.pod(0).agent.understudy) == (None, None)


def test_they_take_over_from_dead_trainers_and_get_understudies_of_their_own(world):
    for promotions in (3, 6):
        world.end(world.pod(1), "killed")
        world.decide()
        assert world.promotions == promotions
        world.train_to(world.saved + 15)


@pytest.mark.parametrize("fields", [{"ready": False}, {"group": "0002-aaaaaa/0"}])
def test_none_serves_unless_all_are_ready_for_that_group(world, fields):
    spoil(world, 2, **fields)
    world.end(world.pod(1), "killed")
    world.decide()
    assert (world.status.session[:4], world.promotions) == ("0002", 0)


def test_none_serves_once_a_pod_is_lost(world):
    del world.pods[world.pod(0).uid]
    world.decide()
    assert world.reach("Running").promotions == 0


def test_a_failure_is_told_once_frees_the_others_and_is_not_tried_again(world):
    spoil(world, 1, ready=False, failure="ValueError: no")
    for _ in range(3):
        world.decide()
        assert not any(pod.agent.understudy for pod in world.pods.values())
    (event,) = [it for it in world.events if it.reason == "UnderstudyFailed"]
    assert event.message.endswith("rank 1's understudy ended: ValueError: no")
    assert (world.status.phase, world.status.failures) == ("Running", 0)


def test_a_moment_of_silence_does_not_give_a_members_part_to_the_spare():
    world = World(understudies=True, workers=2, spares=1).train_to(15)
    planned = world.status.understudies
    world.change(world.pod(1), silent_since=world.now)
    assert not world.decide().assign
    assert world.status.understudies == planned


def test_a_worker_that_becomes_a_spare_keeps_none(world):
    former = world.pod(2).uid
    world.edit(workers=2, spares=1)
    world.run(lambda it: it.status.session[:4] == "0002").train_to(25)
    assert world.pods[former].agent.understudy is None


def test_there_are_none_from_running_out_of_memory_to_the_next_edit(world):
    world.end(world.pod(1), "oom")
    world.decide()
    world.train_to(25)
    assert not any(pod.agent.understudy for pod in world.pods.values())
    assert world.reasons().count("UnderstudyFailed") == 1
    world.edit(revision="more-memory")
    assert world.run(lambda it: it.status.understudies).status.phase == "Running"


def hand_over(world, grace):
    """Up to where the replacement is warm, and has just been asked for its understudy."""
    world.change(world.pod(1), deadline=world.now + timedelta(seconds=grace))
    world.decide()
    world.tick()
    assert sum(it.understudy for _, it in world.decide().assign) == 3
    assert world.status.order == "handover"


def test_a_handover_trains_on_until_the_new_group_is_ready(world):
    hand_over(world, 30)
    world.run(lambda it: it.status.restarts and it.status.phase == "Running")
    assert (world.promotions, world.status.steps_lost) == (3, 0)


@pytest.mark.parametrize(("grace", "waited"), [(30, 25), (3600, 121)])
def test_a_handover_does_not_wait_for_ever(world, grace, waited):
    hand_over(world, grace)
    world.now += timedelta(seconds=waited)
    world.decide()
    assert world.status.order == "pause"


def test_a_handover_does_not_wait_for_one_that_has_failed(world):
    hand_over(world, 30)
    spoil(world, 0, failure="")
    world.decide()
    assert world.status.order == "pause"
