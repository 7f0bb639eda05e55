"""Three workers, killed at the worst moments and restarted from their checkpoints, against an undisturbed run."""

import json

import pytest

from tests.launching import SCRIPTS, exported_weights, read_lines, rerail, resumed_steps

EVERY, ROWS, EPOCHS, LAST_STEP = 10, 302, 5, 130


def train(folder, *faults):
    options = "--workers=3", "--no-heal", f"--checkpoint-every={EVERY}steps"
    rerail("run", *options, "--dir", folder, SCRIPTS / "audited.py", *faults)
    return folder


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return train(tmp_path_factory.mktemp("calm"))


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("killed"), "mid-epoch", "restore", "edge", "write")


def surviving_steps(folder):
    """Each step as it was last made, with the rows of all ranks."""
    return {line["step"]: line for line in read_lines(folder / "files/steps-0.jsonl")}


def ids_by_epoch(folder):
    steps = surviving_steps(folder).values()
    return [sorted(id for line in steps if line["epoch"] == epoch for id in line["ids"]) for epoch in range(EPOCHS)]


def test_the_weights_and_the_history_are_bit_identical(calm, killed):
    assert exported_weights(killed / "export/model.keras") == exported_weights(calm / "export/model.keras")
    ends = read_lines(calm / "files/end.jsonl") + read_lines(killed / "files/end.jsonl")
    assert len(ends) == 6
    assert all(end["history"] == ends[0]["history"] for end in ends)
    assert len(ends[0]["history"]["val_accuracy"]) == EPOCHS
    assert {end["strategy"] for end in ends} == {"CollectiveAllReduceStrategy"}


def test_every_fault_landed_mid_run_and_cost_only_the_steps_since_the_last_checkpoint(killed):
    faults = read_lines(killed / "files/faults.jsonl")
    assert [(note["name"], note["session"]) for note in faults] == [
        ("mid-epoch", 1),
        ("restore", 2),
        ("edge", 3),
        ("write", 4),
    ]
    resumed = resumed_steps(killed)
    assert len(resumed) == 5
    for fault, step in zip(faults, resumed[1:], strict=True):
        assert 0 < fault["committed"] <= step < LAST_STEP
        if fault["step"]:
            assert step < fault["step"] < fault["committed"] + 2 * EVERY  # one checkpoint may have been in flight
    steps = read_lines(killed / "files/steps-0.jsonl")
    for session in (3, 4, 5):
        assert next(note["step"] for note in steps if note["session"] == session) == resumed[session - 1] + 1


def test_a_checkpoint_that_was_cut_off_is_passed_over_and_swept(killed):
    fault = read_lines(killed / "files/faults.jsonl")[-1]
    assert resumed_steps(killed)[-1] == fault["step"] - EVERY
    assert not (killed / fault["folder"]).exists()


@pytest.mark.parametrize("run", ["calm", "killed"])
def test_each_row_is_trained_on_once_in_each_epoch(request, run):
    assert ids_by_epoch(request.getfixturevalue(run)) == [list(range(ROWS))] * EPOCHS


def test_each_epoch_has_another_order(calm):
    steps = surviving_steps(calm)
    assert len({tuple(steps[26 * epoch + 1]["ids"]) for epoch in range(EPOCHS)}) == EPOCHS


def test_the_comparison_fails_when_the_iterator_state_is_withheld(calm, tmp_path):
    train(tmp_path, "mid-epoch", "withhold-iterator")
    assert resumed_steps(tmp_path)[1] > 0
    assert exported_weights(tmp_path / "export/model.keras") != exported_weights(calm / "export/model.keras")
    assert ids_by_epoch(tmp_path) != [list(range(ROWS))] * EPOCHS


def test_a_resize_in_mid_epoch_keeps_every_global_batch(calm, tmp_path):
    command = ("--dir", tmp_path, f"--checkpoint-every={EVERY}steps", SCRIPTS / "audited.py", "mid-epoch")
    rerail("run", "--workers=2", "--backoff-limit=1", *command, expect=1)
    rerail("run", "--workers=3", *command)
    assert resumed_steps(tmp_path)[1] % 26

    def batches(folder):
        steps = surviving_steps(folder)
        return [steps[step]["ids"] for step in range(1, LAST_STEP + 1)]

    assert batches(tmp_path) == batches(calm)


def test_the_run_directory_is_laid_out_as_documented(killed):
    listed = rerail("checkpoints", "list", "--json", killed).json()
    assert [checkpoint["step"] for checkpoint in listed] == [110, 120, LAST_STEP]
    last = listed[-1]
    assert last["path"] == f"{killed}/step-000000130_session-{last['session']}"
    assert len(list(killed.glob("step-*"))) == 3
    files = json.loads((killed / listed[0]["path"] / "manifest.json").read_text())["files"]
    assert {"model.index", "model.data-00002-of-00003", "worker-0.iterator", "worker-2.iterator"} <= set(files)
    assert (killed / f"export_session-{last['session']}/model/saved_model.pb").exists()
    assert (killed / "export/model/saved_model.pb").exists()
