"""`rerail run` in a real cgroup below this process's own, as under Slurm or systemd."""

import contextlib
import re
import uuid
from pathlib import Path

import pytest

from rerail.session import cgroups
from tests.launching import RERAIL, rerail, wait_for
from tests.wording import says

GREEDY = """
import os, pathlib, signal, subprocess, sys, time
import psutil

GRAB = "b'.' * (2 << 30)"
session = int(os.environ["RERAIL_SESSION"][:4])
if session == 1:
    eval(GRAB)
if session == 2:  # a kill that the trainer has outlived by seconds does not explain its own
    first_to_go = "open('/proc/self/oom_score_adj', 'w').write('1000');"
    assert subprocess.run([sys.executable, "-c", first_to_go + GRAB]).returncode == -signal.SIGKILL
    time.sleep(8)
    os.kill(os.getpid(), signal.SIGKILL)
if session == 3:
    pathlib.Path(f"/proc/{psutil.Process().parent().ppid()}/oom_score_adj").write_text("1000")
    eval(GRAB)
"""


@pytest.fixture
def run_within(tmp_path):
    """Runs a script on one worker under a memory limit, and returns what the command has said."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    v1 = "memory" in own
    group = Path(f"/sys/fs/cgroup/memory{own['memory']}" if v1 else f"/sys/fs/cgroup{own['']}", uuid.uuid4().hex)
    limit_file = group / ("memory.limit_in_bytes" if v1 else "memory.max")

    def run(limit, source, expect):
        limit_file.write_text(str(limit))
        with contextlib.suppress(OSError):  # a kernel may count no swap
            (group / ("memory.swappiness" if v1 else "memory.swap.max")).write_text("0")
        (tmp_path / "train.py").write_text(source)
        shell = ("-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs")
        return rerail(
            *shell, RERAIL, "run", "--workers=1", "train.py", program="sh", cwd=tmp_path, expect=expect
        ).stderr

    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"this user cannot make a cgroup: {error}")
    try:
        if not limit_file.exists():
            pytest.skip("a cgroup that is made here gets no memory controller")
        yield run
        wait_for(lambda: not (group / "cgroup.procs").read_text(), "the run's processes to end", 10)
    finally:
        group.rmdir()


def test_a_kill_for_memory_is_named_with_the_limit_and_no_other_is(run_within):
    trainer, other, agent = re.findall(r"warning: rank 0: (.*)", run_within(1 << 30, GREEDY, expect=0))
    assert (says(trainer, "out of memory ... 1Gi"), "pod" in trainer, other) == (True, False, "killed by SIGKILL")
    assert says(agent, "pod ... out of memory ... 1Gi")


def test_too_little_memory_to_import_tensorflow_is_named_with_the_limit(run_within):
    assert says(run_within(220 << 20, "", expect=1), "import ... out of memory ... 220Mi")


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/task", {"memory.events": 9, "job/memory.events": 7, "job/task/memory.events": 2}),
        ("0::/job/task", {"job/memory.events": 2}),
        ("0::/", {"memory.events": 2}),
        ("4:memory:/pods/a\n0::/", {"memory/memory.oom_control": 2}),
        ("4:cpu,memory:/a", {"cpu,memory/memory.oom_control": 0, "cpu,memory/a/memory.oom_control": 2}),
    ],
    ids=["v2", "v2 with the controller above", "a v2 container", "a v1 container", "v1 with a shared mount"],
)
def test_kills_are_counted_in_the_innermost_group(tmp_path, monkeypatch, own, files):
    """A kernel has the memory controller under only one of the two versions, so these are laid out as it would."""
    for name, kills in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"oom 5\noom_kill {kills}\n")
    (tmp_path / "own").write_text(f"{own}\n")
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_GROUPS", tmp_path)
    assert cgroups.oom_kills() == 2
