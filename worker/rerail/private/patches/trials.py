"""Trying a loss, a metric or a layer on made-up rows, to learn whether it can be computed part by part."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np
import tensorflow as tf

from rerail.aliases import Nest
from rerail.private import graphs, undoing, variables
from rerail.private.adapters.adapter import Adapter
from rerail.private.patches.share import Share

T = TypeVar("T")

ROWS, FIRST_ROWS = 7, 3
_LENGTH = 4
_LARGEST_ROW = 1 << 24

close = functools.partial(np.allclose, rtol=1e-4, atol=1e-7, equal_nan=True)


class Verdicts(Generic[T]):
    """What trials have shown, so that a step that is run eagerly makes each only once."""

    def __init__(self) -> None:
        self._known: dict[int, dict[str, T]] = {}

    def of(self, subject: object, arguments: Nest, trial: Callable[[], T]) -> T:
        if id(subject) not in self._known:  # by id, since a subject need not be hashable
            self._known[id(subject)] = {}
            weakref.finalize(subject, self._known.pop, id(subject))
        ranks = repr([it.shape.rank if isinstance(it, tf.Tensor) else None for it in tf.nest.flatten(arguments)])
        if ranks not in (known := self._known[id(subject)]):
            known[ranks] = trial()
        return known[ranks]


def has_rows(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor) and bool(leaf.shape.rank) and leaf.dtype != tf.string


def on_parts(function: Callable[[Nest], T], arguments: Nest, *, labels: int = 0) -> tuple[T, T, T] | None:
    """What `function` gives for made-up rows of the arguments' types, for the first of them and for the rest.

    The first `labels` leaves get zeros and ones and other floats lie between the two, which suits most losses.
    None if that cannot be tried. No variable is left changed.
    """
    leaves = tf.nest.flatten(arguments)
    shapes = [[ROWS, *(size or _LENGTH for size in it.shape[1:])] if has_rows(it) else [] for it in leaves]
    if sum(map(np.prod, shapes)) > _LARGEST_ROW * ROWS:
        return None
    random = np.random.default_rng(0)
    made_up = [
        random.integers(2, size=shape)
        if number < labels or not (tf.is_tensor(leaf) and leaf.dtype.is_floating)
        else random.uniform(0.1, 0.9, shape)
        for number, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True))
    ]

    def on(rows: slice) -> T:
        parts = [
            tf.cast(values[rows] if has_rows(leaf) else values, leaf.dtype) if isinstance(leaf, tf.Tensor) else leaf
            for leaf, values in zip(leaves, made_up, strict=True)
        ]
        with undoing.undone():
            return function(tf.nest.pack_sequence_as(arguments, parts))

    with contextlib.suppress(Exception), _outside_the_step():
        return on(slice(None)), on(slice(FIRST_ROWS)), on(slice(FIRST_ROWS, None))
    return None


def pools_chosen_rows(function: Callable[[Nest], object], arguments: Nest) -> bool:
    """Made-up rows lack the values that real ones are masked by, such as -1 or NaN, but the graph shows a mask."""
    specs = tf.nest.map_structure(lambda it: tf.TensorSpec([None, *it.shape[1:]], it.dtype), arguments)
    with contextlib.suppress(Exception), _outside_the_step():
        return graphs.pools_chosen_rows(tf.function(function).get_concrete_function(specs).graph)
    return False


def mean_of(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of the two parts' results, weighted by their rows."""
    return np.asarray((FIRST_ROWS * first + (ROWS - FIRST_ROWS) * second) / ROWS)


def with_all_rows(adapter: Adapter, share: Share, arguments: Nest) -> Nest:
    """With every rank's rows in each leaf that has any, and in its mask."""

    def whole(leaf: tf.Tensor) -> tf.Tensor:
        gathered = share.all_rows(leaf)
        if (mask := adapter.mask(leaf)) is not None:
            adapter.set_mask(gathered, share.all_rows(mask))
        return gathered

    return tf.nest.map_structure(lambda it: whole(it) if has_rows(it) else it, arguments)


@contextlib.contextmanager
def _outside_the_step() -> Iterator[None]:
    """Runs at once, as one process, and leaves no trace in the step's graph, its tapes or the seeds of later ops."""
    with tf.init_scope(), variables.as_one_process(), variables.op_seeds_preserved(), undoing.unheard():
        yield
