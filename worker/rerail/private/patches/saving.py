"""The functions that every Keras way to save, export or load a model ends in."""

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorflow.python.saved_model import load as saved_model_load
from tensorflow.python.saved_model import save as saved_model_save

from rerail.private.adapters.adapter import Adapter, Place

_SAVED_MODEL_WRITER = saved_model_save, "save_and_return_nodes"
_SAVED_MODEL_READER = saved_model_load, "load_partial"


@dataclass(frozen=True)
class Saving:
    """A save to a local path goes to the one that `writing` yields instead, and a load runs inside `reading`."""

    writing: Callable[[Path], AbstractContextManager[Path]]
    reading: Callable[[], AbstractContextManager[None]]
    on_refused_overwrite: Callable[[object], None]

    def patch_tensorflow(self) -> None:
        self._patch([_SAVED_MODEL_WRITER], [_SAVED_MODEL_READER])

    def patch_keras(self, adapter: Adapter) -> None:
        self._patch(adapter.writers(), adapter.readers())
        # With `overwrite=False` Keras asks at the terminal, and a trainer has none.
        setattr(*adapter.overwrite_question(), self.on_refused_overwrite)

    def _patch(self, writers: list[Place], readers: list[Place]) -> None:
        for owner, name in writers:
            setattr(owner, name, self._redirected(getattr(owner, name)))
        for owner, name in readers:
            setattr(owner, name, self._inside_reading(getattr(owner, name)))

    def _redirected(self, save: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(save)
        def save_elsewhere(*positional: Any, **named: Any) -> Any:
            call = inspect.signature(save).bind(*positional, **named)
            parameter = list(call.signature.parameters)[1]
            path = call.arguments[parameter]
            if not isinstance(path, (str, os.PathLike)) or "://" in str(path):
                return save(*positional, **named)
            if not call.arguments.get("overwrite", True) and any(map(os.path.exists, (path, f"{path}.index"))):
                return self.on_refused_overwrite(path)
            with self.writing(Path(path)) as elsewhere:
                call.arguments[parameter] = str(elsewhere)
                return save(*call.args, **call.kwargs)

        return save_elsewhere

    def _inside_reading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_inside(*positional: Any, **named: Any) -> Any:
            with self.reading():
                return load(*positional, **named)

        return load_inside
