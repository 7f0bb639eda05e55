"""A trainer's temporary files, which it cannot remove itself when it is killed."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from rerail.messages import UNFINISHED_SAVE

_AUTOGRAPH_FILES = "**/__autograph_generated_file*"
"""TensorFlow removes these only in an exit handler, and their bytecode never."""


def make() -> str:
    return tempfile.mkdtemp(prefix="rerail-tmp-")


def remove(folder: str, *, finished: bool) -> None:
    """What a script that reached its end has left there is its output, and stays."""
    for link in Path(folder).glob(f"{UNFINISHED_SAVE}*"):
        shutil.rmtree(link.resolve(), ignore_errors=True)
        link.unlink(missing_ok=True)
    if finished:
        for file in Path(folder).glob(_AUTOGRAPH_FILES):
            file.unlink()
        with contextlib.suppress(OSError):
            os.rmdir(Path(folder, "__pycache__"))
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)
