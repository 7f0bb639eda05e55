"""A script that never asks for its rank leaves the files that it does under plain Python."""

import re
import subprocess
import sys

import pytest

from tests.launching import SCRIPTS, long, rerail
from tests.recoveries import recoveries

SCRIPT = SCRIPTS / "bookkeeping.py"
DATED = ".h5", ".keras", ".db", ""


def prepared(folder):
    (folder / "data").mkdir(parents=True)
    (folder / "data/first").touch()
    return folder


def left_in(folder):
    """Some formats hold the time or a count of their changes, so only such a file's name counts."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    names = [re.sub("^dated/[^/]+", "dated/#", str(path.relative_to(folder))) for path in files]
    return [(name, path.suffix in DATED or path.read_bytes()) for name, path in zip(names, files, strict=True)]


def last_resumed_step(said):
    return int(["0", *re.findall(r"resumed from step (\d+)", said)][-1])


@pytest.mark.parametrize(
    ("kills", "heal", "arguments", "ways"),
    [
        ("5:1,47:0,72:012", "--heal", [], ["stand in for rank 1", "rank 0 took the state", "starts again"]),
        long("5:1,45:2", "--heal", ["--rotate"], ["stand in for rank 1", "stand in for rank 2"]),
        long("12:0,40:2,41:1,72:0", "--no-heal", [], ["starts again"]),
    ],
)
def test_three_workers_leave_them_through_each_kind_of_recovery(tmp_path, kills, heal, arguments, ways):
    options = "--workers=3", heal, "--checkpoint-every=4steps", "--dir", tmp_path / "run", SCRIPTS / "dying.py", kills
    with subprocess.Popen([sys.executable, SCRIPT, *arguments], cwd=prepared(tmp_path / "plain")) as plain:
        said = rerail("run", *options, SCRIPT, *arguments, cwd=prepared(tmp_path / "home")).stderr
    assert (plain.returncode, left_in(tmp_path / "home")) == (0, left_in(tmp_path / "plain"))
    assert [way in said for way in ways] == [True] * len(ways)
    assert len(recoveries(tmp_path / "run")) >= len(ways)
    if "starts again" in ways:
        assert 48 <= last_resumed_step(said) <= 72
    assert [line for line in said.splitlines() if "warning" in line and "SIGKILL" not in line] == []
