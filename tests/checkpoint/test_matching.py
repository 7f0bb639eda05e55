"""Which recorded stage a call is."""

import pytest

from rerail.checkpoint.matching import find_stage
from rerail.rundir.records import Call

SCRIPT = {1, 2, 3}
GONE = (9,)


def call(**changes):
    usual = {"statements": (1,), "rounds": 0, "model": "a", "data": 0, "initial_epoch": 0, "epochs": 5, "iterations": 0}
    return Call(**usual | changes)


FOLDS = [call(rounds=fold, data=fold) for fold in range(3)]
TWO_LINES = [call(), call(statements=(2,))]
CASES = {
    "the same call": (call(), [call()], 0, 0),
    "folds that are skipped": (FOLDS[2], FOLDS, 0, 2),
    "a new fold": (call(rounds=3), FOLDS, 0, None),
    "a fold that has been passed": (FOLDS[0], FOLDS, 1, None),
    "a line that is skipped before one that is like it": (TWO_LINES[1], TWO_LINES, 0, 1),
    "a line that never ran": (call(statements=(3,)), TWO_LINES, 0, None),
    "equal calls are taken in order": (call(), [call()] * 3, 1, 1),
    "one place with other work": (call(model="b"), [call(), call(model="b")], 0, 1),
    "more epochs": (call(epochs=9), [call()], 0, 0),
    "an edited line": (call(), [call(statements=GONE)], 0, 0),
    "edited lines go by the model": (call(model="b"), [call(statements=GONE), call(statements=GONE, model="b")], 0, 1),
    "a resume of its own": (call(initial_epoch=2, iterations=8), [call()], 0, 0),
    "one in another branch": (call(statements=(2,), initial_epoch=2, iterations=8), [call()], 0, 0),
    "another branch with another model": (
        call(statements=(2,), model="b", initial_epoch=2, iterations=8),
        [call()],
        0,
        None,
    ),
    "one with no epochs left": (call(initial_epoch=5), [call()], 0, 0),
    "a call that never had epochs": (call(epochs=0), [call()], 0, None),
    "a run that has no records of its calls": (call(), [None, None], 1, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_it_finds_the_stage(name):
    made, recorded, first, wanted = CASES[name]
    assert find_stage(made, recorded, first, SCRIPT) == wanted
