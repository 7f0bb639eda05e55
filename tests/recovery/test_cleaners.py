"""A cleaner of temporary files, such as systemd-tmpfiles, comes by in mid-run."""

import os
import shutil
import signal
import time

import pytest

from rerail.rundir import scratch, stores
from rerail.rundir.mirror import Mirror
from tests.launching import SCRIPTS, committed_steps, exported_weights, started, steps_of, wait_for


def test_checkpoints_a_recovery_and_the_export_follow_an_emptied_tmpdir(tmp_path, undisturbed_run):
    folder, temporary = tmp_path / "run", tmp_path / "tmp"
    temporary.mkdir()

    def clean():
        for each in temporary.iterdir():
            shutil.rmtree(each, ignore_errors=True)

    options = ("--dir", folder, "--checkpoint-every=10steps", "--no-heal", SCRIPTS / "paced.py", "--epochs=3")
    with started("run", *options, cwd=tmp_path, env={"TMPDIR": str(temporary)}) as command:
        wait_for(lambda: committed_steps(folder), "a checkpoint")
        clean()
        saved = committed_steps(folder)[-1]
        wait_for(lambda: committed_steps(folder)[-1] > saved, "a later checkpoint", 60)
        clean()
        os.kill(int((folder / "files/pid-1").read_text()), signal.SIGKILL)
        wait_for(lambda: steps_of(folder)[-1][0] == 2, "the recovery", 60)
        clean()
        (folder / "files/hurry").touch()
        assert command.wait(120) == 0
    assert saved + 10 < next(step for session, step in steps_of(folder) if session == 2) < 150
    assert "after 1 restarts" in (tmp_path / "output").read_text()
    assert exported_weights(folder / "export/model.keras") == exported_weights(undisturbed_run / "export/model.keras")


def everything(home):
    shutil.rmtree(home)


def old_files(home):
    for file in [path for path in home.rglob("*") if path.is_file() and path.stat().st_mtime < time.time() - 1000]:
        file.unlink()


@pytest.mark.parametrize("clean", [everything, old_files])
def test_files_that_a_cleaner_takes_from_a_mirror_come_back_and_stay_in_the_store(tmp_path, clean):
    store, home = stores.open_store(f"memory:/{tmp_path}"), tmp_path / "home"
    mirror = Mirror(store, home)
    for name in ("best.keras", "log.csv"):
        (mirror.folder / name).write_text(name)
    for file in home.rglob("*"):
        os.utime(file, (1, 1))
    mirror.push()
    for _ in range(2):
        clean(home)
        mirror.push()
        assert sorted(store.list("files")) == sorted(os.listdir(mirror.folder)) == ["best.keras", "log.csv"]
    (mirror.folder / "log.csv").unlink()
    mirror.push()
    assert store.list("files") == ["best.keras"]


@pytest.mark.skipif(os.geteuid(), reason="giving a folder away takes root")
def test_a_folder_that_another_user_has_made_in_its_place_is_not_used(tmp_path, monkeypatch):
    tmp_path.chmod(0o1777)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert scratch.made(tmp_path / "own/session").parent.stat().st_mode & 0o777 == 0o700
    os.chown(tmp_path / "own", 12345, 12345)
    with pytest.raises(PermissionError, match="another user"):
        scratch.made(tmp_path / "own/session")
