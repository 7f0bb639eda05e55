"""rerail's folders among the temporary files. A cleaner may remove them at any time, so each use makes them again."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from rerail.rundir import outages


def name_in(parent: Path | None = None, prefix: str = "") -> Path:
    """A path that nothing has, by default in the folder for temporary files. It is not made yet."""
    return Path(parent or tempfile.gettempdir(), f"{prefix}{uuid.uuid4().hex[:12]}")


@outages.waited_out
def made(folder: Path) -> Path:
    """It exists afterwards, and only this user can enter it. A full disk is waited for, as an outage is."""
    root = Path(tempfile.gettempdir())
    levels = [level for level in (*reversed(folder.parents), folder) if root in level.parents] or [folder]
    levels[0].parent.mkdir(parents=True, exist_ok=True)
    for level in levels:
        level.mkdir(0o700, exist_ok=True)
        # The sticky bit marks a folder that all users share. Elsewhere an owner may be mapped, as on NFS.
        if level.lstat().st_uid not in (0, os.getuid()) and root.stat().st_mode & stat.S_ISVTX:
            raise PermissionError(errno.EACCES, "another user has taken the name of a temporary folder", str(level))
    return folder


@contextlib.contextmanager
def temporary(parent: Path | None = None, prefix: str = "") -> Iterator[Path]:
    folder = name_in(parent, prefix)
    try:
        yield made(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
