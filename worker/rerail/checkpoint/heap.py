"""Keeping a checkpoint's copy of the variables from staying in the process's memory.

glibc keeps what is freed for the arena that it came from, and TensorFlow's threads allocate from many arenas. So each
checkpoint's copies land in new pages while those of the last lie idle, and a worker would grow by twice its state.
Each step also puts its temporaries in other pages, so idle ones are given back after each while a copy is held.
"""

import contextlib
import ctypes

from rerail.state.snapshot import Snapshot

_SMALLEST = 8 << 20
"""Training must fault the pages that it uses in again, which is not worth it for less."""


def is_large(snapshot: Snapshot) -> bool:
    sizes = (tensor.shape.num_elements() * tensor.dtype.size for tensor in snapshot.variables.values())
    return bool(sum(sizes) >= _SMALLEST)


def trim() -> None:
    """Gives idle pages back to the system. Other C libraries have no such call."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
