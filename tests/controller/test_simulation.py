"""Random faults against the decision function."""

import dataclasses
import random
from datetime import timedelta

import pytest

from rerail.protocol import session_number
from rerail_controller.model import Ending
from tests.controller.world import START, STEPS, World
from tests.launching import long


def disturb(world, chance):
    pods = [pod for pod in world.pods.values() if pod.agent and not pod.ended]
    if not pods:
        return
    pod, fault = chance.choice(pods), chance.randrange(9)
    if fault == 0:
        del world.pods[pod.uid]
    elif fault == 1:
        world.change(pod, deadline=pod.deadline or world.now + timedelta(seconds=30))
    elif fault == 2:
        world.change(pod, ended=Ending("OOMKilled", code=137))
    elif fault == 3:
        world.change(pod, silent_since=pod.silent_since or world.now)
    elif fault == 4:
        world.change(pod, silent_since=None, ready=True)
    elif fault == 5 and pod.agent.session and not pod.agent.exit:
        world.end(pod, chance.choice(["killed", "raised", "peer"]))
    elif world.status.finished:
        return
    elif fault == 6:
        world.edit(workers=chance.randint(1, 4))
    elif fault == 7:
        world.edit(suspend=True)
    elif fault == 8:
        world.edit(revision=f"r{world.job.generation}")


def as_heard(world, chance, heard):
    """Some agents' latest reports have not arrived. `heard` has the last that has, of each."""
    heard |= {uid: pod.agent for uid, pod in world.pods.items() if not heard.get(uid) or chance.random() < 0.6}
    return tuple(dataclasses.replace(pod, agent=heard[uid]) for uid, pod in world.pods.items())


def assert_the_number_of_pods(world):
    """After a whole decision there are as many as the spec asks for, with these exceptions alone."""
    controls, status = world.job.controls, world.status
    wanted = 0 if controls.suspend else controls.workers + controls.spares
    members = {member.uid for member in status.members if status.order and member.uid}
    alive = {uid: pod for uid, pod in world.pods.items() if not (pod.deadline or pod.ended)}
    if controls.suspend and status.session_state in ("none", "healing") and status.phase != "Suspended":
        # A suspension waits for a healing, and for nothing else.
        assert status.order or any(
            member.uid in alive and not alive[member.uid].agent.progress.no_healing for member in status.members
        )
        assert controls.workers <= len(alive) or status.retry_time
        assert len(alive) <= controls.workers + controls.spares or alive.keys() <= members
        return
    # A session that is about to be resized or suspended keeps its own.
    assert len(alive) <= wanted or alive.keys() <= members
    # None is made during a back-off, or before pods of an old spec have paused, and no spare during a recovery.
    if not (status.retry_time or any(pod.revision != world.job.revision for pod in alive.values())):
        settled = status.phase == "Running" and members <= alive.keys()
        assert len(alive) >= (wanted if settled else min(wanted, controls.workers))


@pytest.mark.parametrize("understudies", [False, True])
@pytest.mark.parametrize("seed", [long(seed, when=seed >= 50) for seed in range(150)])
def test_the_invariants_hold_and_the_job_finishes_once_the_faults_stop(seed, understudies):
    """`World` itself asserts that a rank has one owner in a session, that an agent's sessions only grow, and that
    no member's trainer is ended for an understudy."""
    chance = random.Random(seed)
    controls = {
        "workers": chance.randint(1, 4),
        "spares": chance.randint(0, 1),
        "backoff_limit": chance.choice([2, 1000]),
    }
    world = World(understudies, heals=seed % 3 > 0, stands_in=seed % 3 == 2, **controls)
    number, ending, heard = 0, None, {}
    for second in range(900):
        stormy = second < 150
        if stormy and chance.random() < 0.2:
            disturb(world, chance)
        if world.status.phase == "Suspended":
            world.edit(suspend=False)
        crash_after = chance.randrange(3) if stormy and chance.random() < 0.2 else None
        world.decide(crash_after=crash_after, seen=as_heard(world, chance, heard) if seed % 2 else None)

        status = world.status
        assert session_number(status.session or "0") >= number
        number = session_number(status.session or "0")
        assert len({member.uid for member in status.members} - {""}) == len(status.present)
        assert status.phase != "Running" or status.sessions[-1].resumed_step is not None or status.sessions[-1].joins
        if crash_after is None and not status.finished:
            assert_the_number_of_pods(world)
        assert sum(status.seconds.values()) == pytest.approx((status.update_time - START).total_seconds())
        assert ending in (None, (status.phase, status.completion_time)), "a finished job changed"
        ending = (status.phase, status.completion_time) if status.finished else None
        if ending and world.now > status.completion_time + timedelta(seconds=70) and not stormy:
            break
        world.tick()

    assert world.status.phase == "Succeeded" or world.status.failures == world.job.controls.backoff_limit == 2
    assert world.status.phase == "Failed" or world.status.step == world.status.checkpoint.step == STEPS
    assert all(pod.ended or (pod.deadline and pod.silent_since) for pod in world.pods.values()), "a pod leaked"
    assert all(pod.ended for pod in world.wait(100).pods.values()), "a pod stays on a lost node"
