"""Writing a file beside its place and then renaming it, so that a kill leaves no half file."""

import contextlib
import errno
import os
import shutil
import uuid
from pathlib import Path

from rerail.rundir import mounts
from rerail.rundir.names import UNFINISHED_SAVE

_ONLY_IN_PLACE = errno.EXDEV, errno.EBUSY, errno.EACCES
"""The target is on another volume, is a mount itself, or lies in a folder that may not be changed."""


def unfinished_name(path: str) -> str:
    """Beside `path`, and hidden from the script's listings."""
    return os.path.join(os.path.dirname(path), f"{UNFINISHED_SAVE}{uuid.uuid4().hex[:12]}")


def put_in_place(unfinished: str | Path, target: str | Path) -> None:
    """Where it cannot be renamed, it is copied, and a kill can cut that short as it would the script's own write.

    A mount of an object store shows the copy only once it is closed.
    """
    try:
        os.replace(unfinished, target)
    except OSError as error:
        if not (mounts.is_refusal(error) or error.errno in _ONLY_IN_PLACE):
            raise
        with open(unfinished, "rb") as source, mounts.create(Path(target)) as copy:
            shutil.copyfileobj(source, copy)
        os.remove(unfinished)


def replace(source: str, target: str) -> None:
    """Gives `target` the contents of `source`. It keeps its mode, and a link to it stays one."""
    target = os.path.realpath(target)
    shutil.copyfile(source, unfinished := unfinished_name(target))
    with contextlib.suppress(OSError):
        shutil.copymode(target, unfinished)
    put_in_place(unfinished, target)
