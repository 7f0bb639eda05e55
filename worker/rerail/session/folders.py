"""The folders that a trainer works in on its own machine."""

import atexit
import contextlib
import os
import shutil
from pathlib import Path

from rerail.rundir import nfs, scratch, stores
from rerail.rundir.mirror import Mirror


class Folders:
    """rerail's scratch space, and the script's `files/`, which for a run in an object store is a local mirror."""

    def __init__(self, home: Path | None = None, session: str = "") -> None:
        """`home` is the agent's scratch folder. It outlives a session, so that a mirror need not be fetched again."""
        self._home, self._session = home, session
        self._mirror: Mirror | None = None
        self._shared: Path | None = None

    @property
    def home(self) -> Path:
        if not self._home:
            self._home = scratch.name_in(prefix="rerail-")
            atexit.register(_remove_unless_forked, self._home, os.getpid())
        return self._home

    def scratch(self) -> Path:
        """The session's scratch folder, which its user must create.
        It is removed after the session, even after a kill."""
        return self.home / self._session

    def temporary(self) -> contextlib.AbstractContextManager[Path]:
        return scratch.temporary(self.scratch())

    def script_files(self, run_directory: str) -> Path:
        if not stores.is_url(run_directory):
            (files := Path(run_directory).absolute() / "files").mkdir(exist_ok=True)
            if files != self._shared:
                self._shared = files
                self.pull_files()
            return files
        if not self._mirror:
            mirror = Mirror(stores.open_store(run_directory), self.home)
            mirror.pull()
            self._mirror = mirror
        self._mirror.mend_if_cleaned()
        return self._mirror.folder

    def push_files(self) -> None:
        if self._mirror:
            self._mirror.push()

    def reset_mirror(self) -> None:
        if self._mirror:
            self._mirror.reset()

    def pull_files(self, *, outdated: bool = False) -> None:
        if self._mirror:
            self._mirror.pull(outdated=outdated)
        elif self._shared:
            nfs.refresh_tree(self._shared)


def _remove_unless_forked(folder: Path, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)
