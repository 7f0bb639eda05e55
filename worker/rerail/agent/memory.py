"""The kernel's killer of processes that use too much memory."""

import contextlib
from pathlib import Path

FIRST_TO_GO = 1000


def oom_kills() -> int:
    """How many processes of this container the kernel has killed for memory, under cgroup v2 or v1."""
    for path in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"):
        with contextlib.suppress(OSError, KeyError, ValueError):
            return int(dict(line.split() for line in Path(path).read_text().splitlines())["oom_kill"])
    return 0


def set_oom_score(pid: int, score: int | None) -> None:
    """None for the agent's own."""
    with contextlib.suppress(OSError):
        text = Path("/proc/self/oom_score_adj").read_text() if score is None else str(score)
        Path(f"/proc/{pid}/oom_score_adj").write_text(text)
