"""Ending a process together with whatever it has started."""

import contextlib
import os
import signal

import psutil


def kill_group(pid: int) -> None:
    """A trainer, and whatever it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill_session(leader: int) -> None:
    """A local agent's standby and trainers are all in its session, also once they have lost their parents."""
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                kill_group(os.getpgid(pid))
