"""KerasTuner, in a script that knows its rank. Each rank then makes its own changes to the one project folder."""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import tensorflow as tf

from rerail.frameworks.adapters.adapter import existing

InTurns = Callable[[bool], AbstractContextManager[None]]
"""Around a block that every rank finishes before any goes on. Given True, they run it one after the other."""

_made = itertools.count()


def patch(
    together: InTurns,
    writing: Callable[[Path], AbstractContextManager[Path]],
    run_id: Callable[[], str],
    knows_rank: Callable[[], bool],
) -> None:
    """Patches KerasTuner, so that no trial begins while a rank reads or empties the folder, and records are whole."""
    for owner, name in existing([(sys.modules.get("keras_tuner.src.engine.base_tuner"), "BaseTuner")]):
        tuner = getattr(owner, name)
        tuner.__init__ = _made_together(tuner.__init__, together, run_id, knows_rank)
    for owner, name in existing([(sys.modules.get("keras_tuner.src.utils"), "save_json")]):
        setattr(owner, name, _whole(getattr(owner, name), writing, knows_rank))


def _made_together(
    make: Callable[..., None], together: InTurns, run_id: Callable[[], str], knows_rank: Callable[[], bool]
) -> Callable[..., None]:
    """Wraps a tuner's constructor so that `overwrite` acts once in a run, since finished trials' weights must stay."""

    @functools.wraps(make)
    def make_together(*positional: object, **named: object) -> None:
        call = inspect.signature(make).bind(*positional, **named)
        given = call.arguments
        folder = os.path.join(given.get("directory") or ".", given.get("project_name") or "untitled_project")
        mark, overwrite = os.path.join(folder, f".rerail-{run_id()}-{next(_made)}"), bool(given.get("overwrite"))
        with together(overwrite):
            given["overwrite"] = overwrite and not tf.io.gfile.exists(mark)
            make(*call.args, **call.kwargs)
        if overwrite and knows_rank():
            tf.io.gfile.makedirs(folder)
            with tf.io.gfile.GFile(mark, "w") as file:
                file.write("")

    return make_together


def _whole(
    save: Callable[..., object], writing: Callable[[Path], AbstractContextManager[Path]], knows_rank: Callable[[], bool]
) -> Callable[..., object]:
    @functools.wraps(save)
    def save_whole(path: str | os.PathLike[str], obj: object) -> object:
        if "://" in str(path) or not knows_rank():
            return save(path, obj)
        with writing(Path(path)) as elsewhere:
            return save(str(elsewhere), obj)

    return save_whole
