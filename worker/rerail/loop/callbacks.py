"""Keras's callbacks on several ranks."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

import tensorflow as tf

from rerail.errors import RerailError
from rerail.frameworks import adapters, keras_callbacks
from rerail.frameworks.interfaces import Callback, History, Logs, Model
from rerail.loop import best_value
from rerail.loop.hook_random import HookRandom
from rerail.loop.run import Run
from rerail.loop.shared_logs import SharedLogs
from rerail.objects import bulk, reach
from rerail.objects.names import Names
from rerail.session.identity import Session
from rerail.state.callback_state import CallbackStates

T = TypeVar("T")
GivenCallbacks: TypeAlias = Any
"""A callback, a sequence of them, a `CallbackList`, or None."""

_WRITERS = ("CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint", "ProgbarLogger", "RemoteMonitor", "TensorBoard")
_rank_zero_only: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def on_rank_zero(callback: T) -> T:
    """Makes a callback run on rank 0 alone, and returns it."""
    _rank_zero_only[id(callback)] = callback
    return callback


def acts_once(callback: Callback) -> bool:
    """Whether a callback reaches outside the process, so that only rank 0 runs it."""
    return _is(callback, *_WRITERS) or id(callback) in _rank_zero_only


def listed(given: GivenCallbacks) -> list[Callback]:
    return list(given.callbacks if _is(given, "CallbackList") else tf.nest.flatten(given or []))


class Callbacks:
    """Those of the script's callbacks that this rank runs, each named by its class's name and a running number."""

    def __init__(
        self,
        given: GivenCallbacks,
        run: Run,
        model: Model,
        *,
        verbose: int | str,
        epochs: int,
        steps: int | None,
        fit: bool,
    ) -> None:
        self._session, self._course, self.states = run.session, run.course, CallbackStates()
        self._cursor, self._random = run.cursor, HookRandom(run.seed) if fit else None
        every, adapter = _checked(listed(given), run.session), adapters.of(model)
        if verbose == "auto":
            verbose = 1 if sys.stdout.isatty() else 2
        if fit:
            self.history = model.history = cast(
                History, _find_or_add(every, "History", adapter.keras.callbacks.History)
            )
        if verbose:
            _find_or_add(every, "ProgbarLogger", adapter.progress_bar)

        def attach(callback: Callback) -> None:
            with run.course.followed(alone=acts_once(callback)):
                callback.set_model(model)
                callback.set_params({"verbose": verbose, "epochs": epochs, "steps": steps})

        def attach_on_rank_zero(name: str, callback: Any) -> None:
            if not run.session.rank:
                attach(callback)
                self.states.watch_on_first_rank(name, callback)
            elif _is(callback, "TensorBoard") and callback.update_freq != "epoch":
                self._named[name] = _stand_in(callback, run.session)
                self._named[name].set_model(model)
            elif _is(callback, "ModelCheckpoint") and callback.save_best_only:
                self._named[name] = best_value.keeper(callback, model, run.course.unseen)
                if (logs := f"{name}/logs") in self._named:  # which may bring the value that it watches
                    self._named[name], self._named[logs] = self._named[logs], self._named[name]
                self.states.watch_copy(name, callback)
            else:
                del self._named[name]

        self._named: dict[str, Callback] = {}
        self._writers: set[str] = set()
        self._of_the_script: dict[str, Callback] = {}
        self.shared_logs = SharedLogs(run)
        self.of_every_rank: list[str] = []
        """The names of those that are not for rank 0 alone, though the script may have given them to no other."""
        kinds = [type(callback).__name__ for callback in every]
        for index, callback in enumerate(every):
            name = f"{kinds[index]}/{kinds[:index].count(kinds[index])}"
            self._named[name] = callback
            self._of_the_script |= {} if _acts_alike(callback) else {name: callback}
            self._writers.update([name, f"{name}/logs"] if _is(callback, *_WRITERS) else [])
            if acts_once(callback) and not adapters.is_built_in(callback.on_epoch_end):
                self._named[f"{name}/logs"] = self.shared_logs.after(callback)
                self.of_every_rank.append(f"{name}/logs")
            if acts_once(callback):  # TensorBoard opens its files when it is given the model
                run.session.when_ranked(functools.partial(attach_on_rank_zero, name, callback))
            else:
                attach(callback)
                self.states.watch(name, callback)
                self.of_every_rank.append(name)
        self.states.first_acts_in_steps = any(map(_acts_in_steps, filter(acts_once, every)))
        self.saves_models = any(_is(callback, "ModelCheckpoint") for callback in every)
        self.may_act_alone = bool(self._of_the_script)
        """Whether one of them could change the variables on this rank otherwise than on another."""
        self._hooks: dict[str, list[tuple[str, Callable[..., None], bool]]] = {}

    def call(self, hook: str, *arguments: object) -> None:
        for name, method, alone in self._methods(hook):
            with self._course.followed(alone=alone):
                if self._random:
                    self._random.call((name, hook, *self._moment(hook, arguments)), method, *arguments)
                else:
                    method(*arguments)
            if name in self._of_the_script:
                bulk.forget()

    def reached_in_steps(self) -> Iterator[object]:
        """What the script's callbacks that act between two steps hold or name."""
        callbacks = list(filter(_acts_in_steps, self._of_the_script.values()))
        held = (value for callback in callbacks for value in vars(callback).values())
        return reach.within([*held, *Names(callbacks).used])

    def _moment(self, hook: str, arguments: tuple[object, ...]) -> tuple[object, ...]:
        """A hook that a resume calls again gets the moment of its first call. The last argument is the logs."""
        epoch = None if hook in ("on_train_begin", "on_train_end") else self._cursor.epoch
        return self._cursor.stage, epoch, *arguments[:-1]

    def call_for_batch(self, hook: str, batch: int, logs: Logs) -> None:
        """What these hooks add to the logs does not reach the epoch's."""
        self.call(hook, batch, dict(logs))

    def _methods(self, hook: str) -> list[tuple[str, Callable[..., None], bool]]:
        """Each with its callback's name, and whether only rank 0 calls it."""
        if hook not in self._hooks:
            if any(map(acts_once, self._named.values())):
                self._session.wait_for_rank()
            adapt = _with_logs_by_name if "_batch_" in hook else lambda method: method
            chosen = [pair for pair in self._named.items() if _has_own(pair[1], hook)]
            self._hooks[hook] = [(name, adapt(getattr(each, hook)), acts_once(each)) for name, each in chosen]
        return self._hooks[hook]

    def running(self) -> list[Callback]:
        return list(self._named.values())

    def csv_files(self) -> dict[str, str]:
        return {
            name: str(cast(Any, callback).filename)
            for name, callback in self._named.items()
            if _is(callback, "CSVLogger")
        }

    def leave_out_writers(self) -> None:
        """For a call that an earlier session has made: later stages may have added to the files that it wrote."""
        self._session.wait_for_rank()
        self._named = {name: callback for name, callback in self._named.items() if name not in self._writers}


