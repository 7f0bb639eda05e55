"""Dataclasses that are checked against their annotations, and travel as JSON.

A trainer shares its process with the script, which may import any version of a library such as pydantic, or none.
So what a trainer reads and writes rests on the standard library alone.
"""

import copy
import dataclasses
import functools
import json
import numbers
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, dataclass_transform

from rerail.aliases import Parsed

T = TypeVar("T")
_Reader = Callable[[Any], Any]


class InvalidError(ValueError):
    """A value does not fit its annotation."""

    def __init__(self, field: str = "") -> None:
        """`field` is the dotted path to the value."""
        super().__init__(f"invalid {field or 'JSON'}")
        self.field = field


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Typed:
    """A frozen dataclass. A string that is annotated with a pattern must match it whole."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        vars(self).update(_read_fields(type(self), vars(self)))

    def but(self, **changes: object) -> Self:
        """A copy with other values, which are not checked."""
        vars(other := copy.copy(self)).update(changes)
        return other

    def to_json(self, *, without_none: bool = False) -> str:
        fields = {name: value for name, value in vars(self).items() if not (without_none and value is None)}
        return json.dumps(fields, default=as_json, separators=(",", ":"))

    def to_data(self) -> dict[str, Parsed]:
        return dict(json.loads(self.to_json()))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            data = json.loads(text)
        except (ValueError, RecursionError):
            raise InvalidError from None
        return read(cls, data)


def as_json(value: Any) -> object:
    """The `default` of `json.dumps`, for dataclasses and NumPy's numbers."""
    return vars(value) if dataclasses.is_dataclass(value) else value.item()


def read(kind: type[T], data: object) -> T:
    """Keys that a dataclass has no field for are ignored."""
    return typing.cast(T, _within("", _reader(typing.cast(type, kind)), data))


def _within(name: object, reader: _Reader, value: object) -> Any:
    try:
        return reader(value)
    except InvalidError as error:
        raise InvalidError(f"{name}.{error.field}".strip(".")) from None
    except (TypeError, ValueError, OverflowError):
        raise InvalidError(str(name)) from None


def _require(fits: object, value: T) -> T:
    if not fits:
        raise InvalidError
    return value


@functools.cache
def _field_readers(kind: type) -> dict[str, _Reader]:
    return {name: _reader(hint) for name, hint in typing.get_type_hints(kind, include_extras=True).items()}


def _read_fields(kind: type, data: Mapping[str, object]) -> dict[str, Any]:
    return {name: _within(name, reader, data[name]) for name, reader in _field_readers(kind).items() if name in data}


def _read_dataclass(kind: type, value: Any) -> object:
    if isinstance(value, kind):
        return value
    fields = _read_fields(kind, _require(isinstance(value, dict), value))
    for field in dataclasses.fields(kind):
        if field.name not in fields and field.default is field.default_factory is dataclasses.MISSING:
            raise InvalidError(field.name)
    return kind(**fields)


def _read_union(kinds: tuple[Any, ...], value: object) -> object:
    if type(value) in kinds:
        return value
    *others, last = (_reader(kind) for kind in kinds if kind is not types.NoneType)
    for reader in others:
        try:
            return reader(value)
        except (TypeError, ValueError):
            continue
    return last(value)


def _read_items(kind: Any, item: _Reader, value: object) -> list[Any]:
    items = list(_items(value))
    if kind in _SCALARS and set(map(type, items)) <= {kind}:  # such as every rank's address: no call for each
        return items
    return [_within(index, item, element) for index, element in enumerate(items)]


def _items(value: Any) -> Any:
    return _require(isinstance(value, (list, tuple)), value)


_SCALARS: dict[object, _Reader] = {
    Any: lambda value: value,
    str: lambda value: str(_require(isinstance(value, str), value)),
    bytes: lambda value: _require(isinstance(value, bytes), value),
    bool: lambda value: bool(_require(value in (False, True), value)),
    int: lambda value: int(_require(isinstance(value, numbers.Real) and value == int(value), value)),  # type: ignore[call-overload]
    float: lambda value: float(_require(not isinstance(value, str), value)),
}


@functools.cache
def _reader(kind: Any) -> _Reader:
    """Gives a value of that type from its JSON, or from a near kind, such as a list for a tuple."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated:
        return lambda value: _require(re.fullmatch(parts[1], value), value)
    if origin is Literal:
        return lambda value: _require(value in parts, value)
    if origin in (typing.Union, types.UnionType):
        return functools.partial(_read_union, parts)
    if origin in (list, tuple):
        item = _reader(parts[0])
        return lambda value: origin(_read_items(parts[0], item, value))
    if origin is dict:
        key, item = map(_reader, parts)
        return lambda value: {
            key(name): _within(name, item, element)
            for name, element in _require(isinstance(value, dict), value).items()
        }
    if dataclasses.is_dataclass(kind):
        return functools.partial(_read_dataclass, typing.cast(type, kind))
    if hasattr(kind, "_fields"):
        return lambda value: kind(**_read_fields(kind, dict(zip(kind._fields, _items(value), strict=True))))
    return _SCALARS[kind]
