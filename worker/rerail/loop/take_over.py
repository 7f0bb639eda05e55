"""Making `model.fit` mean `rerail.fit`, in a script that was not written for rerail."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterator

from rerail.frameworks import adapters, variables
from rerail.frameworks.adapters.adapter import Adapter
from rerail.frameworks.interfaces import Model
from rerail.loop import overrides
from rerail.loop import run as runs
from rerail.loop.evaluate import evaluate
from rerail.loop.fit import fit

_distributed: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()
"""The models that the script has built in a strategy's scope, by id."""


def install(adapter: Adapter) -> None:
    """Whether the run takes over is asked only at a call, since the script may import rerail until then."""
    trainer, run = os.getpid(), runs.current()
    keras_fit, keras_evaluate = (overrides.keras_method(adapter, name) for name in ("fit", "evaluate"))

    def on_all_workers(model: Model) -> bool:
        """Not a call from a callback, from a child process, or of a model that Keras would refuse."""
        if os.getpid() != trainer or run.open_calls or not (run.session.takes_over and adapter.is_compiled(model)):
            return False
        if adapter.is_mirrored(model):
            _distributed[id(model)] = model
        return True

    @functools.wraps(keras_fit.value)  # type: ignore[arg-type]
    def model_fit(model: Model, /, *positional: object, **named: object) -> object:
        if on_all_workers(model):
            if threading.current_thread() is threading.main_thread():
                return overrides.with_keras_arguments(fit, keras_fit.value, model, positional, named)
            message = "a fit outside the main thread runs on each worker alone, and is not checkpointed"
            run.session.announce("NotTakenOver", message)
        with run.local_fit(), _alone(model):
            return keras_fit.value(model, *positional, **named)  # type: ignore[operator]

    @functools.wraps(keras_evaluate.value)  # type: ignore[arg-type]
    def model_evaluate(model: Model, /, *positional: object, **named: object) -> object:
        """A script with a strategy of its own calls this on every rank, perhaps with a shard. Any other need not."""
        if on_all_workers(model) and id(model) in _distributed:
            return overrides.with_keras_arguments(evaluate, keras_evaluate.value, model, positional, named)
        with _alone(model):
            return keras_evaluate.value(model, *positional, **named)  # type: ignore[operator]

    setattr(keras_fit.owner, "fit", model_fit)  # noqa: B010
    setattr(keras_evaluate.owner, "evaluate", model_evaluate)  # noqa: B010


@contextlib.contextmanager
def on_every_rank(in_turns: bool) -> Iterator[None]:
    """Around a library's code that every rank of a script that knows its rank must finish before any goes on."""
    run = runs.current()
    if run.open_calls or not (run.session.takes_over and run.course.knows_rank):
        yield
        return
    turn, turns = (run.group.seat, run.group.workers) if in_turns else (0, 1)
    _meet(run, turn)
    yield
    _meet(run, turns - turn)


def _meet(run: runs.Run, times: int) -> None:
    with run.course.ending_if_a_peer_is_lost():
        for _ in range(times):
            run.group.barrier()


def _alone(model: Model) -> contextlib.AbstractContextManager[None]:
    """Keras would take a model that rerail has made plain for one of the strategy that is around the call."""
    made_plain = id(model) in _distributed and not adapters.of(model).is_mirrored(model)
    return variables.as_one_process() if made_plain else contextlib.nullcontext()
