"""What is fixed before the script's first line: everything outside the script that changes the bits."""

import os

import keras
import tensorflow as tf

from rerail.errors import RerailError
from rerail.private import collectives
from rerail.protocol import Launch, session_number
from rerail.rundir.directory import RunDirectory


def configure(launch: Launch) -> None:
    settings, assignment = launch.settings, launch.assignment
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
