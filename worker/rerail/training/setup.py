"""What is fixed before the script's first line: everything outside the script that changes the bits."""

import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from rerail.errors import RerailError
from rerail.private import collectives
from rerail.protocol import Launch, session_number
from rerail.rundir.directory import RunDirectory
from rerail.rundir.stores import is_url


def configure(launch: Launch) -> None:
    settings, assignment = launch.settings, launch.assignment
    if assignment.understudy and tf.config.list_physical_devices("GPU"):
        raise RerailError("an understudy cannot share its trainer's GPU")
    directory = RunDirectory.at(settings.directory)
    if directory.store.local and not directory.store.local.is_dir():
        raise RerailError(f"run directory {directory} is gone: restore it from a copy, or start again")
    head, _ = directory.head(before=session_number(assignment.session))
    # The thread count changes how sums are split, so a run keeps the one it began with.
    threads = head.threads if head and head.threads else settings.threads
    if "TF_NUM_INTRAOP_THREADS" not in os.environ:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    keras.utils.set_random_seed(settings.seed)
    if settings.deterministic:
        tf.config.experimental.enable_op_determinism()
    collectives.configure(assignment.peers, assignment.rank)
    if len(assignment.peers) > 1:
        for name in ("save", "save_weights"):
            setattr(keras.Model, name, _whole_at_once(getattr(keras.Model, name), assignment.rank))


def _whole_at_once(save: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """A script that was written for one process saves its model on every rank, to one path, at one moment."""

    @functools.wraps(save)
    def save_and_rename(model: Any, filepath: Any, *arguments: Any, **named: Any) -> Any:
        one_file = str(filepath).endswith((".keras", ".h5")) and named.keys() <= {"include_optimizer"} and not arguments
        if not one_file or is_url(str(filepath)):
            return save(model, filepath, *arguments, **named)
        target = Path(filepath).resolve()
        save(model, own := target.with_name(f".rank-{rank}-{Path(filepath).name}"), **named)
        shutil.move(own, target)
        return None

    return save_and_rename
