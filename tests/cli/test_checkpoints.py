"""`rerail checkpoints`, and what plain TensorFlow can do with a run directory."""

import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import rerail
from rerail.rundir import stores
from rerail.rundir.directory import RunDirectory
from tests.launching import AWKWARD, in_process, resumed_steps

KERNEL = "model/sequential/dense/kernel"
ROWS = np.random.default_rng(0).normal(size=(5, 8)).astype("float32")


@pytest.fixture
def trained(undisturbed_run):
    return keras.saving.load_model(undisturbed_run / "export/model.keras")


@pytest.fixture
def saver_files(tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.get_variable("head/kernel", initializer=np.arange(6, dtype="float32").reshape(2, 3))
        tf.compat.v1.get_variable("head/biases", initializer=np.ones(3, "float32"))
        session.run(tf.compat.v1.global_variables_initializer())
        return tf.compat.v1.train.Saver().save(session, str(tmp_path / "old.ckpt"))


def test_tensorflow_reads_a_moved_run_directory_without_rerail(undisturbed_run, trained, tmp_path):
    shutil.copytree(undisturbed_run, tmp_path / "moved")
    program = (
        "import sys; sys.modules['rerail'] = None; import tensorflow as tf; print(tf.train.latest_checkpoint('moved'));"
        f"print(tf.train.load_checkpoint('moved').get_tensor({KERNEL!r}).tobytes().hex())"
    )
    path, kernel = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).split()
    assert path.startswith("moved/step-000000150_session-0001-")
    assert kernel == trained.weights[0].numpy().tobytes().hex()


def test_inspect_shows_tensors_values_and_the_position(undisturbed_run, trained):
    shown = in_process("checkpoints", "inspect", undisturbed_run, "--step=60", "--json").json()
    assert {"name": KERNEL, "dtype": "float32", "shape": [8, 16]} in shown["tensors"]
    assert (shown["position"]["number"], shown["position"]["index"]) == (1, 10)
    values = in_process("checkpoints", "inspect", undisturbed_run, "--tensor", KERNEL, "--json").json()
    assert values == trained.weights[0].numpy().tolist()
    assert "it has 10, 20" in in_process("checkpoints", "inspect", undisturbed_run, "--step=7", expect=2).stderr


def test_inspect_reads_any_tensorflow_checkpoint(saver_files, tmp_path):
    assert "head/kernel" in in_process("checkpoints", "inspect", saver_files).stdout
    path = tf.train.Checkpoint(net=tf.train.Checkpoint(scale=tf.Variable([1, 2]))).save(str(tmp_path / "new/ckpt"))
    assert in_process("checkpoints", "inspect", path, "--tensor=net/scale", "--json").json() == [1, 2]


def test_verify_names_the_damage(undisturbed_run, tmp_path):
    in_process("checkpoints", "verify", undisturbed_run)
    folder = shutil.copytree(undisturbed_run, tmp_path / "run")
    next(folder.glob("step-000000020_*/worker-1.json")).write_text("{}")
    results = in_process("checkpoints", "verify", folder, "--json", expect=1).json()
    assert [
        (result["step"], "worker-1.json has 2 bytes" in result["problem"]) for result in results if result["problem"]
    ] == [(20, True)]


def test_export_needs_no_script(undisturbed_run, trained, tmp_path):
    for form, name in (("keras", "m.keras"), ("saved-model", "saved"), ("saver", "m.ckpt")):
        in_process("checkpoints", "export", undisturbed_run, "--format", form, "-o", tmp_path / name)
    wanted = trained(ROWS).numpy()
    assert np.array_equal(keras.saving.load_model(tmp_path / "m.keras")(ROWS), wanted)
    saved = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(saved.serve(ROWS), wanted, atol=1e-6)
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        tf.compat.v1.train.import_meta_graph(str(tmp_path / "m.ckpt.meta")).restore(session, str(tmp_path / "m.ckpt"))
        (given,), (result,) = graph.get_collection("inputs"), graph.get_collection("outputs")
        np.testing.assert_allclose(session.run(result, {given: ROWS}), wanted, atol=1e-6)

    in_process("checkpoints", "export", undisturbed_run, "--step=10", "-o", tmp_path / "early.keras")
    assert not np.allclose(keras.saving.load_model(tmp_path / "early.keras")(ROWS), wanted)
    assert (
        "exists already"
        in in_process("checkpoints", "export", undisturbed_run, "-o", tmp_path / "m.keras", expect=2).stderr
    )


