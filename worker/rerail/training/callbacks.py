"""Keras callbacks on several ranks and across restarts."""

import contextlib
import functools
import os
import sys
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import keras
import numpy as np

from rerail.errors import RerailError
from rerail.rundir import stores
from rerail.training.memories import Memory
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


def acts_once(callback: Any) -> bool:
    """Whether a callback reaches outside the process, so that only rank 0 runs it."""
    return isinstance(callback, _WRITERS) or id(callback) in _rank_zero_only


def listed(given: Any) -> list[Any]:
    return list(given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given or []))


class Callbacks:
    """Those of the script's callbacks that this rank runs."""

    def __init__(
        self, given: Any, run: Run, model: Any, *, verbose: Any, epochs: int, steps: int | None, fit: bool
    ) -> None:
        self._run = run
        every = listed(given)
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

        def attach(name: str) -> None:
            callback = self._named[name]
            callback.set_model(model)
            callback.set_params({"verbose": verbose, "epochs": epochs, "steps": steps})
            if not isinstance(callback, keras.callbacks.CSVLogger):
                self._memories[name] = Memory(callback)

        self._named: dict[str, Any] = {}
        self._memories: dict[str, Memory] = {}
        for index, callback in enumerate(every):
            kind = type(callback)
            name = f"{kind.__name__}/{sum(type(it) is kind for it in every[:index])}"
            if not acts_once(callback):
                self._named[name] = callback
                attach(name)
            elif run.group.rank == 0:
                self._named[name] = callback
                run.session.when_begun(functools.partial(attach, name))  # TensorBoard opens its files there
        self.kinds = zlib.crc32(
            repr([name for name, it in self._named.items() if not isinstance(it, _WRITERS)]).encode()
        )
        """Differs between ranks whose callbacks may treat the model differently."""
        self.model_files = {str(it.filepath) for it in every if isinstance(it, keras.callbacks.ModelCheckpoint)}
        self._hooks: dict[str, list[Callable[..., None]]] = {}

    def leave_out_writers(self) -> None:
        """For a call that an earlier session has made: later stages may have added to the files that it wrote."""
        self._named = {name: it for name, it in self._named.items() if not isinstance(it, _WRITERS)}

    def call(self, hook: str, *arguments: Any) -> None:
        if hook not in self._hooks:
            self._hooks[hook] = [getattr(callback, hook) for callback in self._named.values()]
        for method in self._hooks[hook]:
            method(*arguments)

    def get_state(self, arrays: dict[str, np.ndarray]) -> Any:
        sizes = [[name, _size(it.filename)] for name, it in self._named.items() if name not in self._memories]
        return {"dict": [*sizes, *([name, memory.get(arrays)] for name, memory in self._memories.items())]}

    def set_state(self, states: dict[str, Any], *, opened: Literal["never", "partly", "wholly"]) -> None:
        """`opened` says how many of the opening hooks, `on_train_begin` and `on_epoch_begin`, have run."""
        for name, memory in self._memories.items():
            if name not in states:
                continue
            if opened == "never" or not (lacking := memory.lacks(states[name])):
                memory.set(states[name])
            elif opened == "wholly":
                self._run.session.announce(
                    "Inexact",
                    f"the callback {name.partition('/')[0]} starts afresh, because its `{lacking[0]}` cannot be saved: "
                    "make that in on_train_begin, or give the callback get_state and set_state",
                )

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
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(stores.read(store, mark))
        store.write(mark, [str(_size(logger.filename)).encode()])
        return None


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
