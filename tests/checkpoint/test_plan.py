"""What a stage resumes from, and what an edit means."""

import pytest

from rerail.checkpoint.plan import StageCall, plan_resume, session_edits
from rerail.errors import RerailError
from rerail.feeds.position import Position
from rerail.rundir.records import Manifest, SessionRecord
from tests.wording import says

ARGUMENTS = {"batch_size": 4, "steps_per_epoch": None, "epochs": 3, "data_size": 24, "learning_rate": 0.1}
MID_EPOCH, EPOCH_START = Position(1, 2, 2), Position(2)
OPEN, DONE = {"finished": False}, {"finished": True}


def plan(stages, *, stage=0, step=0, workers=2, sharded=False, position=MID_EPOCH, **edits):
    common = {
        "session": "0001-aaaaaa",
        "step": 8,
        "first_step": 0,
        "epoch": 1,
        "batch": 2,
        "workers": 2,
        "created": 0,
        "plan": ARGUMENTS,
        "calls": (None,),
    }
    manifests = {number: Manifest(stage=number, **common | fields) for number, fields in stages.items()}
    return plan_resume(StageCall(stage, step, ARGUMENTS | edits, workers, sharded), manifests, position)


@pytest.mark.parametrize(
    ("stages", "call", "action"),
    [
        ({}, {}, "start"),
        ({0: DONE}, {"stage": 1}, "start"),
        ({0: OPEN}, {}, "resume"),
        ({0: DONE}, {}, "skip"),
        ({0: DONE, 1: OPEN}, {}, "skip"),
        ({0: DONE, 1: OPEN}, {"stage": 1}, "resume"),
        ({0: DONE, 2: OPEN}, {"stage": 1}, "repeat"),
        ({1: DONE}, {}, "repeat"),
        ({0: OPEN}, {"workers": 3}, "resume"),
        ({0: DONE}, {"workers": 3, "sharded": True, "data_size": 16}, "skip"),
        ({0: OPEN}, {"workers": 3, "sharded": True, "data_size": 16, "position": EPOCH_START}, "resume"),
        ({0: OPEN | {"first_step": 5}}, {"step": 5}, "resume"),
    ],
)
def test_without_an_edit_nothing_is_said_and_the_input_stays(stages, call, action):
    found = plan(stages, **call)
    assert (found.action, found.edited, found.restart_input_at, found.notices) == (action, set(), None, ())


@pytest.mark.parametrize(
    ("saved", "call", "restart", "said"),
    [
        (OPEN, {"learning_rate": 0.01}, None, ["learning_rate 0.1 -> 0.01"]),
        (OPEN, {"epochs": 2}, None, ["epochs 3 -> 2"]),
        (DONE, {"epochs": 5}, None, ["epochs 3 -> 5"]),
        (OPEN, {"batch_size": 8}, Position(1), ["batch_size 4 -> 8", "epoch 2 starts again"]),
        (OPEN, {"data_size": 20}, Position(1), ["data_size 24 -> 20", "epoch 2 starts again"]),
        (OPEN, {"steps_per_epoch": 3}, Position(1), ["steps_per_epoch None -> 3", "epoch 2 starts again"]),
        (OPEN, {"workers": 3, "sharded": True}, Position(2), ["a new pass ... epoch 2 starts again"]),
    ],
)
def test_an_edit_is_followed_and_said(saved, call, restart, said):
    found = plan({0: saved}, **call)
    assert (found.action, found.restart_input_at) == ("resume", restart)
    assert all(says(notice.message, words) for words, notice in zip(said, found.notices, strict=True))


@pytest.mark.parametrize(
    ("stages", "edit"),
    [({0: DONE}, {"learning_rate": 0.01}), ({0: DONE}, {"epochs": 2}), ({0: DONE, 1: OPEN}, {"epochs": 5})],
)
def test_an_edit_of_a_finished_stage_is_refused_unless_it_extends_the_last(stages, edit):
    with pytest.raises(RerailError, match=f"stage 1 has finished.*{next(iter(edit))}"):
        plan(stages, **edit)


def test_a_stage_that_begins_at_another_step_than_before_is_refused():
    with pytest.raises(RerailError, match="ended at step 7, not 5"):
        plan({0: OPEN | {"first_step": 5}}, step=7)


def test_a_sessions_edits_are_named_unless_the_one_before_recorded_nothing():
    blank = SessionRecord(session="0001-aaaaaa", run_id="r", created=0, root=1)
    before = blank.but(seed=1, code="a", workers=2)
    assert session_edits(blank, before) == session_edits(before, before) == []
    edited = before.but(seed=2, code="b")
    assert session_edits(before, edited) == ["resuming with changed code", "resuming with seed 2, not 1"]
