"""A model's own `fit` and `evaluate`, such as those in which a KerasHub task preprocesses its data."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

from rerail.feeds import pools
from rerail.frameworks import adapters
from rerail.frameworks.adapters.adapter import Adapter
from rerail.frameworks.interfaces import Model
from rerail.frameworks.replacement import Replacement, replaced

P = ParamSpec("P")
T = TypeVar("T")
Name = Literal["fit", "evaluate"]
FROM_FIT = "_use_cached_eval_dataset"
"""While this argument stays in a call of `evaluate`, Keras reads the data that `fit` was given, whatever is passed."""


def _own(model: object, name: Name) -> list[Any]:
    base = adapters.of(model).keras.Model
    classes = type(model).__mro__ if isinstance(model, base) else ()
    return [vars(kind)[name] for kind in classes if name in vars(kind) and kind not in base.__mro__]


def has_own(model: object, name: Name) -> bool:
    return bool(_own(model, name))


def _skips_own(model: object, name: Name) -> bool:
    """Whether the model's class has such a method that this call has not come through."""
    if not (own := _own(model, name)):
        return False
    # A method that calls rerail's function itself has done its part already.
    codes = {_call_own.__code__, *(getattr(inspect.unwrap(method), "__code__", None) for method in own)}
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code in codes)
    return not any(value is model for frame in frames for value in frame.f_locals.values())


def through_own(name: Name) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes rerail's function call a model's own method first, with just the arguments that it was given."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*positional: P.args, **named: P.kwargs) -> Any:
            if FROM_FIT in named:  # a model's own `evaluate` calls rerail's while `fit` validates
                return keras_method(adapters.of(positional[0]), name).value(*positional, **named)  # type: ignore[operator]
            arguments = inspect.signature(function).bind(*positional, **named).arguments
            if not _skips_own(model := arguments.pop("model"), name):
                return function(*positional, **named)
            ours = {key: arguments.pop(key) for key in ("directory",) if key in arguments}
            return _call_own(model, name, functools.partial(function, **ours), arguments)

        return call

    return decorate


def _call_own(model: Model, name: Name, function: Callable[..., object], arguments: dict[str, object]) -> Any:
    """The method's `super()` is rerail's `function`. It may have its own names for the data, but not another order."""
    data = [arguments.pop("x")] if "x" in arguments else []
    data += [arguments.pop("y")] if data and "y" in arguments else []
    with in_place_of_keras(model, name, function):
        return getattr(model, name)(*data, **arguments)


def in_place_of_keras(
    model: Model, name: Name, function: Callable[..., object]
) -> contextlib.AbstractContextManager[None]:
    """For this model alone, and not for a call that is made within `function`, as by a callback."""
    original = keras_method(adapters.of(model), name)

    def instead(self: Model, *positional: object, **named: object) -> Any:
        if self is not model:
            return original.value(self, *positional, **named)  # type: ignore[operator]
        with replaced([original]):
            return with_keras_arguments(function, original.value, self, positional, named)

    return replaced([original._replace(value=instead)])


def keras_method(adapter: Adapter, name: str) -> Replacement:
    """A method of every model's, as it is now, on the class that defines it."""
    owner = next(kind for kind in adapter.keras.Model.__mro__ if name in vars(kind))
    return Replacement(owner, name, vars(owner)[name])


def with_keras_arguments(
    own: Callable[..., object], method: Any, model: Model, positional: tuple[object, ...], named: dict[str, object]
) -> Any:
    """Calls rerail's function in place of Keras's `method`, with the arguments that were meant for that."""
    call = inspect.signature(method).bind(model, *positional, **named)
    _, *given = call.arguments.items()
    arguments = dict(given)
    arguments |= arguments.pop("kwargs", {})
    reading = {name: arguments.pop(name) for name in adapters.of(model).reading_arguments if name in arguments}
    with pools.given_to_call(reading):
        return own(model, **arguments)
