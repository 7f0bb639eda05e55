"""Running the real `rerail` command, and reading what it leaves.

Each run in a folder is checked for a session that has lost saved steps, unless the test says that it `goes_back`.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
import zipfile
from dataclasses import dataclass
from pathlib import Path

import h5py
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from rerail.agent import standby
from rerail.errors import RerailError
from rerail.protocol import Settings
from rerail_cli.main import app
from rerail_cli.watcher import Watcher
from rerail_controller.spec import Controls
from tests.recoveries import assert_progress_kept

ROOT = Path(__file__).parent.parent
SCRIPTS = ROOT / "tests" / "scripts"
EXAMPLES = ROOT / "examples"
RERAIL = Path(sys.executable).with_name("rerail")
AWKWARD = "units=[64,32] *? 100%s {0} é"
POLL_SECONDS = 0.3 if os.environ.get("RERAIL_TEST_KUBECONFIG") else 0.05  # each kubectl takes CPU from the workers
_reserved = []


def long(*values, when=True):
    """A case of a parametrized test that only `make test-all` runs."""
    return pytest.param(*values, marks=[pytest.mark.long] * when)


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


@functools.cache
def _fork_server():
    """Returns its process, which ends with this one, and the variables that lead a standby to it."""
    name, folder = f"rerail-test-{uuid.uuid4().hex}", ROOT / "tests/fork_server"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen(64)
        command = [sys.executable, "-P", folder / "server.py", str(listener.fileno())]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=standby.environment()
        )
    return process, {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "RERAIL_TEST_FORK_SERVER": name,
    }


def environment(more=None, *, cold=False):
    """Unless `cold`, standbys are forked from one process that has imported TensorFlow for all tests."""
    return os.environ | ({} if cold else _fork_server()[1]) | (more or {})


def _words(arguments, seed):
    """Most tests compare two runs, so `run` gets a seed. A later `--seed` wins, and None leaves it out."""
    first, *rest = map(str, arguments)
    return [first, *[f"--seed={seed}"] * (first == "run" and seed is not None), *rest]


def _check_runs(arguments, cwd):
    """The one that `--dir` names, or else those in the default place."""
    if arguments[0] == "run":
        words = [part for word in map(str, arguments) for part in (word.split("=", 1) if word[:2] == "--" else [word])]
        named = [Path(cwd or "", value) for option, value in itertools.pairwise(words) if option == "--dir"]
        for directory in named or (Path(cwd).glob("runs/*") if cwd else ()):
            assert_progress_kept(directory)


def rerail(*arguments, cwd=None, env=None, expect=0, program=RERAIL, cold=False, seed=0, goes_back=False):
    env = environment(env, cold=cold or program != RERAIL or arguments[0] not in ("run", "drill", "check", "check-gpu"))
    command = [program, *_words(arguments, seed)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == expect, f"{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
    if not goes_back:
        _check_runs(arguments, cwd)
    return Result(done.returncode, done.stdout, done.stderr)


@contextlib.contextmanager
def started(*arguments, cwd, env=None, cold=False, seed=0, goes_back=False):
    """`rerail` in the background, with its output in `cwd`/output."""
    with (cwd / "output").open("w") as output:
        process = psutil.Popen(
            [RERAIL, *_words(arguments, seed)], cwd=cwd, env=environment(env, cold=cold), stdout=output, stderr=output
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()
            process.wait()
        print((cwd / "output").read_text()[-4000:])
    if not goes_back:
        _check_runs(arguments, cwd)


def in_process(*arguments, expect=0):
    """A command that starts no worker, without the seconds that importing TensorFlow again would take."""
    done = CliRunner().invoke(app, list(map(str, arguments)))
    if not isinstance(done.exception, (RerailError, SystemExit, type(None))):
        raise done.exception
    error = str(done.exception) if isinstance(done.exception, RerailError) else ""
    assert done.exit_code == expect, done.output + error
    return Result(done.exit_code, done.stdout, done.stderr + error)


def local_job(folder, monkeypatch, source, **settings):
    """One worker, with settings that no flag gives, such as a pod's. Returns the last status, and the events."""
    (folder / "run").mkdir(parents=True)
    (folder / "train.py").write_text(source)
    settings = Settings(directory=str(folder / "run"), script="train.py", **settings)
    with monkeypatch.context() as patch:
        for name, value in environment().items():
            patch.setenv(name, value)
        watcher = Watcher("job", quiet=True)
        status = watcher.run("job", Controls(workers=1), settings, folder)
    assert_progress_kept(folder / "run")
    return status, watcher.events


def free_port():
    """It stays bound, so that no other process is given it. A server that sets SO_REUSEADDR can still listen on it."""
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def fetch(url):
    """Empty while nothing answers."""
    with contextlib.suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        return page.read().decode() or " "
    return ""


def metric(port, name, **labels):
    """The largest of its samples, or 0."""
    families = text_string_to_metric_families(fetch(f"http://127.0.0.1:{port}/metrics"))
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return max([0, *(sample.value for sample in samples if labels.items() <= sample.labels.items())])


def steps_of(directory):
    """(session, step) of each step that scripts/paced.py has made."""
    return [(line["session"], line["step"]) for line in read_lines(directory / "files/steps.jsonl")]


def wait_for_steps(directory, count, session=None):
    def enough():
        return len([step for step in steps_of(directory) if session in (None, step[0])]) >= count

    wait_for(enough, f"{count} steps")


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(POLL_SECONDS)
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
            lambda name, item: found.update({name: item[()].tobytes()}) if isinstance(item, h5py.Dataset) else None
        )
    assert found
    return found


def readme_commands(heading):
    """The shell blocks under one heading of the README."""
    sections = re.split(r"^#{1,2} (.*)\n\n", (ROOT / "README.md").read_text(), flags=re.MULTILINE)
    blocks = re.findall(r"```sh\n(.*?)```", sections[sections.index(heading) + 1], re.DOTALL)
    assert blocks
    return "".join(blocks)
