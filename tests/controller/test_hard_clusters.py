"""Random trouble with room and with the API server. SEEDS sets how many lives are tried."""

import dataclasses
import math
import os
import random
from datetime import timedelta

import pytest

from rerail_controller.model import Ending
from tests.controller.world import World

KEEP, STORM = 90, 200
SEEDS = int(os.environ.get("SEEDS", 50))


def disturb(world, chance):
    """Returns whether a pod was lost."""
    fault, placed = chance.randrange(9), [pod for pod in world.pods.values() if pod.node and not pod.ended]
    if fault == 0:
        world.room = chance.choice([1, 2, 3, math.inf])
    elif fault == 1:
        world.quota = chance.choice([1, 2, 3, math.inf])
    elif fault == 2:
        world.gated = chance.random() < 0.3
    elif fault == 3:
        world.obstacle = None  # the controller restarts, and forgets it
    elif fault == 8:
        world.queued = "evicted" if chance.random() < 0.3 else None
    elif not placed:
        return False
    elif fault == 4:
        del world.pods[chance.choice(placed).uid]
    elif fault == 5:
        pod = chance.choice(placed)
        world.change(pod, deadline=pod.deadline or world.now + timedelta(seconds=30))
    elif fault == 6:
        world.change(chance.choice(placed), ended=Ending("Evicted", disrupted=True))
    elif (pod := chance.choice(placed)).agent and pod.agent.session and not pod.agent.exit:
        world.end(pod, "killed")
    return fault in (4, 5, 6) and bool(placed)


def lagging(world, earlier):
    """The watch is behind. But the controller hears the agents itself, and knows what it has made and deleted."""
    old = {pod.uid: pod for pod in earlier}
    stale = [
        dataclasses.replace(old[uid], agent=pod.agent, deadline=pod.deadline) if uid in old else pod
        for uid, pod in world.pods.items()
    ]
    return (*stale, *(dataclasses.replace(pod, silent_since=world.now) for pod in earlier if pod.uid not in world.pods))


def live(seed):
    chance = random.Random(seed)
    workers, spares = chance.randint(1, 4), chance.randint(0, 1)
    least = chance.choice([None, chance.randint(1, workers)])
    controls = {"workers": workers, "spares": spares, "min_workers": least, "keep_pods_seconds": KEEP}
    world, seen = World(steps=150, heals=seed % 2, backoff_limit=1000, **controls), ()
    lost, faults, was_queued = 0, 0, None
    for second in range(1500):
        stormy = second < STORM
        if stormy and chance.random() < 0.1:
            lost, faults = lost + disturb(world, chance), faults + 1
        if second == STORM:
            world.room, world.quota, world.gated = math.inf, math.inf, False
        if second >= STORM and (world.status.phase == "Queued" or world.status.finished):
            world.queued = None
        before, trouble = world.status, stormy and chance.random() < 0.3
        sound = {uid for uid, pod in world.pods.items() if not (pod.ended or pod.deadline)}
        seen = lagging(world, seen) if trouble and chance.random() < 0.7 else tuple(world.pods.values())
        actions = world.decide(
            crash_after=chance.choice([None, 0, 1, 2]) if trouble else None,
            seen=seen,
            attempts=(lambda: chance.choice([0, 1, 1, 2])) if trouble else lambda: 1,
        )

        status, members = world.status, {member.uid for member in before.members}
        if was_queued and not world.queued and before.phase != "Queued":
            lost += spares  # an eviction that is taken back before the pause has cost the spares, and has no event
        was_queued = world.queued
        healthy = [pod for pod in actions.delete if pod.uid in members & sound]
        if healthy and before.step and not (status.finished or world.queued):
            assert world.now - status.sessions[-1].ended > timedelta(seconds=KEEP), "a healthy member was deleted"
        assert sum(not (pod.deadline or pod.ended) for pod in world.pods.values()) <= workers + spares
        assert not status.order or (least or workers) <= len(status.members) <= workers
        assert status.failures <= faults
        assert not (world.queued and (actions.create or status.session != before.session))
        if status.finished and not stormy and all(pod.ended for pod in world.pods.values()):
            break
        world.tick()

    assert (world.status.phase, world.status.step) == ("Succeeded", 150)
    assert all(pod.ended for pod in world.pods.values()), "a pod leaked"
    assert (
        world.made
        <= (workers + spares) * (1 + sum(reason in ("HalfScheduled", "Queued") for reason in world.reasons())) + lost
    )
    assert world.requests <= 100 + 30 * faults + STORM * (workers + spares)


@pytest.mark.parametrize("first", range(0, SEEDS, 50))
def test_the_job_ends_keeps_its_members_and_asks_for_a_bounded_amount(first):
    for seed in range(first, first + 50):
        try:
            live(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
