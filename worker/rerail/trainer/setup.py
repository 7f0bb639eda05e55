"""What is fixed before the script's first line: everything outside the script that changes the bits."""

import functools
import os
from pathlib import Path

import keras
import tensorflow as tf
import wrapt

from rerail.errors import RerailError
from rerail.exchange import strategies
from rerail.loop import run as runs
from rerail.loop import take_over
from rerail.messages import Launch
from rerail.private import adapters, unseeded
from rerail.private.adapters.adapter import Adapter
from rerail.private.patches import downloads, legacy_keras, tempfiles, tuner, xla
from rerail.private.patches.saving import Saving
from rerail.protocol import session_number
from rerail.rundir.directory import RunDirectory
from rerail.session import identity
from rerail.trainer import backends, gpu, meaning, rankless
from rerail.trainer.model_files import ModelFiles
from rerail.trainer.own_loops import OwnLoopWatch


def configure(launch: Launch) -> None:
    settings, assignment = launch.settings, launch.assignment
    session, temporary = identity.current(), Path(launch.temporary)
    backends.refuse_others(session, is_set=launch.backend_is_set)
    gpu.prepare(launch)
    directory = RunDirectory.at(settings.directory)
    if directory.store.local and not directory.store.local.is_dir():
        raise RerailError(f"run directory {directory} is gone: restore it from a copy, or start again")
    head, _ = directory.head(before=session_number(assignment.session))
    session.follow(head)
    # The thread count changes how sums are split, so a run keeps the one it began with.
    threads = head.threads if head and head.threads else settings.threads
    if "TF_NUM_INTRAOP_THREADS" not in os.environ:
        tf.config.threading.set_intra_op_parallelism_threads(threads)
    keras.utils.set_random_seed(session.seeding.seed)
    unseeded.mark()
    unseeded.watch_iteration(_say_draws_repeat)
    if settings.deterministic:
        tf.config.experimental.enable_op_determinism()
        xla.allow_with_determinism()
    run = runs.current()
    strategies.connect(
        run.group, assignment.peers, assignment.rank, on_use=run.note_strategy_collective, on_loss=run.end_for_loss
    )
    if session.is_understudy and session.workers > 1:
        rankless.prepare(session)
    tempfiles.redirect(self_deleting=session.folders.scratch(), other=temporary)
    files = ModelFiles(session, directory, temporary)
    saving = Saving(files.writing, files.reading, _say_not_overwritten)
    saving.patch_tensorflow()
    run.takes_over = functools.cache(lambda: meaning.takes_over(session, head))

    def patch(adapter: Adapter) -> None:
        saving.patch_keras(adapter)
        downloads.patch(adapter)
        take_over.install(adapter)

    patch(adapters.KERAS_3)
    wrapt.register_post_import_hook(lambda _: patch(adapters.for_keras_2()), "tf_keras")
    patch_tuner = functools.partial(tuner.patch, take_over.on_every_rank, files.writing, runs.run_id)
    wrapt.register_post_import_hook(lambda _: patch_tuner(), "keras_tuner")
    legacy_keras.follow_environment()
    OwnLoopWatch(run).start()


def _say_draws_repeat() -> None:
    message = (
        "in a Dataset that is read outside the training, random ops without a seed draw the same numbers, because "
        "rerail has set TensorFlow's global seed: give each a `seed` of its own"
    )
    identity.current().announce("Unfaithful", message)


def _say_not_overwritten(path: object) -> None:
    identity.current().announce("NotOverwritten", f"{path} exists and is left as it is, because of overwrite=False")
