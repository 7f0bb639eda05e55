"""What a rank reports of its waits for the others. The controller names a slow rank where that passes a half."""

import types

import pytest

from rerail.loop import progress
from rerail.session.agent_line import AgentLine
from rerail.session.cursor import Cursor

BUSY = (0.01, 0.0)


def shares(monkeypatch, *stages):
    """The share after each step. A step is the seconds that it computed, and those that it waited."""
    clock = types.SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    line, seen = AgentLine(), []
    for steps in stages:
        reporter = progress.ProgressReporter(line, Cursor(), None)
        for computed, waited in steps:
            clock.now += computed + waited
            reporter.note_step(1, progress.StepTime(computed + waited, computed, 0), {})
            reporter.send()
            seen.append(line.progress.peer_wait_share)
    return seen


@pytest.mark.parametrize(
    "stages",
    [
        pytest.param([[BUSY] * 50 + [(0.01, 3)] + [BUSY] * 50], id="one pause"),
        pytest.param([[BUSY] * 50 + [(0.01, 600)] + [BUSY] * 50], id="one long pause"),
        pytest.param([[BUSY] * 50, [(0.01, 2)] + [BUSY] * 50], id="a peer that begins a stage late"),
        pytest.param([[BUSY] * 50 + [(0.01, 0.04)] * 20 + [BUSY] * 50], id="a second of contention"),
    ],
)
def test_a_passing_wait_hardly_counts(monkeypatch, stages):
    assert 0 < max(shares(monkeypatch, *stages)) <= 0.1


@pytest.mark.parametrize(
    "stages",
    [
        pytest.param([[(0.002, 0.008)] * 1200], id="fast steps"),
        pytest.param([[(2, 8)] * 12], id="slow steps"),
        pytest.param([([BUSY] * 10 + [(0, 0.4)]) * 24], id="frequent stalls"),
        pytest.param([[(0.02, 0.08)] * 20] * 6, id="short stages"),
    ],
)
def test_a_lasting_wait_shows_in_twelve_seconds_or_twelve_long_steps(monkeypatch, stages):
    assert 0.5 < shares(monkeypatch, *stages)[-1] < 0.8
