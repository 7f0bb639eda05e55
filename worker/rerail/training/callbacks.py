"""Keras callbacks on several ranks and across restarts."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import numpy as np

from rerail.errors import RerailError
from rerail.training import values
from rerail.training.run import Run

T = TypeVar("T")

_WRITERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.OrbaxCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_rank_zero_only: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def on_rank_zero(callback: T) -> T:
    """Makes a callback run on rank 0 alone, and returns it."""
    _rank_zero_only[id(callback)] = callback
    return callback


class Callbacks:
    """A callback's state is whatever plain attributes it has changed since `fit` was called.

    So its arguments, which it does not change, can be edited between sessions.
    """

    def __init__(self, given: Any, run: Run, model: Any, *, verbose: Any, epochs: int, steps: int | None, fit: bool) -> None:
        self._run = run
        every = list(given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given or []))
        for callback in every:
            if not isinstance(callback, keras.callbacks.Callback):
                raise RerailError(f"callbacks holds a {type(callback).__name__}, which is no Keras 3 callback")
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                run.session.announce("CallbackIgnored", "BackupAndRestore is left out: rerail.fit does its job")
        every = [it for it in every if not isinstance(it, keras.callbacks.BackupAndRestore)]
        if verbose == "auto":
            verbose = 1 if sys.stdout.isatty() else 2
        if fit:
            self.history = next((it for it in every if isinstance(it, keras.callbacks.History)), None)
            if self.history is None:
                every.append(history := keras.callbacks.History())
                self.history = history
            model.history = self.history
        if verbose and not any(isinstance(it, keras.callbacks.ProgbarLogger) for it in every):
            every.append(keras.callbacks.ProgbarLogger())

        self._named: dict[str, Any] = {}
        for index, callback in enumerate(every):
            if run.group.rank == 0 or not (isinstance(callback, _WRITERS) or id(callback) in _rank_zero_only):
                callback.set_model(model)
                callback.set_params({"verbose": verbose, "epochs": epochs, "steps": steps})
                kind = type(callback)
                self._named[f"{kind.__name__}/{sum(type(it) is kind for it in every[:index])}"] = callback
        self._initial = {name: _attributes(callback, {}) for name, callback in self._named.items()}
        self._hooks: dict[str, list[Callable[..., None]]] = {}

    def call(self, hook: str, *arguments: Any) -> None:
        if hook not in self._hooks:
            self._hooks[hook] = [getattr(callback, hook) for callback in self._named.values()]
        for method in self._hooks[hook]:
            method(*arguments)

    def get_state(self, arrays: dict[str, np.ndarray]) -> Any:
        states = []
        for name, callback in self._named.items():
            if isinstance(callback, keras.callbacks.CSVLogger):
                state = _size(callback.filename)
            elif hasattr(callback, "get_state"):
                state = values.encode(callback.get_state(), arrays)
            else:
                initial = self._initial[name]
                changed = [it for it in _attributes(callback, arrays).items() if it[0] not in initial or initial[it[0]] != it[1]]
                state = {"dict": changed}
            states.append([name, state])
        return {"dict": states}

    def set_state(self, states: dict[str, Any]) -> None:
        for name, callback in self._named.items():
            if name not in states or isinstance(callback, keras.callbacks.CSVLogger):
                continue
            if hasattr(callback, "set_state"):
                callback.set_state(states[name])
                continue
            for attribute, value in states[name].items():
                held = getattr(callback, attribute, None)
                if isinstance(held, (list, dict, set)) and isinstance(held, type(value)):
                    held.clear()  # in place: the script may hold it too
                    (held.extend if isinstance(held, list) else held.update)(value)
                else:
                    setattr(callback, attribute, value)

    def rewind_logs(self, states: dict[str, Any] | None) -> None:
        """Cuts each CSV file back to the rows that the checkpoint knew of, before its logger opens it."""
        for name, logger in self._named.items():
            if isinstance(logger, keras.callbacks.CSVLogger):
                size = states.get(name) if states else self._first_size(name, logger)
                if size is not None:
                    logger.append = True
                    if _size(logger.filename) > size:
                        os.truncate(logger.filename, size)

    def _first_size(self, name: str, logger: Any) -> int | None:
        """What an appending logger found when the stage first began, for a session that begins the stage again."""
        if not (logger.append and self._run.directory):
            return None
        store, mark = self._run.directory.store, f"marks/{self._run.run_id}-{self._run.stage}-{name.replace('/', '-')}"
        with contextlib.suppress(FileNotFoundError, ValueError), store.open(mark) as file:
            return int(file.read())
        store.write(mark, [str(_size(logger.filename)).encode()])
        return None


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _attributes(callback: Any, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    if isinstance(callback, keras.callbacks.ProgbarLogger):
        return {}
    plain = {}
    for name, value in vars(callback).items():
        if name != "params":
            with contextlib.suppress(TypeError, RecursionError):
                plain[name] = values.encode(value, arrays)
    return plain
