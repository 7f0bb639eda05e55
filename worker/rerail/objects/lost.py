"""What takes the place of an object that a checkpoint could not hold."""

import collections
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from rerail.errors import RerailError
from rerail.objects import digests

_GAP = "an object that was not saved"
_DEPTH = 6
_CONTAINERS = list, tuple, dict, collections.deque
_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_USES = (
    "eq ne lt le gt ge hash bool repr str format bytes array int float index round neg pos abs invert "
    "call len iter next contains getitem setitem delitem setattr delattr enter exit reduce_ex"
)
"""Python looks these special methods up in the class, past `__getattr__`, and has silent defaults for several."""


class Lost:
    """A script that replaces it unread never needed the object. Any use of it stops the run."""

    __slots__ = ("_message",)
    _message: str

    def __init__(self, message: str) -> None:
        object.__setattr__(self, "_message", message)

    def _stop(self, *_: object, **__: object) -> NoReturn:
        raise RerailError(self._message)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._stop()

    for _use in (*_USES.split(), *_OPERATORS.split(), *(f"r{operator}" for operator in _OPERATORS.split())):
        vars()[f"__{_use}__"] = _stop


def with_gaps(value: Any, can_save: Callable[[object], bool], depth: int = _DEPTH) -> object:
    """A container in which each item that cannot be saved is only named by its checksum."""
    if can_save(value):
        return value
    if not (depth and type(value) in _CONTAINERS):
        return _GAP, digests.of(value).checksum
    return _mapped(value, lambda _, item: with_gaps(item, can_save, depth - 1))


def is_gap(value: object) -> bool:
    return type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] == _GAP


def gaps_in(saved: Any) -> collections.Counter[int]:
    """Their checksums."""
    if is_gap(saved) or type(saved) not in _CONTAINERS:
        return collections.Counter(saved[1:] if is_gap(saved) else ())
    return sum(map(gaps_in, _items(saved)), collections.Counter())


def has_data(value: Any, can_save: Callable[[object], bool], depth: int = _DEPTH) -> bool:
    """Whether it holds something that can be saved, such as a count. A part of the model is no data."""
    if type(value) in _CONTAINERS:
        return depth > 0 and any(has_data(item, can_save, depth - 1) for item in _items(value))
    return can_save(value) and (isinstance(value, tf.Tensor) or not digests.is_part_of_training(value))


def filled(saved: Any, held: Any, message: str) -> object:
    """Each gap gets the item that `held` has in its place, if that is still the same, or else a `Lost`."""
    if is_gap(saved):
        return held if digests.of(held).checksum == saved[1] else Lost(message)
    if type(saved) not in _CONTAINERS:
        return saved
    items = {} if type(held) is not type(saved) else held if isinstance(held, dict) else dict(enumerate(held))
    return _mapped(saved, lambda key, item: filled(item, items.get(key), message))


def _items(container: Any) -> list[object]:
    return list(container.values() if isinstance(container, dict) else container)


def _mapped(container: Any, change: Callable[[Any, Any], object]) -> object:
    if isinstance(container, dict):
        return {key: change(key, item) for key, item in list(container.items())}
    items = [change(place, item) for place, item in enumerate(_items(container))]
    is_deque = isinstance(container, collections.deque)
    return collections.deque(items, container.maxlen) if is_deque else type(container)(items)
