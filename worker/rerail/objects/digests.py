"""Telling whether a Python value has changed, at a cost that does not grow with the data that it holds."""

import collections
import contextlib
import datetime
import enum
import itertools
import math
import numbers
import os
import types
import weakref
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.frameworks import variables, views
from rerail.objects import randomness

CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
_SCALARS = {type(None), bool, int, float, str}
_LIMIT = 32 << 20
"""Of a value with more bytes than this, only a sample is read."""
_SMALL = 100_000
_SAMPLE = 1024
_DEPTH = 6


class Digest(NamedTuple):
    """It is the same for equal values in every process."""

    checksum: int
    plain: bool
    """Whether the value is of the kinds, and of a size, that a checkpoint holds."""


def of(value: Any, depth: int = _DEPTH) -> Digest:
    if type(value) in _SCALARS:
        return Digest(_checksum(value), True)
    if type(value) in weakref.ProxyTypes or tf.is_symbolic_tensor(value):
        return Digest(0, False)
    if isinstance(value, (np.ndarray, np.generic, tf.Tensor)):
        checksum, plain = _of_array(views.of(value))
        return Digest(checksum, plain and (type(value) is np.ndarray or not isinstance(value, np.ndarray)))
    if randomness.is_generator(value):
        return of(randomness.state_of(value))
    if not depth:
        return Digest(0, False)
    if isinstance(value, CONTAINERS):
        return _of_container(value, depth - 1)
    return Digest(of((type(value).__qualname__, _outline(value)), depth).checksum, False)


def quick(value: Any) -> int:
    """A checksum that holds only within this process. That of a long list of file names takes far less time."""
    if type(value) in (list, tuple) and len(value) > _SAMPLE and type(value[0]) in (str, int, tuple):
        with contextlib.suppress(TypeError, RerailError):  # an item has no hash, or is `Lost`
            return hash(tuple(value)) if _weight(value, _DEPTH) <= _LIMIT else of(value).checksum
    return of(_sample_of_table(value) if is_table(value) else value).checksum


def is_small(value: object) -> bool:
    """Whether its digest takes next to no time."""
    return _weight(value, _DEPTH) <= _SMALL and _unweighed(value, _DEPTH) <= _SMALL


def is_sampled(value: object) -> bool:
    """Whether its digest may miss a change of a few items."""
    if isinstance(value, np.ndarray):
        return value.nbytes > _LIMIT or (value.dtype.kind == "O" and value.size > _SAMPLE)
    if isinstance(value, (list, tuple, dict)):
        return _weight(value, _DEPTH) > _LIMIT
    return is_table(value) and len(cast(Any, value)) >= 2 * _SAMPLE


def _unweighed(value: object, depth: int) -> float:
    """The bytes that `_weight` leaves out. A table's do not show."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, CONTAINERS) and depth:
        return sum(_unweighed(item, depth - 1) for item in list(value.values() if isinstance(value, dict) else value))
    return math.inf if isinstance(value, tf.Tensor) or is_table(value) else 0


def package_of(kind: type | types.FunctionType) -> str:
    """Some of Cython's classes have a descriptor for `__module__`."""
    return str(kind.__module__).partition(".")[0]


def is_part_of_training(value: object) -> bool:
    """A layer, a callback, an optimizer or the like, whose state is looked after elsewhere."""
    bases = [base for base in type(value).__mro__ if package_of(base) in ("keras", "tf_keras", "tensorflow")]
    return bool(bases) and not any(base.__name__ in ("PyDataset", "Sequence", "ImageDataGenerator") for base in bases)


def checksum_of_bytes(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view("uint8").data)


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode(errors="replace"))


def _of_array(array: np.ndarray) -> Digest:
    whole = not is_sampled(array)
    # Evenly spaced places could all fall on one column, such as the black corner of each image.
    read = array if whole else array.flat[np.random.default_rng(0).integers(array.size, size=_SAMPLE)]
    checksum = of(read.ravel().tolist(), 3).checksum if array.dtype.hasobject else checksum_of_bytes(read)
    return Digest(_checksum((checksum, array.shape, array.dtype.str)), whole and array.dtype.kind in "biuf")


def _of_container(value: Collection[object], depth: int) -> Digest:
    whole = _weight(value, depth) <= _LIMIT
    items = value.items() if isinstance(value, dict) else value
    read = list(items if whole else itertools.islice(items, 0, None, max(1, len(value) // 64)))
    plain = whole and type(value) in (list, tuple, set, dict)
    if isinstance(value, (set, frozenset)):
        parts = sorted(of(item, depth) for item in read) if whole else []
    elif set(map(type, read)) <= _SCALARS:
        parts = [Digest(_checksum(read), True)]
    else:
        parts = [of(item, depth) for item in read]
    checksum = _checksum((len(value), [part.checksum for part in parts]))
    return Digest(checksum, plain and all(part.plain for part in parts))


def _weight(value: object, depth: int) -> int:
    """Bytes, judged by a container's first items. Each Python object counts as the bytes that take as long to read."""
    if isinstance(value, np.ndarray):
        return value.nbytes + 2000
    if isinstance(value, CONTAINERS) and value and depth:
        first = list(itertools.islice(value.values() if isinstance(value, dict) else value, 4))
        return 1000 + len(value) * sum(_weight(item, depth - 1) for item in first) // len(first)
    return 100 if type(value) in _SCALARS else 2000


def is_table(value: object) -> bool:
    return package_of(type(value)) == "pandas" and hasattr(value, "iloc")


def _sample_of_table(table: Any) -> object:
    step = max(1, len(table) // _SAMPLE)
    return np.asarray(table.index[::step]), table.iloc[::step].to_numpy(), table.shape


def _numeric_columns(table: Any) -> list[np.ndarray]:
    """As many as fit the limit, and whole, since a callback may relabel or reweight just a few rows."""
    columns = [table] if table.ndim == 1 else (column for _, column in table.items())
    numeric = (part.to_numpy() for part in columns if part.dtype.kind in "biuf" and isinstance(part.dtype, np.dtype))
    return list(itertools.islice(numeric, min(_SAMPLE, _LIMIT // max(1, 8 * len(table)))))


def _outline(value: Any) -> object:
    """What can be seen of an object of any other class without running its code."""
    if is_table(value):
        return _sample_of_table(value), [of(column).checksum for column in _numeric_columns(value)]
    if package_of(type(value)) == "torch" and hasattr(type(value), "untyped_storage"):
        return value.detach().flatten()[:: max(1, value.numel() // _SAMPLE)].tolist()
    if variables.is_variable(value):
        return value.numpy()
    if isinstance(value, (enum.Enum, numbers.Number, os.PathLike, range, bytes, datetime.date, datetime.timedelta)):
        return str(value)
    if code := getattr(value, "__code__", None) if callable(value) else None:
        return code.co_qualname, code.co_code, [constant for constant in code.co_consts if type(constant) in _SCALARS]
    if is_part_of_training(value) or isinstance(value, (types.ModuleType, type)):
        return None
    attributes = list(getattr(value, "__dict__", {}).items())
    return {name: held for name, held in attributes if type(held) in _SCALARS and not str(name).startswith("_")}
