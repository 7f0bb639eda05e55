from datetime import timedelta

import pytest

from rerail_controller.model import Ending
from tests.controller.world import World


@pytest.fixture
def world():
    return World(understudies=True, heals=True, workers=3).train_to(15)


def hosts(world):
    return [pod for pod in world.pods.values() if pod.agent and pod.agent.understudy]


def spoil(world, **fields):
    (host,) = hosts(world)
    world.hear(host, understudy=host.agent.understudy.but(**fields))


def uids(world):
    return [member.uid for member in world.status.members]


@pytest.mark.parametrize(("workers", "spares", "pods"), [(3, 0, 4), (3, 2, 5), (1, 1, 2), (1, 0, 1)])
def test_there_is_one_in_a_spare_unless_the_only_worker_has_none(workers, spares, pods):
    world = World(understudies=True, workers=workers, spares=spares).train_to(15)
    (host,) = hosts(world)
    assert (len(world.pods), host.uid in uids(world)) == (pods, pods == 1)


def test_it_takes_a_dead_trainers_rank_whose_pod_then_holds_the_next(world):
    for promotions, rank in enumerate((1, 0, 1), 1):
        (host,), before = hosts(world), uids(world)
        world.end(world.pod(rank), "killed")
        world.decide()
        assert uids(world) == [host.uid if uid == before[rank] else uid for uid in before]
        world.train_to(world.status.step + 8)
        assert (world.promotions, [pod.uid for pod in hosts(world)]) == (promotions, [before[rank]])
    assert (world.made, world.status.healings) == (4, 3)


def test_it_serves_after_a_lost_pod_before_an_older_spare():
    world = World(understudies=True, heals=True, workers=2, spares=2).train_to(15)
    world.change(hosts(world)[0], created=world.now)
    del world.pods[world.pod(0).uid]
    world.decide()
    assert world.promotions == 1


def test_it_serves_a_jobs_only_worker_in_a_restart():
    world = World(understudies=True, workers=1).train_to(15)
    world.end(world.pod(0), "raised")
    world.decide()
    assert world.promotions == 1


@pytest.mark.parametrize(("kind", "promotions"), [("killed", 1), ("raised", 0)])
def test_the_only_rank_moves_to_the_spare_only_from_a_trainer_that_is_gone(kind, promotions):
    world = World(understudies=True, workers=1, spares=1).train_to(15)
    world.end(world.pod(0), kind)
    world.decide()
    assert (world.status.session[:4], world.promotions) == ("0002", promotions)


def test_where_all_restart_the_pods_keep_their_ranks_and_it_begins_anew(world):
    before, (host,) = uids(world), hosts(world)
    world.end(world.pod(1), "raised")
    world.decide()
    world.train_to(25)
    assert (uids(world), world.promotions) == (before, 0)
    assert (hosts(world)[0].uid, world.status.understudies.session[:4]) == (host.uid, "0003")


@pytest.mark.parametrize("fields", [{"ready": False, "failure": "killed"}, {"group": "0002-aaaaaa/0"}])
def test_no_rank_moves_for_one_that_cannot_serve(world, fields):
    before = uids(world)
    spoil(world, **fields)
    world.end(world.pod(1), "killed")
    world.decide()
    assert (world.status.session[:4], uids(world)) == ("0002", before)


def test_a_failure_is_told_once_and_is_not_tried_again(world):
    spoil(world, ready=False, failure="ValueError: no")
    for _ in range(3):
        world.decide()
        assert not hosts(world)
    (event,) = [candidate for candidate in world.events if candidate.reason == "UnderstudyFailed"]
    assert event.message.endswith("the understudy ended: ValueError: no")
    assert (world.status.phase, world.status.failures) == ("Running", 0)


def test_the_line_at_which_it_waits_is_told_once(world):
    spoil(world, waits_at="line 3 of train.py")
    (event,) = [candidate for candidate in world.train_to(25).events if candidate.reason == "UnderstudyWaits"]
    assert "line 3 of train.py" in event.message


def test_a_members_moment_of_silence_changes_nothing(world):
    planned = world.status.understudies
    world.change(world.pod(1), silent_since=world.now)
    assert not world.decide().assign
    assert world.status.understudies == planned


def test_running_out_of_memory_in_another_pod_is_not_its_doing(world):
    world.end(world.pod(1), "oom")
    world.decide()
    assert (world.promotions, len(hosts(world.train_to(25)))) == (1, 1)


@pytest.mark.parametrize("whole_pod", [False, True])
def test_there_is_none_from_running_out_of_memory_beside_it_to_the_next_edit(whole_pod):
    world = World(understudies=True, workers=1).train_to(15)
    if whole_pod:
        world.change(world.pod(0), ended=Ending("OOMKilled", code=137))
    else:
        world.end(world.pod(0), "oom")
    world.decide()
    assert not hosts(world.train_to(25))
    assert world.reasons().count("UnderstudyFailed") == 1
    world.edit(revision="more-memory")
    assert world.run(lambda state: state.status.understudies).status.phase == "Running"


def hand_over(world, grace):
    """While the understudy is still on its way."""
    spoil(world, ready=False)
    world.change(world.pod(1), deadline=world.now + timedelta(seconds=grace))
    world.hear(world.pod(1), leaving=True)
    world.decide()
    assert world.status.order == "handover"


def test_a_handover_trains_on_until_it_is_ready(world):
    hand_over(world, 30)
    world.run(lambda state: state.status.restarts and state.status.phase == "Running")
    assert (world.promotions, world.status.healings, world.status.steps_lost) == (1, 1, 0)


@pytest.mark.parametrize(("grace", "waited", "order"), [(30, 26, "pause"), (3600, 121, "leave")])
def test_a_handover_does_not_wait_for_ever(world, grace, waited, order):
    hand_over(world, grace)
    world.now += timedelta(seconds=waited)
    world.decide()
    assert world.status.order == order


def test_a_handover_does_not_wait_for_one_that_has_failed(world):
    hand_over(world, 30)
    spoil(world, failure="killed")
    world.decide()
    assert world.status.order == "leave"
