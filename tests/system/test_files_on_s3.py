"""Each worker has its own copy of `files/` in an object store, and the store ends with the files of one process."""

import subprocess
import sys

from tests.launching import SCRIPTS, rerail
from tests.programs.test_as_if_once import SCRIPT, last_resumed_step, left_in, prepared

IN_FILES = f"""
import os, runpy, rerail
os.makedirs(rerail.directory() / "home/data")
os.chdir(rerail.directory() / "home")
open("data/first", "w").close()
runpy.run_path({str(SCRIPT)!r})
"""


def test_through_each_kind_of_recovery(server, tmp_path):
    (tmp_path / "train.py").write_text(IN_FILES)
    options = "--workers=3", "--checkpoint-every=4steps", "--dir", (url := "s3://bucket/bookkeeping")
    with subprocess.Popen([sys.executable, SCRIPT], cwd=prepared(tmp_path / "plain")) as plain:
        command = SCRIPTS / "dying.py", "5:1,47:0,72:012", "train.py"
        said = rerail("run", *options, *command, cwd=tmp_path, env=server.env | {"WITNESS_MARKS": str(tmp_path)}).stderr
    server.files.get(f"{url}/files/home", str(tmp_path / "stored"), recursive=True)
    assert (plain.returncode, left_in(tmp_path / "stored")) == (0, left_in(tmp_path / "plain"))
    assert [words in said for words in ("stand in for rank 1", "rank 0 took the state", "starts again")] == [True] * 3
    assert 48 <= last_resumed_step(said) <= 72
