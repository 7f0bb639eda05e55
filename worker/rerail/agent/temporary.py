"""The temporary files that a script means to remove itself, which it cannot when it is killed."""

import contextlib
import os
import shutil
from pathlib import Path

from rerail.rundir.names import UNFINISHED_SAVE


def remove_folders(folders: list[str], *, finished: str | None) -> None:
    """Removes the trainers' temporary folders, except that of a `finished` script if it holds any output."""
    for folder in folders:
        if folder != finished:
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def remove_unfinished_saves(folder: str) -> None:
    """Removes the half-written saves that a trainer has left links to in its folder."""
    for link in Path(folder).glob(f"{UNFINISHED_SAVE}*"):
        shutil.rmtree(link.resolve(), ignore_errors=True)
        link.unlink(missing_ok=True)
