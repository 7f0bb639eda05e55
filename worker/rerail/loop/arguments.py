"""Checking what a script passes to `fit`, `evaluate` and `batches`, and making it ready for them."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar, cast

import keras
import numpy as np
import tensorflow as tf

from rerail import refusals
from rerail.aliases import Input
from rerail.errors import RerailError
from rerail.feeds import inputs
from rerail.feeds.feed import Feed
from rerail.feeds.reader import Reader
from rerail.frameworks import adapters, variables
from rerail.frameworks.interfaces import Model
from rerail.loop.run import Run
from rerail.objects import bulk, randomness

T = TypeVar("T")


def plain(count: T) -> T:
    """A count as Python's own number, where it comes from NumPy or TensorFlow, as `Dataset.cardinality` does."""
    return cast(T, np.asarray(count).item()) if hasattr(count, "dtype") else count


@contextlib.contextmanager
def prepared(model: Model, call: str) -> Iterator[None]:
    """Checks a model and makes its variables plain. The script's random state is as before when this ends."""
    if not isinstance(model, (adapter := adapters.of(model)).keras.Model):
        raise RerailError(f"rerail.{call} takes a Keras model first, not a {type(model).__name__}")
    if problem := refusals.other_backend(keras.backend.backend()):
        raise RerailError(problem)
    if not adapter.is_compiled(model):
        raise RerailError(f"call model.compile() before {call}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.preserved())
        stack.enter_context(variables.op_seeds_preserved())
        if tf.distribute.has_strategy():  # the script is inside a scope of its own
            stack.enter_context(variables.as_one_process())
            stack.enter_context(variables.creating_plain())
        if adapter.is_mirrored(model):
            adapter.make_plain(model)
        yield


@contextlib.contextmanager
def opened_feed(
    run: Run,
    data: Input,
    name: str,
    *,
    batch_size: int | None,
    steps: int | None,
    shuffle: bool | str = False,
    class_weight: dict[int, float] | None = None,
) -> Iterator[Feed]:
    """`name` is what messages call the data. It is also a part of its seed."""
    for argument, value in (("batch size", batch_size), ("number of steps", steps)):
        if value is not None and (isinstance(value, (bool, float)) or value < 1):
            raise RerailError(f"the {argument} of the {name} must be a whole number from 1, not {value!r}")
    session, group, seed = run.session, run.group, randomness.derive(run.seed, run.cursor.stage, name)
    gathers = [run.course.recalled(name, group.gather)]
    reader = Reader(
        group,
        seed,
        session.id,
        lambda value: gathers[0](value),
        group.deal,
        session.wait_for_rank,
        run.course.note_rank_asked,
    )
    source = inputs.source_for(data, reader, batch_size=batch_size, steps=steps, shuffle=shuffle)
    gathers[0] = group.gather
    with contextlib.closing(source), contextlib.ExitStack() as stack:
        stack.callback(bulk.forget)
        if not source.same_on_all_ranks:
            group.require_a_slice_each(reason := f"each worker reads its own {name}")
            group.require_all(reason)
        yield Feed(source, name=name, steps=steps, class_weight=class_weight, announce=session.announce)
        source.keep_files()
