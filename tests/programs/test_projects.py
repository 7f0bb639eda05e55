"""Whole projects that know nothing of rerail leave the files of one process, on three workers and through kills."""

import functools
import http.server
import json
import struct
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pytest

from rerail_cli import left_files
from tests.launching import ROOT, SCRIPTS, long, rerail

PROJECTS = ROOT / "tests/projects"
OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
}


@pytest.fixture
def url(tmp_path):
    (served := tmp_path / "served").mkdir()
    with zipfile.ZipFile(served / "tables.zip", "w") as archive:
        for number in range(2):
            rows = np.random.default_rng(number).normal(size=(100, 4))
            archive.writestr(f"tables/{number}.csv", "\n".join(["a,b,c,y", *(",".join(map(str, row)) for row in rows)]))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/tables.zip"
        server.shutdown()


@pytest.mark.parametrize("name", ["dated", long("downloaded"), long("folds"), long("fine_tuned")])
def test_the_drill_passes_and_the_files_are_those_of_plain_python(name, url, tmp_path):
    command = [PROJECTS / f"{name}.py", *["--url", url] * (name == "downloaded")]
    for folder in (homes := [tmp_path / "plain", tmp_path / "drilled"]):
        folder.mkdir()
    with subprocess.Popen([sys.executable, *command], cwd=homes[0]) as plain:
        result = rerail("drill", "--workers=3", "--json", *command, cwd=homes[1]).json()
    assert (plain.returncode, result["passed"]) == (0, True)
    assert "standing in" in [kill["way"] for kill in result["kills"]]
    wanted, found = (left_files.describe([(home, home)]) for home in homes)
    assert (len(wanted) > 1, found) == (True, wanted)


def wandb_records(path):
    """An offline run's file is a LevelDB log: blocks of 32 KiB, with a header of 7 bytes before it and each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(data):  # a whole record, or one's last piece
            yield Record.FromString(pieces)
            pieces = b""
        at += left if (left := -at % (32 << 10)) < 7 else 0


def test_mlflow_and_wandb_get_one_run_with_each_epoch_once(tmp_path):
    command = SCRIPTS / "dying.py", "20:1,65:012", PROJECTS / "tracked.py"
    said = rerail("run", "--workers=3", "--checkpoint-every=20steps", *command, cwd=tmp_path, env=OFFLINE).stderr
    assert ("stand in" in said, "resumed from step 60" in said) == (True, True)

    (losses,) = tmp_path.glob("mlruns/*/*/metrics/loss")
    assert [int(line.split()[2]) for line in losses.read_text().splitlines()] == list(range(6))
    assert [path.parent for path in tmp_path.glob("mlruns/[1-9]*/*/meta.yaml")] == [losses.parents[1]]
    assert "status: 3" in (losses.parents[1] / "meta.yaml").read_text()  # finished

    logs, epochs = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb")), []
    assert len({file.name for file in logs}) == 1
    for log in logs:
        for record in wandb_records(log):
            epochs += [
                json.loads(item.value_json)
                for item in record.history.item
                if "epoch/epoch" in (item.key, *item.nested_key)
            ]
    assert epochs == list(range(6))
