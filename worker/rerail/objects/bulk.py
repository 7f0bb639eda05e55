"""Checksums of all of a value that `digests` only samples, since a callback may relabel just a few rows.

Each is computed once, and again only after a hook of the script's has run.
"""

import mmap
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rerail.objects import digests

_PIECE, _MOST_ITEMS, _DEPTH = 1 << 16, 100, 3
_known: dict[int, tuple[object, int, int]] = {}
"""By a value's id: the value, the checksum of its sample, and that of all of it."""


def forget() -> None:
    """The script may have changed any of them."""
    _known.clear()


def within(value: Any, depth: int = _DEPTH) -> list[object]:
    """The value itself if it is sampled, or else such items of a short collection."""
    if isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_ITEMS:
        items = list(value.values() if isinstance(value, dict) else value) if depth else []
        return [found for item in items for found in within(item, depth - 1)]
    return [value] if digests.is_sampled(value) else []


def checksum(value: Any) -> int:
    """It is the same in every process. A mapped file is left unread, since it may be far larger than the memory."""
    sampled = digests.of(value).checksum
    if (known := _known.get(id(value))) and known[1] == sampled:
        return known[2]
    total = sampled
    for piece in () if _is_mapped(value) else _pieces(value):
        if isinstance(piece, np.ndarray) and not piece.dtype.hasobject:
            total = zlib.crc32(np.ascontiguousarray(piece).reshape(-1).view("uint8").data, total)
        else:  # the text of any other object may hold its address
            items = piece.flat if isinstance(piece, np.ndarray) else piece
            plain = [item for item in items if isinstance(item, (str, bytes, int, float, np.generic))]
            total = zlib.crc32(repr(plain).encode(errors="replace"), total)
    _known[id(value)] = value, sampled, total
    return total


def _is_mapped(value: object) -> bool:
    return _is_mapped(value.base) if isinstance(value, np.ndarray) else isinstance(value, mmap.mmap)


def _pieces(value: Any) -> Iterator[Sequence[object] | np.ndarray]:
    """So that the whole is never copied."""
    if digests.is_table(value):
        for column in [value] if value.ndim == 1 else (column for _, column in value.items()):
            yield from (column.iloc[at : at + _PIECE].to_numpy() for at in range(0, len(column), _PIECE))
        return
    step = _PIECE
    if isinstance(value, np.ndarray):
        value = value.T if value.flags.f_contiguous else value
        step = max(1, _PIECE * len(value) // max(1, value.size))
    elif isinstance(value, dict):
        value = list(value.values())
    yield from (value[at : at + step] for at in range(0, len(value), step))
