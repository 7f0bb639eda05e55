"""A model's own `fit`, such as the one in which a KerasHub task preprocesses its data."""

import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any

from rerail.aliases import Callback, Model
from rerail.private import adapters
from rerail.private.adapters.adapter import Adapter
from rerail.private.patches.replacement import Replacement, replaced


def skips_own_fit(model: object) -> bool:
    """Whether the model's class has a `fit` that this call has not come through."""
    base = adapters.of(model).keras.Model
    classes = type(model).__mro__ if isinstance(model, base) else ()
    own = [vars(it)["fit"] for it in classes if "fit" in vars(it) and it not in base.__mro__]
    # A `fit` that calls rerail.fit itself has done its part already.
    codes = {call_own_fit.__code__, *(getattr(inspect.unwrap(it), "__code__", None) for it in own)}
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code in codes)
    return bool(own) and not any(value is model for frame in frames for value in frame.f_locals.values())


def call_own_fit(model: Model, fit: Callable[..., Callback], arguments: dict[str, object]) -> Callback:
    """Calls the model's `fit`, whose `super().fit` is `fit`. Any other, as in a callback, stays Keras's."""
    original = keras_method(adapters.of(model), "fit")

    def instead(self: Model, *positional: object, **named: object) -> Callback:
        if self is not model:
            return original.value(self, *positional, **named)  # type: ignore[operator]
        with replaced([original]):
            return with_keras_arguments(fit, original.value, self, positional, named)

    # A subclass may have its own names for the data, but not another order.
    data = [arguments.pop("x")] if "x" in arguments else []
    data += [arguments.pop("y")] if data and "y" in arguments else []
    with replaced([original._replace(value=instead)]):
        return model.fit(*data, **arguments)


def keras_method(adapter: Adapter, name: str) -> Replacement:
    """A method of every model's, as it is now, on the class that defines it."""
    owner = next(it for it in adapter.keras.Model.__mro__ if name in vars(it))
    return Replacement(owner, name, vars(owner)[name])


def with_keras_arguments(
    own: Callable[..., Any], method: Any, model: Model, positional: tuple[object, ...], named: dict[str, object]
) -> Any:
    """Calls rerail's function in place of Keras's `method`, with the arguments that were meant for that."""
    call = inspect.signature(method).bind(model, *positional, **named)
    _, *given = call.arguments.items()
    arguments = dict(given)
    arguments |= arguments.pop("kwargs", {})
    return own(
        model, **{name: it for name, it in arguments.items() if name not in adapters.of(model).ignored_arguments}
    )
