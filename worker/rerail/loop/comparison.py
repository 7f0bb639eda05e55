"""Comparing every element of the ranks' variables, and what follows from a difference."""

import contextlib
import functools
import re
from pathlib import Path
from typing import NoReturn

import numpy as np
import tensorflow as tf

from rerail.checkpoint.checkpointer import Checkpointer
from rerail.exchange.group import Group
from rerail.protocol import Exit
from rerail.session.identity import Session
from rerail.state import tensors
from rerail.state.discovery import Entry
from rerail.state.state import State
from rerail.step import determinism

_NAMED = 5
_ROUNDING = 1e-3
"""Of a variable's largest element: how far unlike kernels may let two ranks drift."""


class Comparison:
    """A `fit` keeps the ranks alike, so there a difference is a fault, and the session ends before it is saved."""

    def __init__(self, session: Session, group: Group, state: State, checkpointer: Checkpointer | None) -> None:
        self._session, self._group, self._state, self._checkpointer = session, group, state, checkpointer
        self._warned = False

    def diverged(self) -> list[str]:
        """Returns the names of those that a hand-written loop has let differ. Every rank must ask."""
        variables = self._state.variables
        with self._checkpointer.timing_stall() if self._checkpointer else contextlib.nullcontext():
            found = variables.differing("shared")
        if found and variables.in_fit and self._may_round_differently():
            found = [(entry, checksums) for entry, checksums in found if not self._align_if_near(entry)]
        if not (names := [entry.name for entry, _ in found]):
            return []
        listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
        if self._group.changes:  # the script may hold state that no snapshot has
            self._session.give_up(f"the workers held different values of {names[0]} after the healing")
        if variables.in_fit:
            self._end(listed, _odd_rank(found[0][1]))
        if not self._warned:
            self._warned = True
            self._session.announce(
                "Diverged",
                f"the workers hold different values of {listed}, so they no longer train one model: "
                "look for code that assigns these from a worker's own rows, or on one rank",
            )
        return names

    def _may_round_differently(self) -> bool:
        kept, machines = zip(*self._group.gather([determinism.is_kept(), _machine()]), strict=True)
        return not all(kept) or len(set(machines)) > 1

    def _align_if_near(self, entry: Entry) -> bool:
        first, (own,) = self._state.variables.of_rank_zero(entry), tensors.arrays([entry.variable])
        near = entry.variable.dtype.is_floating and _is_near(own.astype("float64"), first.astype("float64"))
        if all_near := all(self._group.gather(near)):
            tensors.assign([entry.variable], [first])
        return all_near

    def _end(self, listed: str, odd: int) -> NoReturn:
        message = (
            f"held other values of {listed} than the other workers at step {self._session.cursor.step}: "
            "its memory may be faulty, or the script changes them on one rank between two steps"
        )
        if self._checkpointer:
            self._checkpointer.wait_for_commit()  # of the one in flight, on which the ranks had agreed
        is_odd = self._group.seat == odd
        self._session.line.end(Exit(kind="diverged", message=message) if is_odd else Exit(kind="peer"))


def _odd_rank(checksums: list[int]) -> int:
    """The one that the fewest agree with, and among such the last."""
    return min(reversed(range(len(checksums))), key=lambda rank: checksums.count(checksums[rank]))


def _is_near(own: np.ndarray, first: np.ndarray) -> bool:
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return own.shape == first.shape and np.allclose(own, first, rtol=0, atol=_ROUNDING * largest, equal_nan=True)


@functools.cache
def _machine() -> str:
    """What chooses TensorFlow's kernels."""
    processor = re.findall(r"(?m)^(?:model name|flags|CPU part|Features)\s*:.*", Path("/proc/cpuinfo").read_text())
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return repr([sorted(set(processor)), list(gpus)])
