"""Locks on files. They are the kernel's, so one never outlives its holder."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def if_possible(file: Path, *, shared: bool = False) -> Iterator[None]:
    """Waits for the lock and holds it. Goes on without it if the file cannot be made, or the storage has no locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            opened = stack.enter_context(file.open("a+"))  # NFS shares a lock only on a file that is open for reading
            fcntl.flock(opened, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            stack.callback(fcntl.flock, opened, fcntl.LOCK_UN)  # closing is not enough if the script has forked
        yield
