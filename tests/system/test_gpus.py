"""TensorFlow on a stand-in for NVIDIA's driver, which lets it list GPUs, and `check-gpu` on the CPU."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from rerail_cli.check_gpu import Checkup, Row, judge
from tests import launching
from tests.launching import local_job, rerail
from tests.wording import says

DRIVER = ("libcuda.so.1", "libnvidia-ml.so.1")
LIBRARIES = ("cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cufft.so.11", "cusolver.so.11", "cusparse.so.12")

NOTES_ITS_DEVICE = """
import json, os, rerail, tensorflow as tf

gpus = tf.config.list_physical_devices("GPU")
tf.config.experimental.set_memory_growth(gpus[0], True)
tf.config.set_visible_devices([], "GPU")
tf.constant(1)
names = ("CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH")
(rerail.directory() / f"{rerail.rank()}.json").write_text(json.dumps([len(gpus), *map(os.environ.get, names)]))
"""

LEAVES_A_SLOW_PROCESS = """
import os, pathlib, signal, subprocess, rerail

mark = rerail.directory() / "let go"
if os.environ["RERAIL_SESSION"].startswith("0001"):
    # A process that outlasts a SIGKILL cannot be made, so this one is recorded as if it were another rank's trainer.
    slow = subprocess.Popen(["sh", "-c", 'sleep 1.5; touch "$0"', mark], start_new_session=True)
    pathlib.Path(rerail.session.identity.current().settings.gpu_users, f"1-{slow.pid}").touch()
    os.kill(os.getpid(), signal.SIGKILL)
assert mark.exists()
"""


@pytest.fixture(scope="module")
def loader(tmp_path_factory, program):
    """A folder on the loader's path, and standbys that were started with it."""
    folder = tmp_path_factory.mktemp("libraries")
    source = Path(__file__).with_name("stand_in_driver.c")
    subprocess.run([program("gcc"), "-shared", "-fPIC", "-o", folder / "stand-in", source], check=True)
    for name in DRIVER:
        shutil.copy(folder / "stand-in", folder / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(folder))
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        server = launching._fork_server.__wrapped__()
        patch.setattr(launching, "_fork_server", lambda: server)
        yield folder
    server[0].communicate()


@pytest.fixture
def install(loader):
    def only(*names):
        for old in set(loader.glob("lib*")) - {loader / name for name in DRIVER}:
            old.unlink()
        for name in names:
            shutil.copy(loader / "stand-in", loader / f"lib{name}")

    only(*LIBRARIES, "cudnn.so.9")
    return only


@pytest.mark.parametrize(
    ("visible", "wanted", "words"),
    [
        (None, [[1, "0", None], [1, "1", None]], "each worker gets one of GPUs 0, 1"),
        ("5,GPU-3,-1,4", [[1, "5", "true"], [1, "GPU-3", "true"], [1, "5", "true"]], "3 workers share GPUs 5, GPU-3"),
    ],
)
def test_each_worker_gets_a_device_and_the_script_can_still_configure_it(tmp_path, install, visible, wanted, words):
    (tmp_path / "train.py").write_text(NOTES_ITS_DEVICE)
    env = {"CUDA_VISIBLE_DEVICES": visible} if visible else None
    result = rerail("run", "--workers", len(wanted), "train.py", cwd=tmp_path, env=env)
    assert [json.loads(path.read_text()) for path in sorted(tmp_path.glob("runs/train/files/*.json"))] == wanted
    assert words in result.stderr
    assert says(result.stderr, "on the CPU ... hidden the GPU")


def test_a_pod_starts_only_if_tensorflow_sees_its_gpu(tmp_path, monkeypatch, install):
    assert local_job(tmp_path / "sound", monkeypatch, NOTES_ITS_DEVICE, gpu="required")[0].phase == "Succeeded"
    assert json.loads((tmp_path / "sound/run/files/0.json").read_text())[2] == "true"  # it may be time-sliced
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, _ = local_job(tmp_path / "hidden", monkeypatch, "", gpu="required")
    assert status.last_failure.reason == "Refused"
    assert says(status.message, "no device ... CUDA_VISIBLE_DEVICES=''")


def test_missing_libraries_fail_check_gpu_and_only_warn_a_local_run(tmp_path, monkeypatch, install):
    install(*LIBRARIES)
    (row,) = rerail("check-gpu", "--json", expect=1).json()["checks"]
    assert "CUDA libraries are missing (libcudnn)" in row["detail"]
    status, events = local_job(tmp_path, monkeypatch, "import tensorflow as tf; tf.constant(1)", devices=("0",))
    assert status.phase == "Succeeded"
    assert ["missing (libcudnn)" in event.message for event in events if event.reason == "NoGpu"] == [True]


def test_nccl_is_refused_with_too_few_devices(tmp_path, loader):
    (tmp_path / "train.py").touch()
    result = rerail("run", "--workers=3", "--exchange=nccl", "train.py", cwd=tmp_path, expect=2)
    assert says(result.stderr, "NCCL ... 3 workers ... are 2")


def test_a_new_trainer_waits_until_the_device_is_free(tmp_path, monkeypatch, loader):
    status, _ = local_job(tmp_path, monkeypatch, LEAVES_A_SLOW_PROCESS, devices=("0",))
    assert (status.phase, status.restarts) == ("Succeeded", 1)


def test_on_the_cpu_the_checks_find_just_that(tmp_path, monkeypatch, loader):
    for name, value in launching.environment({"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)
    checkup = Checkup(tmp_path, [])
    assert judge("", checkup.step_on_gpu) == Row("", "FAILED", "rank 0's weights are on the CPU")
    assert "values are the same" in checkup.kill()
    assert [judge("", check).result for check in (checkup.float16, checkup.xla)] == ["ok", "ok"]
    assert [judge("", check).result for check in (checkup.own_devices, checkup.nccl)] == ["skipped", "skipped"]
