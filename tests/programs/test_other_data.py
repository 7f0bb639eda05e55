"""A finished stage is never passed off as the result of other data. One worker, as under plain `python`."""

import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import rerail
from rerail.feeds import summaries
from rerail.rundir.directory import RunDirectory
from tests.programs.test_edits import Interrupted, Watch, X, Y, make


class Batches(keras.utils.PyDataset):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4] * self.scale, Y[4 * index : 4 * index + 4]


def mapped(scale):
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(24).map(lambda x, y: (x * scale, y)).batch(4)


def through_python(scale):
    def scaled(x, y):
        return tf.ensure_shape(tf.numpy_function(lambda rows: rows * np.float32(scale), [x], tf.float32), x.shape), y

    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4).map(scaled)


def with_a_last_label(scale):
    return np.append(Y[:-1], Y[-1] * np.float32(scale))


INPUTS = {
    "arrays": lambda scale: {"x": X * scale, "y": Y, "batch_size": 4},
    "one label": lambda scale: {"x": X, "y": with_a_last_label(scale), "batch_size": 4},
    "one label of a Dataset": lambda scale: {
        "x": tf.data.Dataset.from_tensor_slices((X, with_a_last_label(scale))).batch(4)
    },
    "weights": lambda scale: {"x": X, "y": Y, "sample_weight": np.full(24, scale), "batch_size": 4},
    "class weights": lambda scale: {"x": X, "y": (Y > 0) * 1, "class_weight": {0: 1, 1: scale}, "batch_size": 4},
    "a map": lambda scale: {"x": mapped(scale)},
    "Python in a map": lambda scale: {"x": through_python(scale)},
    "a PyDataset": lambda scale: {"x": Batches(scale)},
    "a generator": lambda scale: {
        "x": (Batches(scale)[index % 6] for index in itertools.count()),
        "steps_per_epoch": 6,
    },
    "validation": lambda scale: {"x": X, "y": Y, "batch_size": 4, "validation_data": mapped(scale)},
}


@pytest.fixture
def fit(restart, tmp_path):
    """Returns the steps that a new session has made."""

    def in_a_new_session(arguments, stop_at=None):
        restart(tmp_path)
        rerail.fit(make(), epochs=2, verbose=0, callbacks=[watch := Watch(stop_at)], **arguments())
        return watch.steps()

    return in_a_new_session


@pytest.mark.parametrize("kind", INPUTS)
def test_the_same_data_skip_a_finished_stage_and_other_data_are_refused(fit, kind):
    assert [len(fit(lambda: INPUTS[kind](1.0))) for _ in range(2)] == [12, 0]
    name = "validation" if kind == "validation" else "training"
    with pytest.raises(rerail.RerailError, match=rf"stage 1 has finished.*\(other {name} data\).*--fresh"):
        fit(lambda: INPUTS[kind](0.5))
    assert fit(lambda: INPUTS[kind](1.0)) == []


@pytest.mark.parametrize("kind", ["arrays", "a map"])
def test_data_that_change_in_mid_stage_are_reported_and_then_count_as_the_stages(fit, kind, capsys):
    with pytest.raises(Interrupted):
        fit(lambda: INPUTS[kind](1.0), stop_at=11)
    assert fit(lambda: INPUTS[kind](0.5))[0] in (9, 11)
    assert "resuming with other training data" in capsys.readouterr().err
    assert fit(lambda: INPUTS[kind](0.5)) == []


def test_a_pydataset_that_gives_another_batch_in_mid_stage_stops_the_run(fit):
    with pytest.raises(Interrupted):
        fit(lambda: INPUTS["a PyDataset"](1.0), stop_at=11)
    with pytest.raises(rerail.RerailError, match="did not give the same batch"):
        fit(lambda: INPUTS["a PyDataset"](0.5))


def test_a_pipeline_that_never_gives_the_same_batch_is_not_refused(fit):
    def noisy():
        return {"x": through_python(1.0).map(lambda x, y: (x + tf.cast(tf.timestamp() % 1, tf.float32), y))}

    assert [len(fit(noisy)) for _ in range(2)] == [12, 0]


def test_a_checkpoint_without_summaries_is_judged_by_the_checksum_of_its_call(fit, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rerail.state.data_state.DataState.summaries", lambda _: None)
        fit(lambda: INPUTS["arrays"](1.0))
    record = json.loads((tmp_path / str(RunDirectory.at(str(tmp_path)).latest()) / "worker-0.json").read_text())
    assert record["summaries"] is None
    assert fit(lambda: INPUTS["arrays"](1.0)) == []
    with pytest.raises(rerail.RerailError, match="other training data"):
        fit(lambda: INPUTS["arrays"](0.5))


def test_another_cpus_rounding_is_no_edit_but_one_row_or_a_small_column_is():
    random = np.random.default_rng(0)
    table = random.random((60_000, 30), "float32")
    table[:, 0] *= 1e9
    rounded = np.where(random.random(table.shape) < 0.5, np.nextafter(table, np.float32("inf")), table)
    one_row, one_column = table.copy(), table.copy()
    one_row[777] = table[778]
    one_column[:, 5] *= 0.9
    recorded = json.loads(json.dumps(summaries.of(table)))
    found = [
        summaries.are_alike(recorded, summaries.of(changed)) for changed in (rounded, one_row, one_column, table[::-1])
    ]
    assert found == [True, False, False, False]


@pytest.mark.parametrize(
    "made",
    [
        lambda last: np.array(["a", last], object),
        lambda last: tf.constant(["a", last]),
        lambda last: tf.ragged.constant([[1.0], [2.0, ord(last)]]),
        lambda last: np.array([np.nan, np.inf, 1e300, ord(last)]),
        lambda last: tf.constant([1, ord(last)], tf.bfloat16),
        lambda last: [np.zeros((0, 3)), np.float32(ord(last))],
    ],
)
def test_every_kind_of_array_has_a_summary(made):
    recorded = json.loads(json.dumps(summaries.of(made("b"))))
    assert [summaries.are_alike(recorded, summaries.of(made(last))) for last in "bz"] == [True, False]