def _has_own(callback: Callback, hook: str) -> bool:
    """Whether it does anything there. The base class's training hooks call the ones without `train` in their names."""
    base = adapters.of(callback).keras.callbacks.Callback
    names = {hook, hook.replace("_train_batch", "_batch")}
    return any(getattr(getattr(callback, name), "__func__", None) is not getattr(base, name) for name in names)


def _acts_in_steps(callback: Callback) -> bool:
    hooks = [hook for hook in ("on_train_batch_begin", "on_train_batch_end") if _has_own(callback, hook)]
    is_built_in = _is(callback, *_WRITERS) and all(adapters.is_built_in(getattr(callback, hook)) for hook in hooks)
    return keras_callbacks.acts_in_steps(callback) if is_built_in else bool(hooks)


def _acts_alike(callback: Callback) -> bool:
    """Keras's own do, since all ranks have the same logs."""
    hooks = [getattr(callback, name) for name in dir(callback) if name.startswith("on_")]
    own_code = _is(callback, "LambdaCallback", "LearningRateScheduler") or not all(map(adapters.is_built_in, hooks))
    return not (own_code or id(callback) in _rank_zero_only)


def _stand_in(board: Any, session: Session) -> Any:
    """Its writer puts the step's summaries into the graph, which must be the same on every rank."""
    folder = str(session.folders.scratch() / "tensorboard")
    return adapters.of(board).keras.callbacks.TensorBoard(folder, write_graph=False, update_freq=board.update_freq)


def _with_logs_by_name(hook: Callable[..., None]) -> Callable[..., None]:
    """Keras 3 passes them so, and Keras 2 by position."""
    try:
        inspect.signature(hook).bind(0, logs={})
    except (TypeError, ValueError):
        return hook
    return lambda batch, logs: hook(batch, logs=logs)


def _checked(callbacks: list[Callback], session: Session) -> list[Callback]:
    for callback in callbacks:
        if not _is(callback, "Callback"):
            raise RerailError(f"callbacks holds a {type(callback).__name__}, which is no Keras callback")
        if _is(callback, "BackupAndRestore"):
            session.announce("CallbackIgnored", "BackupAndRestore is left out: rerail does its job", warning=False)
    return [callback for callback in callbacks if not _is(callback, "BackupAndRestore")]


def _find_or_add(callbacks: list[Callback], kind: str, make: Callable[[], Callback]) -> Callback:
    if not any(_is(callback, kind) for callback in callbacks):
        callbacks.append(make())
    return next(callback for callback in callbacks if _is(callback, kind))


def _is(callback: object, *kinds: str) -> bool:
    return any(isinstance(callback, adapters.classes(f"callbacks.{kind}")) for kind in kinds)