def test_a_model_starts_from_another_runs_weights_or_a_savers(undisturbed_run, trained, saver_files):
    fresh = keras.models.clone_model(trained)
    rerail.load_weights(fresh, undisturbed_run)
    assert np.array_equal(fresh(ROWS), trained(ROWS))

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="head")], name="net")
    with pytest.raises(rerail.RerailError, match="net/head/bias is not there"):
        rerail.load_weights(model, saver_files)
    rerail.load_weights(model, saver_files, names={"net/head/bias": "head/biases"})
    assert model(np.ones((1, 2))).numpy().tolist() == [[4, 6, 8]]


def test_a_checkpoint_with_sound_checksums_that_cannot_be_restored_is_damaged(restart, tmp_path, capsys):
    def train():
        restart(tmp_path, every="2steps")
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        rerail.fit(model, ROWS, ROWS[:, 0], batch_size=1, verbose=0)
        return model.get_weights()[0].tobytes()

    wanted, directory = train(), RunDirectory.at(str(tmp_path))
    manifest = directory.manifest(name := directory.latest())
    shard = tmp_path / str(name) / "model.data-00000-of-00001"
    shard.write_bytes(shard.read_bytes()[::-1])
    files = manifest.files | {shard.name: stores.measure(directory.store, f"{name}/{shard.name}")}
    directory.commit(manifest.but(files=files))
    directory.verify(name)

    results = in_process("checkpoints", "verify", tmp_path, "--json", expect=1).json()
    assert [(result["step"], "cannot read" in result["problem"]) for result in results if result["problem"]] == [
        (5, True)
    ]
    assert train() == wanted
    assert "falling back to step 4" in capsys.readouterr().err
    assert resumed_steps(tmp_path) == [0, 4]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["report", "-o", "notes.html"], "notes.html"),
        (["checkpoints", "export", "--format=saver", "-o", "m"], "m.meta"),
        (["checkpoints", "export", "--format=saver", "-o", "m"], "m.data-00000-of-00001"),
    ],
)
def test_no_command_writes_over_the_users_file(undisturbed_run, tmp_path, monkeypatch, command, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("<!doctype html>mine")
    assert name in in_process(*command, undisturbed_run, expect=2).stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["<!doctype html>mine"]


def test_a_report_replaces_an_earlier_one(undisturbed_run, tmp_path):
    in_process("report", Path(__file__).parents[1] / "formats/1/run", "-o", tmp_path / "report.html")
    before = (tmp_path / "report.html").read_text()
    in_process("report", undisturbed_run, "-o", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text() != before


def test_any_name_works_for_what_is_read_and_written(undisturbed_run, trained, saver_files, tmp_path):
    run = shutil.copytree(undisturbed_run, tmp_path / AWKWARD)
    in_process("checkpoints", "verify", run)
    for form, name in (("keras", "[m].keras"), ("saved-model", "[saved]"), ("saver", "[m]")):
        in_process("checkpoints", "export", run, "--format", form, "-o", run / name)
    for source in (run, run / "[m]"):
        rerail.load_weights(fresh := keras.models.clone_model(trained), source)
        assert np.array_equal(fresh(ROWS), trained(ROWS))
    assert "variables/0" in in_process("checkpoints", "inspect", run / "[saved]").stdout


def test_the_weights_of_a_hand_written_loop_can_be_loaded(restart, tmp_path, trained):
    restart(tmp_path)
    rerail.track("network", trained)
    list(rerail.batches(ROWS))
    rerail.load_weights(fresh := keras.models.clone_model(trained), tmp_path)
    assert np.array_equal(fresh(ROWS), trained(ROWS))
