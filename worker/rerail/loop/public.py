"""The small functions of rerail's that a script calls between its stages."""

import contextlib
import re
from collections.abc import Iterator
from typing import TypeVar

import tensorflow as tf

from rerail.errors import RerailError
from rerail.frameworks import variables
from rerail.frameworks.interfaces import Model
from rerail.loop.run import current
from rerail.session import identity

T = TypeVar("T")


def export(model: Model, name: str = "model") -> str:
    """Rank 0 writes the model into this session's export folder, whose location is returned. The others only return.

    When the job succeeds, that folder is copied to `export/`.
    """
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        raise RerailError(f"cannot export under the name {name!r}: use letters, digits, '_', '-' and '.'")
    run = current()
    return run.exporter.export(model, name, strict=True, in_stage=run.open_calls > 0)


def run_id() -> str:
    """An id that stays the same in every session of the run, as an experiment tracker needs."""
    return identity.current().run_id


def strategy() -> tf.distribute.Strategy:
    """The group's `MultiWorkerMirroredStrategy`, for a hand-written loop. One worker gets the default strategy."""
    return current().group.strategy


def track(name: str, thing: T) -> T:
    """Adds `thing` to the checkpoints of the stages that follow, and returns it.

    It is a variable, a Keras layer, optimizer or metric, a `tf.Module`, a `tf.random.Generator`, or an object whose
    `get_state()` gives numbers, text, arrays, lists and dicts for its `set_state(state)`. Each rank keeps its own.
    """
    variable = variables.is_variable(thing) or isinstance(thing, tf.random.Generator) or hasattr(thing, "variables")
    if not variable and not (hasattr(thing, "get_state") and hasattr(thing, "set_state")):
        raise RerailError(
            f"cannot track {name!r}, a {type(thing).__name__}: give it `get_state` and `set_state` methods"
        )
    current().track(name, thing)
    return thing


@contextlib.contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the block before the others do, so that a download is made once and found by the rest."""
    run = current()
    session = run.session
    session.line.report(calls=session.line.progress.calls + (not run.open_calls))
    if session.rank > 0:
        with run.course.unseen(), run.course.ending_if_a_peer_is_lost():
            run.group.barrier()
            run.course.pull_files()
    with run.course.followed(by_rank=True):
        yield
    if session.rank == 0:
        with run.course.unseen(), run.course.ending_if_a_peer_is_lost():
            run.course.push_files()
            run.group.barrier()
