"""What a callback remembers: the plain attributes that it has changed since `fit` was called.

Its arguments, which it does not change, are not saved, so they can be edited between sessions.
"""

import contextlib
from typing import Any

import keras
import numpy as np

from rerail.training import values

# Keras turns min_delta's sign while it makes monitor_op, and would turn a restored one again.
_MADE_AGAIN = ("params", "monitor_op", "min_delta")


class Memory:
    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._initial = self._signatures()
        self._held = {name for name, value in self._attributes().items() if value is not None}

    def _attributes(self) -> dict[str, Any]:
        if isinstance(self._callback, keras.callbacks.ProgbarLogger):
            return {}
        skipped = _MADE_AGAIN if hasattr(self._callback, "monitor_op") else _MADE_AGAIN[:1]
        return {name: value for name, value in vars(self._callback).items() if name not in skipped}

    def _signatures(self) -> dict[str, Any]:
        plain = {}
        for name, value in self._attributes().items():
            with contextlib.suppress(TypeError, RecursionError):
                plain[name] = values.encode(value, None)
        return plain

    def _changed(self, signatures: dict[str, Any]) -> list[str]:
        return [name for name, it in signatures.items() if name not in self._initial or self._initial[name] != it]

    def get(self, arrays: dict[str, np.ndarray]) -> Any:
        if hasattr(self._callback, "get_state"):
            return values.encode(self._callback.get_state(), arrays)
        attributes, signatures = self._attributes(), self._signatures()
        made = sorted(attributes.keys() - signatures.keys() - self._held)
        return values.encode(({name: attributes[name] for name in self._changed(signatures)}, made), arrays)

    def lacks(self, state: Any) -> list[str]:
        """Objects that the callback had made, that cannot be saved, and that its opening hooks have not made again.

        Its other attributes may say that they exist, so it is safer to restore none.
        """
        if hasattr(self._callback, "set_state") or type(self._callback).__module__.startswith("keras."):
            return []
        return [name for name in state[1] if getattr(self._callback, name, None) is None]

    def set(self, state: Any) -> None:
        if hasattr(self._callback, "set_state"):
            self._callback.set_state(state)
            return
        wanted = dict(state[0])
        for name in self._changed(self._signatures()):
            if name in self._initial and name not in wanted:
                with contextlib.suppress(KeyError):  # a large array, of which only a checksum is known
                    wanted[name] = values.decode(self._initial[name], lambda key, _: {}[key])  # type: ignore[index]
        for name, value in wanted.items():
            held = getattr(self._callback, name, None)
            if isinstance(held, (list, dict, set)) and isinstance(held, type(value)):
                held.clear()  # in place: the script may hold it too
                (held.extend if isinstance(held, list) else held.update)(value)
            else:
                setattr(self._callback, name, value)
