"""Where a path lies: on storage that all workers see, on this worker's own disk, or where the script keeps nothing."""

import os
import sys
from collections.abc import Iterable, Sequence

from rerail.rundir.names import UNFINISHED_SAVE
from rerail.rundir.stores import is_url

_SYSTEM = "/proc", "/sys", "/dev", "/etc", "/lib", "/usr/lib", "/usr/share"
_CODE = ".py", ".pyc"
_FILES = "files:"


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


class Disks:
    """A path's *name* is the same in every session, even if the run directory or the working directory has moved."""

    def __init__(
        self, files: str, shared: Sequence[str] | None, private: Sequence[str], *, mirrored: bool = False
    ) -> None:
        """`files` is the run's folder for the script. `shared` is None if all workers are on one machine.
        `mirrored` says that `files` is this worker's copy of a folder in an object store."""
        self.files, self._shared, self._home, self.mirrored = files, shared, os.getcwd(), mirrored
        self._private = [*_SYSTEM, *private, *(folder for folder in sys.path if "-packages" in folder)]
        self._hidden = os.path.expanduser("~/.")

    def path(self, given: object, *, through_library: bool) -> str | None:
        """In full. None if it is no path, or no concern of the run's: a library's cache, or a part of the system."""
        if not isinstance(given, (str, bytes, os.PathLike)):
            return None
        if is_url(path := os.fsdecode(given)):
            return path
        if not path or "\0" in path or path.endswith(_CODE) or UNFINISHED_SAVE in path:
            return None
        path = os.path.abspath(path)
        if is_within(path, [self.files]):
            return path
        is_cache = through_library and path.startswith(self._hidden) and not self._home.startswith(self._hidden)
        return None if is_cache or is_within(path, self._private) else path

    def is_shared(self, path: str) -> bool:
        if is_within(path, [self.files]):
            return not self.mirrored
        return self._shared is None or is_url(path) or is_within(path, self._shared)

    def outlasts_the_pod(self, path: str) -> bool:
        return self.is_shared(path) or is_within(path, [self.files])

    def name(self, path: str) -> str:
        if is_within(path, [self.files]):
            return _FILES + path[len(self.files) :]
        return "." + path[len(self._home) :] if is_within(path, [self._home]) and self._home != "/" else path

    def path_of(self, name: str) -> str:
        if name.startswith(_FILES):
            return self.files + name.removeprefix(_FILES)
        return self._home + name[1:] if name.startswith(".") else name
