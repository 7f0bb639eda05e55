"""Which losses are healed, and what is said of those that are not."""

import itertools
from datetime import timedelta

import pytest

from tests.controller.world import World
from tests.wording import says


@pytest.fixture
def world():
    return World(workers=3, heals=True).train_to(15)


def progress(world, rank, **fields):
    world.hear(world.pod(rank), progress=world.pod(rank).agent.progress.but(**fields))


def message(world, reason):
    (event,) = (candidate for candidate in world.events if candidate.reason == reason)
    return event.message


@pytest.mark.parametrize("kind", ["killed", "frozen", "oom"])
def test_the_others_go_on_and_no_step_is_lost(world, kind):
    world.end(world.pod(0), kind)
    world.end(world.pod(1), "peer")
    assert [assignment.survivors for _, assignment in world.decide().assign] == [(1, 2)] * 3
    status = world.reach("Running").status
    assert (status.sessions[-1].resumed_step, status.steps_lost, status.healings, status.restarts) == (15, 0, 1, 1)
    assert says(message(world, "Healed"), "rank 0 took the state")


def test_the_survivors_wait_for_a_pod_that_takes_minutes(world):
    world.room = 2
    del world.pods[world.pod(1).uid]
    world.wait(300).room = 3
    assert (world.reach("Running").status.sessions[-1].survivors, world.status.steps_lost) == ([0, 2], 0)


def test_a_second_loss_heals_with_a_survivor_that_has_not_heard_of_the_first(world):
    world.deaf.add(world.pod(2).uid)
    world.end(world.pod(0), "killed")
    world.decide()
    world.end(world.pod(1), "killed")
    world.deaf.clear()
    status = world.reach("Running").status
    assert (status.sessions[-1].survivors, status.steps_lost) == ([2], 0)


def test_a_trainer_from_before_a_restart_is_no_survivor(world):
    world.deaf.add(world.pod(2).uid)
    world.end(world.pod(0), "raised")
    world.decide()
    world.end(world.pod(1), "killed")
    world.wait(2)
    assert (len(world.status.sessions), world.status.sessions[-1].survivors) == (3, [])


def lose_all(world):
    for rank in range(3):
        world.end(world.pod(rank), "killed")


def lose_between_stages(world):
    for rank in range(3):
        progress(world, rank, no_healing="the loss was not within the epochs of a fit")
    world.end(world.pod(1), "killed")


def lose_and_shrink(world):
    world.edit(workers=2)
    world.end(world.pod(1), "killed")


def fail_in_the_healing(world):
    world.end(world.pod(1), "killed")
    world.decide()
    world.end(world.pod(1), "unhealed", "the script has been edited")


def hang_on_the_way(world):
    world.end(world.pod(1), "killed")
    world.decide()
    progress(world, 0, activity="restoring")
    world.hear(world.pod(0), silent_seconds=500)
    world.hear(world.pod(2), silent_seconds=119)
    assert not world.decide().assign
    world.hear(world.pod(2), silent_seconds=120)


def wait_in_the_script(world):
    world.end(world.pod(1), "killed")
    world.decide()
    world.hear(world.pod(1), silent_seconds=120)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lose_all, "no trainer has survived"),
        (lose_between_stages, "not within the epochs"),
        (lose_and_shrink, "number of workers"),
        (lambda world: world.end(world.pod(1), "raised"), "the script had raised"),
        (fail_in_the_healing, "rank 1: the script has been edited"),
        (wait_in_the_script, "rank 1 ... not come ... 120 s"),
        (hang_on_the_way, "rank 2 ... not come ... 120 s"),
    ],
)
def test_a_restart_says_why_it_is_no_healing_and_counts_once(world, fault, reason):
    fault(world)
    assert {(assignment.survivors, says(assignment.not_healed, reason)) for _, assignment in world.decide().assign} == {
        ((), True)
    }
    assert world.status.failures == 1
    for pod in list(world.pods.values()):
        world.hear(pod, silent_seconds=0)
    status = world.reach("Running").status
    assert (status.sessions[-1].resumed_step, status.healings, status.restarts) == (10, 0, 1)
    assert says(message(world, "NotHealed"), f"because ... {reason}")


