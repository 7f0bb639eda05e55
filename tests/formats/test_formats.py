"""What a release has stored opens in every later one. The numbered folders are never edited."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from rerail_controller.spec import JobSpec
from rerail_controller.status import Status
from tests.launching import SCRIPTS, in_process, rerail, resumed_steps

FORMATS = pytest.mark.parametrize("folder", [Path(__file__).with_name("1")], ids=lambda folder: folder.name)
TWELVE = Path(__file__).with_name("1-twelve-workers")

# Places in result.json: the bias in front of BatchNorm, and the moving mean that follows it. That bias has a gradient
# of zero, so Adam moves it by rounding error alone, and where it ends depends on the CPU.
ROUNDING_NOISE = [9, 10, 15, 16]


def stored_weights(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    names = [name for name in reader.get_variable_to_shape_map() if name.startswith("model/sequential/")]
    return {name.removeprefix("model/"): reader.get_tensor(name) for name in names}


@pytest.mark.parametrize(("name", "step", "noise"), [("1", 8, ROUNDING_NOISE), ("1-additions", 8, [])])
def test_the_run_directory_resumes_to_the_undisturbed_result(name, step, noise, tmp_path):
    """The releases that wrote them made a step for each replica."""
    folder = Path(__file__).with_name(name)
    run = shutil.copytree(folder / "run", tmp_path / "run")
    in_process("checkpoints", "verify", run)
    assert in_process("report", run, "--json").json()["sessions"][0]["cause"].endswith("killed by SIGKILL")
    rerail("run", "--dir", run, "--per-replica", SCRIPTS / "format_1_watched.py", name)
    assert resumed_steps(run) == [0, step]

    wanted, got = (json.loads(path.read_text()) for path in (folder / "result.json", run / "files/result.json"))
    # On another kind of CPU the last bits differ.
    assert np.delete(got, noise) == pytest.approx(np.delete(wanted, noise), abs=1e-5)


@pytest.mark.parametrize(("name", "step"), [("1", 8), ("1-additions", 8)])
def test_every_rank_resumes_with_the_stored_weights_and_the_mean_of_the_statistics(name, step, tmp_path):
    run = shutil.copytree(Path(__file__).with_name(name) / "run", tmp_path / "run")
    [checkpoint] = run.glob(f"step-{step:09d}_*")
    first, second = (stored_weights(checkpoint / f"worker-{rank}") for rank in (0, 1))
    stored = stored_weights(checkpoint / "model") | {key: (first[key] + second[key]) / 2 for key in first}
    assert any((first[key] != second[key]).any() for key in first)
    rerail("run", "--dir", run, SCRIPTS / "format_1_watched.py", name)
    for rank in (0, 1):
        with np.load(run / f"files/resumed-{rank}.npz") as resumed:
            assert {key: weight.tobytes() for key, weight in resumed.items()} == {
                key: weight.tobytes() for key, weight in stored.items()
            }


@FORMATS
def test_the_job_is_read_whole_and_keeps_its_pods(folder):
    job = json.loads((folder / "job.json").read_text())
    status = Status.model_validate(job["status"])
    assert status.model_dump(mode="json", exclude_unset=True) == job["status"]
    spec = JobSpec.model_validate(job["spec"])
    assert spec.model_dump(mode="json", exclude_unset=True) == job["spec"]
    assert spec.revision() == job["revision"]


def test_inspecting_it_prints_nothing_of_tensorflows_own():
    done = rerail("checkpoints", "inspect", Path(__file__).parent / "1/run")
    assert ("metrics/loss/count" in done.stdout, done.stderr) == (True, "")


def test_a_run_of_twelve_workers_whose_index_is_in_text_order_verifies_exports_and_resumes(tmp_path):
    run, wanted = shutil.copytree(TWELVE / "run", tmp_path / "run"), json.loads((TWELVE / "weights.json").read_text())
    assert [result["problem"] for result in in_process("checkpoints", "verify", run, "--json").json()] == [None]
    in_process("checkpoints", "export", run, "-o", tmp_path / "model.keras")
    assert [weight.tolist() for weight in keras.saving.load_model(tmp_path / "model.keras").get_weights()] == [
        *wanted.values()
    ]

    rerail("run", "--workers=11", "--dir", run, TWELVE / "train.py", 1)
    assert resumed_steps(run) == [0, 2]
    assert json.loads((run / "files/weights.json").read_text()) == wanted
