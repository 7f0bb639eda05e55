"""What is fixed before the script's first line: everything outside the script that changes the bits."""

import os
from pathlib import Path

import keras
import tensorflow as tf

from rerail.errors import RerailError
from rerail.exchange import group
from rerail.messages import Launch
from rerail.private.patches import saving, tempfiles
from rerail.protocol import session_number
from rerail.rundir.directory import RunDirectory
from rerail.session import identity
from rerail.trainer.model_files import ModelFiles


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
    group.listen(assignment.peers, assignment.rank)
    session, temporary = identity.current(), Path(launch.temporary)
    tempfiles.redirect(self_deleting=session.folders.scratch(), other=temporary)
    files = ModelFiles(session, directory, temporary)
    saving.patch(writing=files.writing, reading=files.reading, on_refused_overwrite=_say_not_overwritten)


def _say_not_overwritten(path: object) -> None:
    identity.current().announce("NotOverwritten", f"{path} exists and is left as it is, because of overwrite=False")
