"""Saving and loading models in a script that was written for one process, and so does both on every rank at once."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rerail.outside import whole_files
from rerail.protocol import session_number
from rerail.rundir import locks, scratch
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import UNFINISHED_SAVE, suffix
from rerail.session.identity import Session


class ModelFiles:
    """A save is written beside its target and then moved into place, so neither a kill nor a peer leaves half a file.

    Many formats take several files, so moving them and loading them exclude each other by a lock. No collective can
    do that, since a script may also save on one rank alone.
    """

    def __init__(self, session: Session, directory: RunDirectory, temporary: Path) -> None:
        self._session, self._lock_file, self._temporary = session, directory.lock_file("saving"), temporary
        self._prefix = f"{UNFINISHED_SAVE}{suffix(str(directory), 6)}-"

    @contextlib.contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        """Yields the path to save to, which has the target's name."""
        target = Path(os.path.abspath(target)) if target.name in ("", "..") else target.absolute()
        home = target if target.is_dir() else target.parent  # a folder may be a volume of its own
        home.mkdir(parents=True, exist_ok=True)
        self._remove_earlier_sessions(home)
        folder = Path(tempfile.mkdtemp(prefix=f"{self._prefix}{self._session.id}-", dir=home))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)  # a mount of an object store removes no folder
            (link := scratch.made(self._temporary) / folder.name).symlink_to(folder)
            stack.callback(link.unlink, missing_ok=True)
            yield folder / target.name
            with locks.if_possible(self._lock_file):  # without it, each file is still put in place at once
                _move_contents(folder, target.parent)

    def _remove_earlier_sessions(self, home: Path) -> None:
        """An agent removes its killed trainer's unfinished save, but a pod that is lost has no agent left to do so."""
        for folder in [] if self._session.is_understudy else home.glob(f"{self._prefix}[0-9]*"):
            if session_number(folder.name.removeprefix(self._prefix)) < session_number(self._session.id):
                shutil.rmtree(folder, ignore_errors=True)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return locks.if_possible(self._lock_file, shared=True)


def _move_contents(source: Path, destination: Path) -> None:
    for path in sorted(source.rglob("*")):
        place = (destination / path.relative_to(source)).resolve()
        if path.is_dir():
            place.mkdir(exist_ok=True)
        elif place.is_dir():
            raise IsADirectoryError(f"cannot save the model as {place}, which is a folder")
        else:
            whole_files.put_in_place(path, place)
