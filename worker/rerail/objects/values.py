"""Python values as JSON and named arrays. There is no pickle, so reading a checkpoint runs no code from it."""

import collections
import datetime
import enum
import io
import pathlib
import re
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import tensorflow as tf

from rerail.aliases import Json, Parsed
from rerail.errors import RerailError
from rerail.objects import digests, randomness, reach

ARRAYS = "arrays/"
"""Begins the name of each array that JSON does not hold, because of its size or type."""
_INLINE_SIZE = 1024
_TRACKED: tuple[type[Any], ...] = list, tuple, set, dict
_MOMENTS = {kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}

Arrays = dict[str, np.ndarray]
"""Those that are too large for JSON, or of a type that it lacks, by name. Some are tensors until they are stored."""


class OpenFile(NamedTuple):
    """A file that was open for writing."""

    path: str
    encoding: str | None
    """None for bytes."""
    is_compressed: bool = False

    @classmethod
    def of(cls, value: object) -> "OpenFile | None":
        if not isinstance(value, io.IOBase):
            return None
        stream = getattr(value, "buffer", value)
        is_compressed = type(stream).__module__ in ("gzip", "bz2", "lzma")
        path = getattr(getattr(stream, "_fp", stream) if is_compressed else value, "name", None)
        if not isinstance(path, str) or path.startswith("<") or value.closed or not value.writable():
            return None
        return cls(path, getattr(value, "encoding", None), is_compressed)


def is_buffer(value: Any) -> bool:
    """Whether it is an open file in memory."""
    return type(value) in (io.StringIO, io.BytesIO) and not value.closed


def encode(value: object, arrays: Arrays | None, known: Sequence[object] = ()) -> Json:
    """Copies large arrays into `arrays`, or without it only tries. Raises `TypeError` for what cannot be saved.

    `known` are objects that every session has in the same order, such as layers. They are saved as their places.
    """
    return _Encoder(arrays, known).encode(value)


def encode_state(state: object, arrays: Arrays, holder: str) -> Json:
    """For a state that a run cannot do without. `holder` names what has it, in the error."""
    try:
        return encode(state, arrays)
    except TypeError as error:
        raise RerailError(f"the state of {holder} holds {error}, which cannot be saved") from None


def can_encode(value: object, known: Sequence[object] = ()) -> bool:
    try:
        encode(value, None, known)
    except (TypeError, RecursionError):
        return False
    return True


class _Encoder:
    def __init__(self, arrays: Arrays | None, known: Sequence[object]) -> None:
        self._arrays, self._places = arrays, {id(thing): place for place, thing in enumerate(known)}

    def encode(self, value: Any) -> Json:
        kind = type(value)
        if kind is int and value in self._places:
            return {"id of": self._places[value]}
        if value is None or kind in (bool, int, float, str):
            return cast(Json, value)
        if id(value) in self._places:
            return {"known": self._places[id(value)]}
        if isinstance(value, (np.ndarray, np.generic, tf.Tensor)) and not tf.is_symbolic_tensor(value):
            return self._array(value)
        if kind is list:
            return list(map(self.encode, value))
        if kind is OpenFile:
            return {"file": list(value if value.is_compressed else value[:2])}
        if kind in (tuple, set, frozenset):
            return {kind.__name__: self.encode(list(value))}
        if isinstance(value, _TRACKED) and digests.is_part_of_training(value) and not hasattr(value, "_fields"):
            # Keras wraps the containers in a layer. One with parts of the model must stay as Keras has tracked it.
            plain = next(plain for plain in _TRACKED if isinstance(value, plain))
            return _Encoder(self._arrays, ()).encode(plain(value))
        if isinstance(value, dict):
            items = [[self.encode(key), self.encode(item)] for key, item in list(value.items())]
            factory = getattr(getattr(value, "default_factory", None), "__name__", None)
            return {"dict": items} if kind is dict else {"dict": items, "kind": factory or kind.__name__}
        return self._rarer(value)

    def _array(self, value: np.ndarray | np.generic | tf.Tensor) -> Json:
        kind = "tensor" if isinstance(value, tf.Tensor) else "scalar" if isinstance(value, np.generic) else "array"
        if kind == "tensor" and _stays_a_tensor(value):
            return self._by_name(kind, value)
        array = np.asarray(value)
        facts = {"dtype": array.dtype.name, "shape": list(array.shape)}
        if array.dtype.kind in "OUS":
            return {kind: self.encode(array.ravel().tolist()), **facts, "dtype": array.dtype.str}
        if array.dtype.kind not in "biuf":
            raise TypeError(f"an array of {array.dtype}")
        return {kind: array.ravel().tolist(), **facts} if array.size <= _INLINE_SIZE else self._by_name(kind, array)

    def _by_name(self, kind: str, array: np.ndarray | tf.Tensor) -> Json:
        if self._arrays is None:
            return None
        self._arrays[name := f"{ARRAYS}{len(self._arrays)}"] = array.copy() if isinstance(array, np.ndarray) else array
        return {kind: name, "dtype": array.dtype.name}

    def _rarer(self, value: Any) -> Json:
        kind = type(value)
        if kind is collections.deque:
            return {"deque": self.encode([list(value), value.maxlen])}
        if randomness.is_generator(value):
            return {"generator": [kind.__name__, self.encode(randomness.state_of(value))]}
        if is_buffer(value):
            return {"buffer": self.encode([value.getvalue(), value.tell()])}
        if kind is bytes:
            return {"bytes": value.decode("latin-1")}
        if isinstance(value, pathlib.Path):
            return {"path": str(value)}
        if kind in _MOMENTS.values():
            return {"moment": [kind.__name__, value.isoformat()]}
        if kind is datetime.timedelta:
            return {"timedelta": [value.days, value.seconds, value.microseconds]}
        if digests.package_of(kind) == "tensorflow" and kind.__name__ == "Reference":
            return {"reference to": self.encode(value.deref())}
        if digests.is_table(value):
            return self._table(value)
        if kind is types.SimpleNamespace or reach.is_the_scripts(kind):
            return self._instance(value)
        raise TypeError(f"a {kind.__name__}")

    def _table(self, table: Any) -> Json:
        if table.index.nlevels > 1 or (table.ndim > 1 and table.columns.nlevels > 1):
            raise TypeError("a table with several levels of labels")
        columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
        parts = [[part.name, str(part.dtype), part.to_numpy()] for part in (table.index, *columns)]
        return {"table": self.encode([table.ndim, parts])}

    def _instance(self, value: object) -> Json:
        """Only of a class that a later session finds by its name, and that keeps all in its attributes."""
        kind = type(value)
        name = [kind.__module__, kind.__qualname__]
        if _class(*name) is kind and isinstance(value, enum.Enum):
            return {"instance": [name, value.name]}
        if _class(*name) is kind and isinstance(value, tuple):
            return {"instance": [name, self.encode(list(value))]}
        own = kind is types.SimpleNamespace or all(map(reach.is_the_scripts, kind.__mro__[:-1]))
        if _class(*name) is not kind or not own or hasattr(kind, "__slots__"):
            raise TypeError(f"a {kind.__name__}")
        return {"instance": [name, self.encode(vars(value))]}


