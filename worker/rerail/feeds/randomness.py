"""Seeds, and the state of Python's and NumPy's global generators."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

GlobalState = tuple[Any, Any]
"""Python's generator's, and NumPy's."""


def derive(*parts: object) -> int:
    """A 31-bit seed that depends on the parts alone."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


def capture() -> GlobalState:
    return random.getstate(), np.random.get_state()


def restore(state: GlobalState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """The code after this sees the same draws, however many were made inside."""
    state = capture()
    try:
        yield
    finally:
        restore(state)
