"""What is fixed before the script's first line: everything outside the script that changes the bits."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf
import wrapt

from rerail.errors import RerailError
from rerail.exchange import strategies
from rerail.feeds.tfdata import unseeded
from rerail.feeds.tfdata.cache_files import CacheFiles
from rerail.feeds.tfdata.own_reads import OwnReads
from rerail.frameworks import adapters
from rerail.frameworks.adapters.adapter import Adapter
from rerail.frameworks.replacement import replace_for_good
from rerail.loop import public, take_over
from rerail.loop import run as runs
from rerail.messages import Launch
from rerail.outside.model_files import ModelFiles
from rerail.outside.patches import chance, clocks, file_patches, opening, ranks, trackers
from rerail.outside.patches.models import Models
from rerail.protocol import session_number
from rerail.rundir.directory import RunDirectory
from rerail.session import identity
from rerail.step import determinism
from rerail.trainer import backends, gpu, rankless, script
from rerail.trainer.own_loops import OwnLoopWatch
from rerail.trainer.patches import downloads, legacy_keras, tempfiles, tuner, xla


def configure(launch: Launch) -> None:
    settings, assignment = launch.settings, launch.assignment
    session, temporary = identity.current(), Path(launch.temporary)
    backends.refuse_others(session, is_set=launch.backend_is_set)
    gpu.prepare(launch)
    directory = RunDirectory.at(settings.directory)
    if directory.store.local and not directory.store.local.is_dir():
        raise RerailError(f"run directory {directory} is gone: restore it from a copy, or start again")
    head, _ = directory.head(before=None if session.is_newcomer else session_number(assignment.session))
    session.follow(head)
    tf.config.threading.set_intra_op_parallelism_threads(_threads((head and head.threads) or settings.threads))
    keras.utils.set_random_seed(session.seeding.seed)
    unseeded.mark()
    reads = OwnReads(_moment_of_hooks, lambda: CacheFiles(lambda: session.rank, session.id))
    replace_for_good(reads.replacements())
    if settings.deterministic is not False:
        tf.config.experimental.enable_op_determinism()
        xla.allow_with_determinism()
    if settings.deterministic is None:  # for `predict`, and for the functions of a hand-written loop
        replace_for_good([determinism.around_calls()])
    run = runs.current()
    strategies.connect(
        run.group,
        assignment.peers,
        assignment.rank,
        on_loss=run.course.end_for_loss,
    )
    if not session.has_rank and session.workers > 1:
        rankless.prepare(session)
    tempfiles.redirect(self_deleting=session.folders.scratch(), other=temporary)
    script.enter_folder(settings)
    dealings, files = run.course.begin(directory, [str(temporary)]), ModelFiles(session, directory, temporary)
    models = Models(dealings, files, _say_not_overwritten)

    def patch(adapter: Adapter) -> None:
        replace_for_good(models.of_keras(adapter))
        downloads.patch(adapter, dealings.unseen)
        take_over.install(adapter)

    replace_for_good([*file_patches(dealings), *models.of_tensorflow()])
    replace_for_good(ranks.replacements(run.course, dealings, session))
    replace_for_good([*clocks.replacements(dealings), *chance.replacements(dealings, lambda: session.seeding.seed)])
    clocks.patch_dates(dealings)
    patch(adapters.KERAS_3)
    on_import: dict[str, Callable[[], None]] = {
        "tf_keras": lambda: patch(adapters.for_keras_2()),
        "keras_tuner": lambda: tuner.patch(
            take_over.on_every_rank, files.writing, public.run_id, lambda: run.course.knows_rank
        ),
        "mlflow.tracking._tracking_service.client": lambda: replace_for_good(trackers.of_mlflow(run.course)),
        "sqlite3": lambda: replace_for_good(opening.of_sqlite(dealings, session.wait_for_rank)),
        "wandb": lambda: replace_for_good(trackers.of_wandb(run.course)),
    }
    for module, action in on_import.items():
        wrapt.register_post_import_hook(functools.partial(lambda act, _: act(), action), module)
    legacy_keras.follow_environment()
    OwnLoopWatch(run).start()


def _threads(usual: int) -> int:
    """The count changes how sums are split, so a run keeps the one it began with, unless the user names one.

    TensorFlow would heed the variable by itself, but would then report the count as 0.
    """
    named = os.environ.get("TF_NUM_INTRAOP_THREADS", "").strip()
    return int(named) if named.isdecimal() else usual


def _moment_of_hooks() -> object:
    """Where the run stands, if a callback or the body of a `batches` loop is running."""
    run = runs.current()
    dealings = run.course.dealings
    return (dealings.files.place, dealings.hook) if run.open_calls and dealings and dealings.scope.is_followed else None


def _say_not_overwritten(path: object) -> None:
    identity.current().announce("NotOverwritten", f"{path} exists and is left as it is, because of overwrite=False")
