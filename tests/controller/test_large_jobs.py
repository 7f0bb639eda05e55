"""The work of one decision, counted in lines of Python, grows no faster than the number of workers."""

import sys

import pytest

from rerail_controller.decide import decide
from rerail_controller.model import Observed
from tests.controller.world import World


def _kill_and_assign_nobody(world):
    world.end(world.pod(1), "killed")
    world.decide(crash_after=0)


def _give_notice(world):
    world.hear(world.pod(1), leaving=True)


def _take_over(world):
    for pod in list(world.pods.values()):
        world.change(pod, agent=None, silent_since=world.now, probed=True)


def lines_run(workers, disturb):
    world, events, tracer = World(workers=workers, stands_in=True).train_to(2), [], sys.gettrace()
    disturb(world)

    def note(frame, event, _):
        events.append(event)
        return note if "policies" in frame.f_code.co_filename or "model.py" in frame.f_code.co_filename else None

    sys.settrace(note)
    try:
        decide(world.job, Observed(world.status, tuple(world.pods.values())), world.now)
    finally:
        sys.settrace(tracer)
    return events.count("line")


@pytest.mark.parametrize("disturb", [_kill_and_assign_nobody, _give_notice, _take_over])
def test_four_times_the_workers_take_at_most_four_times_the_work(disturb):
    assert lines_run(160, disturb) <= 4 * lines_run(40, disturb)