def _stays_a_tensor(tensor: tf.Tensor) -> bool:
    """Whether it is much text, of which NumPy would make an object for each element, or of a type such as bfloat16."""
    if tensor.dtype == tf.string:
        return bool(tensor.shape.num_elements() > _INLINE_SIZE)
    return tensor.dtype.is_numpy_compatible and not re.fullmatch(r"bool|(u?int|float)(8|16|32|64)", tensor.dtype.name)


def _class(module: str, name: str) -> Any:
    """One of the script's that is there already. Nothing is imported."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return (
        found if found is types.SimpleNamespace or (isinstance(found, type) and reach.is_the_scripts(found)) else None
    )


def dict_of(encoded: Mapping[str, Json]) -> Json:
    """What `encode` gives for a dict whose values it has already encoded."""
    return {"dict": [[key, item] for key, item in encoded.items()]}


def entries(encoded: Parsed) -> dict[str, Json]:
    """The reverse of `dict_of`."""
    return dict(encoded["dict"]) if encoded else {}


def decode(value: Parsed, arrays: Mapping[str, np.ndarray], known: Sequence[object] = ()) -> Any:
    def inner(part: Json) -> Any:
        return decode(part, arrays, known)

    if isinstance(value, list):
        return list(map(inner, value))
    if not isinstance(value, dict):
        return value
    kind, content = next(iter(value.items()))
    match kind:
        case "dict":
            return _dict(value.get("kind"), {inner(key): inner(item) for key, item in content})
        case "tuple" | "set" | "frozenset":
            return {"tuple": tuple, "set": set, "frozenset": frozenset}[kind](inner(content))
        case "known" | "id of":
            return known[content] if kind == "known" else id(known[content])
        case "reference to":
            return inner(content).ref()
        case "deque":
            return collections.deque(*inner(content))
        case "generator":
            return randomness.generator_from(*inner(content))
        case "bytes":
            return content.encode("latin-1")
        case "buffer":
            return _buffer(*inner(content))
        case "path":
            return pathlib.Path(content)
        case "file":
            return OpenFile(*content)
        case "moment":
            return _MOMENTS[content[0]].fromisoformat(content[1])
        case "timedelta":
            return datetime.timedelta(*content)
        case "table":
            return _table(*inner(content))
        case "instance":
            return _instance(content[0], inner(content[1]))
    if isinstance(content, str) and kind == "tensor":
        return tf.constant(arrays[content], value["dtype"])
    if isinstance(content, str):
        array = arrays[content]
    elif value["dtype"] == "|O":
        array = np.fromiter(inner(content), object).reshape(value["shape"])
    else:
        array = np.array(inner(content), value["dtype"]).reshape(value["shape"])
    return tf.constant(array) if kind == "tensor" else array[()] if kind == "scalar" else array


def _buffer(contents: str | bytes, place: int) -> io.IOBase:
    buffer = io.StringIO(contents) if isinstance(contents, str) else io.BytesIO(contents)
    buffer.seek(place)
    return buffer


def _dict(kind: str | None, items: dict[object, object]) -> dict[object, Any]:
    if kind in _FACTORIES:
        return collections.defaultdict(_FACTORIES[kind], items)
    return {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict}.get(kind or "", dict)(items)  # type: ignore[no-any-return]


def _table(axes: int, parts: list[list[Any]]) -> object:
    import pandas  # type: ignore[import-untyped]

    (name, dtype, labels), *columns = parts
    index = pandas.Index(labels, dtype, name=name)
    series = [pandas.Series(column, index, dtype, name) for name, dtype, column in columns]
    return series[0] if axes == 1 else pandas.concat(series, axis=1) if series else pandas.DataFrame(index=index)


def _instance(name: list[str], state: Any) -> object:
    if (kind := _class(*name)) is None:
        raise RerailError(f"the checkpoint holds an object of the class {name[1]}, which the script no longer has")
    if isinstance(state, str):
        return kind[state]
    if isinstance(state, list):
        return tuple.__new__(kind, state)
    vars(made := kind() if kind is types.SimpleNamespace else object.__new__(kind)).update(state)
    return made
