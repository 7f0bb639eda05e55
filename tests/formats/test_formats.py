"""What a release has stored opens in every later one. The numbered folders are never edited."""

import json
import shutil
from pathlib import Path

import pytest

from rerail_controller.spec import JobSpec
from rerail_controller.status import Status
from tests.launching import in_process, rerail, resumed_steps

FORMATS = pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda it: it.name)


@FORMATS
def test_the_run_directory_resumes_to_the_undisturbed_result(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    in_process("checkpoints", "verify", run)
    assert in_process("report", run, "--json").json()["sessions"][0]["cause"].endswith("killed by SIGKILL")
    rerail("run", "--dir", run, folder / "train.py")
    assert resumed_steps(run) == [0, 8]  # the write of step 12 was cut off
    wanted, got = (json.loads(it.read_text()) for it in (folder / "result.json", run / "files/result.json"))
    assert got == pytest.approx(wanted, abs=1e-3)  # on another kind of CPU the last bits differ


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