def test_a_rank_that_dies_in_each_healing_fails_the_job(world):
    def kill_the_newcomer(world):
        if not world.status.finished:
            world.end(world.pod(1), "killed")
        return world.status.finished

    assert world.run(kill_the_newcomer).status.phase == "Failed"
    assert world.status.failures == world.job.controls.backoff_limit
    assert [bool(session.survivors) for session in world.status.sessions[:4]] == [False, True, True, False]


def test_a_pod_that_is_deleted_with_notice_leaves_by_a_healing(world):
    world.change(world.pod(2), deadline=world.now + timedelta(seconds=30))
    world.hear(world.pod(2), leaving=True)
    world.run(lambda state: state.status.healings)
    assert world.status.sessions[-1].resumed_step == world.status.checkpoint.step > 15
    assert (world.status.sessions[-1].survivors, world.status.steps_lost, world.status.failures) == ([0, 1], 0, 0)
    assert world.status.causes == {"PodDeleted": 1}


def test_the_session_goes_through_its_states():
    world, states = World(workers=2, heals=True), []

    def note(world):
        states.append(world.status.session_state)
        if world.status.step > 5 and not world.status.restarts:
            world.pods.pop(world.status.members[1].uid, None)
        return world.status.finished

    world.run(note)
    once = [state for state, _ in itertools.groupby(states)]
    assert once == ["none", "starting", "training", "none", "healing", "training", "stopping", "over"]


@pytest.mark.parametrize("grace", [0, 30])
def test_a_deletion_that_is_seen_before_its_signal_heals_too(grace):
    world = World(workers=3, spares=1, heals=True).train_to(15)
    pod = world.pod(2)
    world.change(pod, deadline=world.now + timedelta(seconds=grace))
    assert world.decide().status.order == "handover"
    if grace:
        world.hear(world.pod(2), leaving=True)
    else:
        del world.pods[pod.uid]
    status = world.reach("Succeeded").status
    assert ([session.survivors for session in status.sessions], status.steps_lost) == ([[], [0, 1]], 0)


def test_a_deleted_pod_that_is_never_signalled_does_not_stay_a_member(world):
    pod = world.pod(2)
    world.change(pod, deadline=world.now)
    world.wait(10)
    assert pod.uid not in [member.uid for member in world.status.members]


def lose_a_pod(world):
    del world.pods[world.pod(1).uid]


def suspend(world):
    world.edit(suspend=True)


@pytest.mark.parametrize(
    "happenings",
    [
        (lose_a_pod, suspend),
        (lose_a_pod, World.decide, suspend),
        (lose_a_pod, World.decide, World.tick, World.decide, suspend),
        (suspend, World.decide, lose_a_pod),
    ],
    ids=["at once", "while the pod starts", "in the healing", "just before the loss"],
)
def test_a_suspension_saves_the_survivors_steps(world, happenings):
    for happen in happenings:
        happen(world)
    status = world.reach("Suspended").status
    assert (status.sessions[-1].resumed_step, status.healings) == (15, 1)
    assert 15 <= status.checkpoint.step == status.step <= 17
    assert "StepsLost" not in world.reasons()
    assert not world.wait(5).pods


def test_a_deadline_saves_the_survivors_steps(world):
    lose_a_pod(world)
    world.edit(active_deadline_seconds=1)
    status = world.reach("Failed").status
    assert (status.last_failure.reason, status.checkpoint.step >= 15) == ("DeadlineExceeded", True)


@pytest.mark.parametrize("least", [None, 1])
def test_a_suspension_waits_for_room_no_longer_than_the_pods_are_kept_and_says_what_is_lost(world, least):
    world.room = 2
    lose_a_pod(world)
    world.edit(suspend=True, keep_pods_seconds=200, min_workers=least)
    assert world.wait(199).status.message.startswith("replacing the lost worker first")
    assert world.wait(3).status.phase == "Suspended"
    assert message(world, "StepsLost").startswith("steps 11 to 15 were not saved")


def test_a_suspension_does_not_wait_where_nobody_can_heal(world):
    lose_between_stages(world)
    suspend(world)
    assert (world.decide().status.phase, world.made) == ("Suspended", 3)
