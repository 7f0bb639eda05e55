"""Ending a trainer's process, which both the agent and the standby do."""

import contextlib
import os
import signal


def kill_group(pid: int) -> None:
    """A trainer, and whatever it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
