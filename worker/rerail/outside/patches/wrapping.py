"""Standing in for a function."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from rerail.frameworks.replacement import Replacement

Wrapper = Callable[..., object]
"""It is given the usual function, and then that one's arguments."""


class _StandIn(functools.partial):  # type: ignore[type-arg]
    """Like a built-in function it becomes no method as a class's attribute, and it is pickled by its name."""

    def __get__(self, *_: object) -> "_StandIn":
        return self

    def __eq__(self, other: object) -> bool:
        """It is found in the sets that name the usual function, such as `os.supports_follow_symlinks`."""
        return other is self or other is vars(self)["__wrapped__"]

    def __hash__(self) -> int:
        return hash(vars(self)["__wrapped__"])

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])


def function(module: object, name: str, wrapper: Wrapper, *also: ModuleType) -> Iterator[Replacement]:
    """`also` are modules that may have the same function under any name."""
    usual = getattr(module, name)
    stand_in = functools.update_wrapper(_StandIn(wrapper, usual), usual)
    vars(stand_in).update(__module__=getattr(module, "__name__", ""), __qualname__=name)
    yield Replacement(module, name, stand_in)
    for other in also:
        yield from (Replacement(other, alias, stand_in) for alias, value in list(vars(other).items()) if value is usual)


def method(kind: type, name: str, wrapper: Wrapper) -> Replacement:
    usual = getattr(kind, name)

    @functools.wraps(usual)
    def stand_in(*positional: object, **named: object) -> object:
        return wrapper(usual, *positional, **named)

    return Replacement(kind, name, stand_in)


def argument(usual: Callable[..., object], place: int, positional: tuple[object, ...], named: dict[str, object]) -> Any:
    """A call's argument for the parameter at this place, however it is passed."""
    if place < len(positional):
        return positional[place]
    return named.get(_parameters(usual)[place])


def with_argument(
    usual: Callable[..., object], place: int, value: object, positional: tuple[object, ...], named: dict[str, object]
) -> object:
    """Makes the call with another argument for the parameter at this place."""
    if place < len(positional):
        return usual(*positional[:place], value, *positional[place + 1 :], **named)
    return usual(*positional, **named | {_parameters(usual)[place]: value})


@functools.cache
def _parameters(usual: Callable[..., object]) -> list[str]:
    return list(inspect.signature(usual).parameters)
