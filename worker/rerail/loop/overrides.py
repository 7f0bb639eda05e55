"""A model's own `fit`, such as the one in which a KerasHub task preprocesses its data."""

import inspect
import sys
import traceback
from collections.abc import Callable

import keras

from rerail.private.patches.replacement import Replacement, replaced


def skips_own_fit(model: object) -> bool:
    """Whether the model's class has a `fit` that this call has not come through."""
    classes = type(model).__mro__ if isinstance(model, keras.Model) else ()
    own = [vars(it)["fit"] for it in classes if "fit" in vars(it) and it not in keras.Model.__mro__]
    # A `fit` that calls rerail.fit itself has done its part already.
    codes = {call_own_fit.__code__, *(getattr(inspect.unwrap(it), "__code__", None) for it in own)}
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code in codes)
    return bool(own) and not any(value is model for frame in frames for value in frame.f_locals.values())


def call_own_fit(
    model: keras.Model, fit: Callable[..., keras.callbacks.History], arguments: dict[str, object]
) -> keras.callbacks.History:
    """Calls the model's `fit`, whose `super().fit` is `fit`. Any other, as in a callback, stays Keras's."""
    original = _keras_fit()

    def instead(self: keras.Model, *positional: object, **named: object) -> keras.callbacks.History:
        if self is not model:
            return original.value(self, *positional, **named)  # type: ignore[operator]
        with replaced([original]):
            return fit(self, *positional, **named)

    # A subclass may have its own names for the data, but not another order.
    data = [arguments.pop("x")] if "x" in arguments else []
    data += [arguments.pop("y")] if data and "y" in arguments else []
    with replaced([original._replace(value=instead)]):
        return model.fit(*data, **arguments)


def _keras_fit() -> Replacement:
    owner = next(it for it in keras.Model.__mro__ if "fit" in vars(it))
    return Replacement(owner, "fit", vars(owner)["fit"])
