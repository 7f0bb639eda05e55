"""Running the real `rerail` command, and reading what it leaves."""

import contextlib
import json
import os
import subprocess
import sys
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

import h5py
import psutil

ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "tests" / "scripts"
EXAMPLES = ROOT / "examples"
RERAIL = Path(sys.executable).with_name("rerail")


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def rerail(*arguments, cwd=None, env=None, expect=0, program=RERAIL):
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=400)
    assert done.returncode == expect, f"{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
    return Result(done.returncode, done.stdout, done.stderr)


@contextlib.contextmanager
def started(*arguments, cwd, env=None):
    """`rerail` in the background, with its output in `cwd`/output."""
    with (cwd / "output").open("w") as output:
        process = psutil.Popen(
            [RERAIL, *map(str, arguments)], cwd=cwd, env=os.environ | (env or {}), stdout=output, stderr=output
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()
            process.wait()
        print((cwd / "output").read_text()[-4000:])


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return result


def read_lines(path):
    """JSON lines, without one that a kill cut short."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def committed_steps(directory):
    return sorted(int(path.parent.name[5:14]) for path in Path(directory).glob("step-*/manifest.json"))


def resumed_steps(directory):
    """The step that each session began from."""
    records = [json.loads(path.read_text()) for path in sorted(Path(directory).glob("sessions/*.json"))]
    return [record["ancestors"][0]["step"] if record["ancestors"] else 0 for record in records]


def exported_weights(source):
    """Every array of an exported .keras file, as bytes."""
    found = {}
    with zipfile.ZipFile(source) as archive, archive.open("model.weights.h5") as file, h5py.File(file) as weights:
        weights.visititems(
            lambda name, it: found.update({name: it[()].tobytes()}) if isinstance(it, h5py.Dataset) else None
        )
    assert found
    return found
