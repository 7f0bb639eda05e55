"""The survivors of a loss train on at once, and a newcomer joins them when it is ready."""

from datetime import timedelta

import pytest

from tests.controller.test_healing import message, progress
from tests.controller.world import STEPS, World


@pytest.fixture
def world():
    return World(workers=4, stands_in=True).train_to(15)


def ways(world):
    return [session.way for session in world.status.sessions[1:]]


def newcomer(world):
    return world.pods[world.status.newcomers[0].member.uid]


def end_newcomer(world, **fields):
    pod = newcomer(world)
    world.hear(pod, understudy=pod.agent.understudy.but(ready=False, **fields))


def test_the_others_get_their_session_in_the_turn_that_sees_the_loss(world):
    del world.pods[world.pod(2).uid]
    sent = [assignment for _, assignment in world.decide().assign]
    assert [(assignment.rank, assignment.survivors, assignment.absent) for assignment in sent] == [
        (rank, (0, 1, 3), (2,)) for rank in (0, 1, 3)
    ]
    status = world.run(lambda state: "Joined" in state.reasons()).status
    assert (ways(world), status.absent, status.steps_lost) == (["standing in", "joining"], [], 0)
    assert (status.restarts, status.recoveries, world.promotions) == (1, {"standing in": 1}, 1)


def test_several_at_once_and_a_second_loss_meanwhile(world):
    world.room = 0
    for rank in (1, 2):
        del world.pods[world.pod(rank).uid]
    del world.train_to(20).pods[world.pod(3).uid]
    assert (world.train_to(25).status.absent, world.status.workers) == ([1, 2, 3], 1)
    assert world.status.message.startswith("standing in for ranks 1, 2, 3")
    world.room = 4
    assert (world.run(lambda state: not state.status.absent).status.steps_lost, world.status.restarts) == (0, 2)


def test_a_job_finishes_without_a_replacement(world):
    world.room = 3
    del world.pods[world.pod(1).uid]
    world.gated = True
    status = world.reach("Succeeded").status
    assert (status.step, status.absent, ways(world)) == (STEPS, [1], ["standing in"])


@pytest.mark.parametrize(
    ("rank", "facts", "reason"),
    [
        (0, {}, "rank 0 writes"),
        (1, {"no_standing_in": "the script asks for its rank"}, "the script asks for its rank"),
        (1, {"most_slices": 1}, "lack the memory"),
    ],
)
def test_they_wait_where_they_cannot_stand_in_and_say_why(world, rank, facts, reason):
    progress(world, 3, **facts)
    world.end(world.pod(rank), "killed")
    status = world.reach("Running").status
    assert (ways(world), status.recoveries) == (["waiting"], {"waiting": 1})
    assert reason in status.sessions[-1].waited_because
    assert message(world, "Healed").endswith(status.sessions[-1].waited_because)


def test_a_pod_with_notice_goes_at_once(world):
    world.change(world.pod(2), deadline=world.now + timedelta(seconds=30))
    world.hear(world.pod(2), leaving=True)
    assert world.decide().status.order == "go"
    assert (world.decide().status.absent, world.status.causes, world.status.failures) == ([2], {"PodDeleted": 1}, 0)


def test_a_suspension_needs_no_replacement(world):
    world.gated = True
    del world.pods[world.pod(1).uid]
    world.edit(suspend=True)
    status = world.reach("Suspended").status
    assert (status.checkpoint.step, "StepsLost" in world.reasons()) == (status.step, False)


def test_a_killed_newcomer_is_started_again_and_costs_the_others_nothing(world):
    world.end(world.pod(1), "killed")
    world.decide()
    end_newcomer(world, failure="killed by SIGKILL", killed=True)
    status = world.run(lambda state: "Joined" in state.reasons()).status
    assert (ways(world), status.restarts) == (["standing in", "joining"], 1)


def test_a_newcomer_that_cannot_join_leads_to_a_restart_that_loses_no_step(world):
    world.end(world.pod(1), "killed")
    world.decide()
    end_newcomer(world, failure="the script has been edited")
    status = world.run(lambda state: not state.status.absent).reach("Running").status
    assert (status.sessions[-1].survivors, status.steps_lost) == ([], 0)
    assert message(world, "NotJoined").endswith("the script has been edited")


def test_a_newcomer_that_comes_as_the_others_finish_is_not_waited_for(world):
    world.end(world.pod(1), "killed")
    world.run(lambda state: state.status.sessions[-1].joins)
    for rank in (0, 2, 3):
        progress(world, rank, step=STEPS)
        world.end(world.pod(rank), "finished")
    assert world.reach("Succeeded").status.step == STEPS
