"""KerasTuner, whose search runs on every rank of a script that was taken over, with one project folder for all."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rerail.private.adapters.adapter import existing

InTurns = Callable[[bool], AbstractContextManager[None]]
"""Around a block that every rank finishes before any goes on. Given True, they run it one after the other."""


def patch(together: InTurns, writing: Callable[[Path], AbstractContextManager[Path]]) -> None:
    """No rank begins a trial while another still reads or empties the folder, and no record is ever half written."""
    for owner, name in existing([(sys.modules.get("keras_tuner.src.engine.base_tuner"), "BaseTuner")]):
        tuner = getattr(owner, name)
        tuner.__init__ = _made_together(tuner.__init__, together)
    for owner, name in existing([(sys.modules.get("keras_tuner.src.utils"), "save_json")]):
        setattr(owner, name, _whole(getattr(owner, name), writing))


def _made_together(make: Callable[..., None], together: InTurns) -> Callable[..., None]:
    @functools.wraps(make)
    def make_together(*positional: Any, **named: Any) -> None:
        with together(bool(inspect.signature(make).bind(*positional, **named).arguments.get("overwrite"))):
            make(*positional, **named)

    return make_together


def _whole(save: Callable[..., Any], writing: Callable[[Path], AbstractContextManager[Path]]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_whole(path: str | os.PathLike[str], obj: object) -> Any:
        if "://" in str(path):
            return save(path, obj)
        with writing(Path(path)) as elsewhere:
            return save(str(elsewhere), obj)

    return save_whole
