"""The process that trainers are forked from."""

import re
import shutil
from pathlib import Path

import psutil
import pytest

from tests.launching import AWKWARD, SCRIPTS, exported_weights, rerail, resumed_steps, started, wait_for_steps

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def test_a_killed_standby_and_a_frozen_one_are_replaced_among_the_users_files_under_any_name(undisturbed_run, tmp_path):
    folder, code = tmp_path / AWKWARD, shutil.copytree(SCRIPTS, tmp_path / f"code {AWKWARD}")
    script = (code / "paced.py").rename(code / f"{AWKWARD}.py")
    theirs = [folder / "export/table.csv", folder / "checkpoint/notes.txt"]
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_text("mine")

    def trainer():
        return psutil.Process(int((folder / "files/pid-1").read_text()))

    options = ("--no-heal", "--dir", folder, "--checkpoint-every=10steps")
    with started("run", *options, script, "--epochs=3", cwd=tmp_path, cold=True) as command:
        wait_for_steps(folder, 25)
        trainer().parent().kill()
        wait_for_steps(folder, 25, session=2)
        (frozen := trainer().parent()).suspend()
        trainer().kill()
        wait_for_steps(folder, 1, session=3)
        (folder / "files/hurry").touch()
        assert command.wait(120) == 0
    assert 10 <= resumed_steps(folder)[1] < resumed_steps(folder)[2] < 150
    assert exported_weights(folder / "export/model.keras") == exported_weights(undisturbed_run / "export/model.keras")
    assert "rank 1: its standby" in (tmp_path / "output").read_text()
    assert not frozen.is_running()
    assert [file.read_text() for file in theirs] == ["mine", "mine"]


def test_a_tensorflow_that_cannot_be_imported_fails_the_job_at_once_with_its_error(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('libcudart is missing')")
    said = rerail("run", SCRIPTS / "paced.py", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}, expect=1, cold=True)
    assert "TensorFlow and Keras cannot be imported" in said.stderr
    assert "libcudart is missing" in said.stdout + said.stderr


@pytest.mark.skipif(
    not (HUGE_PAGES.exists() and "[madvise]" in HUGE_PAGES.read_text()), reason="this machine ignores the request"
)
@pytest.mark.parametrize(("env", "asks"), [({}, True), ({"GLIBC_TUNABLES": ""}, False)])
def test_a_trainer_asks_for_huge_pages_unless_told_otherwise(env, asks, tmp_path):
    (tmp_path / "maps.py").write_text("open('maps', 'w').write(open('/proc/self/smaps').read())")
    rerail("run", "--workers=1", "maps.py", cwd=tmp_path, env=env, cold=True)
    flags = re.findall(r"\[heap\].*?VmFlags:([^\n]*)", (tmp_path / "maps").read_text(), re.DOTALL)
    assert flags
    assert any("hg" in listed.split() for listed in flags) == asks
