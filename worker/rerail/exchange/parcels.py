"""The form in which a value travels between ranks: JSON that may hold arrays and bytes.

A tensor arrives as an array, and a dataclass as a dict. There is no pickle, so a peer can make this rank run no code.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from rerail.aliases import Parsed
from rerail.exchange.links import Links
from rerail.frameworks import views

_Bytes = TypeVar("_Bytes", bytes, np.ndarray)
_PURPOSE = 100
_ARRAY = "__array__"


def send(links: Links, peer: int, value: object) -> None:
    """No array of numbers is copied."""
    for part in _parts(value):
        links.swap(_PURPOSE, {peer: part}, {})


def receive(links: Links, peer: int) -> Parsed:
    def parts() -> Iterator[np.ndarray]:
        while True:
            yield links.swap(_PURPOSE, {}, {peer: None})[peer]

    return _value(parts())


def pack(value: object) -> np.ndarray:
    """As one array of bytes."""
    parts = _parts(value)
    return np.concatenate([np.array([len(parts), *map(len, parts)], "int64").view("uint8"), *parts])


def unpack(packed: np.ndarray) -> Parsed:
    start = 8 * (1 + int(packed[:8].view("int64")[0]))
    return _value(_pieces(packed[start:], packed[8:start]))


def _pieces(joined: _Bytes, lengths: np.ndarray) -> Iterator[_Bytes]:
    ends = itertools.accumulate(lengths.view("int64").tolist(), initial=0)
    return (joined[start:end] for start, end in itertools.pairwise(ends))


def _parts(value: object) -> list[np.ndarray]:
    """The JSON, and then each array's bytes."""
    arrays = []

    def describe(thing: object) -> object:
        if dataclasses.is_dataclass(thing):
            return vars(thing)
        if isinstance(thing, (bytes, memoryview)):
            arrays.append(np.frombuffer(thing, "uint8"))
            return {_ARRAY: ["bytes", None]}
        array = views.of(thing)
        if array.dtype.hasobject:  # TensorFlow's text, as each element's length and then all their bytes
            arrays.append(np.fromiter(map(len, array.flat), "int64").view("uint8"))
            arrays.append(np.frombuffer(b"".join(array.flat), "uint8"))
        else:
            native = array if array.dtype.isnative else array.astype(array.dtype.name)  # a name has no byte order
            arrays.append(np.ravel(native).view("uint8"))
        return {_ARRAY: [array.dtype.name, array.shape]}

    text = json.dumps(value, default=describe).encode()
    return [np.frombuffer(text + b" " * (-len(text) % 8), "uint8"), *arrays]  # padded, to align a packed array


def _value(parts: Iterator[np.ndarray]) -> Parsed:
    def fill(found: dict[str, Parsed]) -> object:
        if _ARRAY not in found:
            return found
        (dtype, shape), part = found[_ARRAY], next(parts)
        if dtype == "object":
            return np.fromiter(_pieces(next(parts).tobytes(), part), object).reshape(shape)
        return part.tobytes() if dtype == "bytes" else part.view(dtype).reshape(shape)

    return json.loads(next(parts).tobytes(), object_hook=fill)
