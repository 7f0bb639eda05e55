"""What earlier releases have stored, and the run directories in tests/formats do not hold."""

import numpy as np

from rerail.feeds.position import Position
from rerail.objects import values
from rerail.rundir.records import Manifest
from rerail.state import upgrades
from rerail.state.snapshot import RankRecord


def test_a_csv_loggers_state_gives_the_size_of_its_file():
    states = values.encode({"CSVLogger/0": 120, "CSVLogger/0/attributes": ({}, []), "Counter/0": 3}, {})
    record = RankRecord(Position(), [], [], None, None, callbacks=states)
    assert upgrades.file_sizes(record, {"CSVLogger/0": "log.csv", "CSVLogger/1": "new.csv"}) == {"log.csv": 120}


def test_a_callbacks_array_is_refilled_only_if_it_was_changed_in_place():
    changed = {"wait": 2, "shared": np.ones(1), "replaced": np.ones(1)}
    state = upgrades.callback_state((changed, ["lock", "table"], {"in_place": ["shared"], "checksums": {"table": 7}}))
    assert [path for path, (_, in_place) in state["saved"].items() if in_place] == ["wait", "shared"]
    assert state["unsaved"] == {"lock": 0, "table": 7}
    assert upgrades.callback_state(state) == state


def test_a_stage_began_where_the_one_before_ended():
    first = Manifest(session="0001-aaaaaa", step=8, stage=0, epoch=2, batch=0, finished=True, workers=2, created=0)
    second = first.but(step=12, stage=1, earlier=(str(first.name),))
    stored = first, second, second.but(first_step=10)
    assert [upgrades.manifest(manifest).first_step for manifest in stored] == [0, 8, 10]
