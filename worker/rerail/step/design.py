"""What a trace of the step depends on, and a callback can change: the model's settings, and how it is compiled."""

import contextlib
import json
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypedDict

import numpy as np

from rerail.aliases import Json, Parsed
from rerail.errors import RerailError
from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Model
from rerail.objects import digests

Setting: TypeAlias = bool | int | float | str | None
Settings: TypeAlias = dict[str, Setting]
"""Settings by their paths."""
_Place: TypeAlias = tuple[object, str]
"""An object and its attribute, or a dict and its key."""

_READ_BY_THE_LOOP = ("stop_training", "stop_evaluating", "stop_predicting", "built", "compiled")
_MOST_ITEMS = 200
_GLOBALS = "globals/"


class DesignRecord(TypedDict):
    """What a checkpoint stores of a `Design`."""

    settings: Settings
    traced: dict[str, Settings]
    compiled: Json


class Design:
    """Settings are the plain numbers, flags and text in the model's layers, loss and optimizer, in the script's
    globals, and one level inside those. Changes count from when this is made."""

    def __init__(self, model: Model) -> None:
        self._model, self._adapter = model, adapters.of(model)
        self._places = dict(self._of_model())
        self._globals = dict(self._of_script())
        self._first = _values(self._places | self._globals)
        self._optimizer, self._compilation = model.optimizer, self._adapter.compilation(model)
        self._first_compilation = self._compilation
        self.compiled_again: Json = None
        """What a callback has last compiled the model with, as far as that differs from the script's own call."""
        self.traced: dict[str, Settings] = {}
        """For each method, the changes that its trace has followed."""
        self._test_function: object = None

    def changes(self, *, with_globals: bool = True) -> Settings:
        now = _values(self._places | (self._globals if with_globals else {}))
        return {
            path: value for path, value in now.items() if path in self._first and _differs(value, self._first[path])
        }

    def record(self) -> DesignRecord:
        """The changes so far, as a checkpoint stores them."""
        self._forget_outdated_test()
        return {
            "settings": self.changes(with_globals=False),
            "traced": dict(self.traced),
            "compiled": self.compiled_again,
        }

    def restore_settings(self, changes: Mapping[str, Setting]) -> None:
        self._set(self._places, changes)

    @contextlib.contextmanager
    def as_traced(self, changes: Mapping[str, Setting]) -> Iterator[None]:
        """Inside, all settings are as an earlier session's trace saw them."""
        places, before = self._places | self._globals, self.changes()
        self._set(places, changes)
        try:
            yield
        finally:
            self._set(places, before)

    def restore_traced(self, traced: Mapping[str, Settings]) -> None:
        self.traced = dict(traced)
        if "test_step" in traced:
            self._model.make_test_function()
            self._test_function = self._model.test_function

    def tracing_test(self) -> contextlib.AbstractContextManager[None]:
        """Around a trace of `test_step`, which Keras makes at the first validation, in whichever session that was."""
        self._forget_outdated_test()
        self.restore_traced({"test_step": self.changes()} | self.traced)
        return self.as_traced(self.traced["test_step"])

    def _forget_outdated_test(self) -> None:
        if self._model.test_function is not self._test_function:
            self.traced.pop("test_step", None)

    def note_compilation(self) -> None:
        """Notes how a callback has compiled the model again, if it has. It is called before each new trace."""
        model, compilation = self._model, self._adapter.compilation(self._model)
        if compilation is not self._compilation:
            self._compilation = compilation
            config, first = map(_config, (compilation, self._first_compilation))
            changed = {
                name: value for name, value in config.items() if value != first.get(name) and name != "optimizer"
            }
            replaced = {} if model.optimizer is self._optimizer else {"optimizer": config.get("optimizer")}
            self.compiled_again = config if changed else replaced

    def compile_as(self, recorded: Parsed) -> bool:
        """Compiles the model as a checkpoint has recorded, unless it is so already. Returns whether it had to."""
        self.note_compilation()
        if not recorded or (
            self.compiled_again is not None and _without_names(recorded) == _without_names(self.compiled_again)
        ):
            return False
        model, keras = self._model, self._adapter.keras
        own = {name: value for name, value in vars(sys.modules["__main__"]).items() if callable(value)}
        try:
            with keras.utils.custom_object_scope(own):
                arguments = keras.saving.deserialize_keras_object(recorded)
            if list(recorded) == ["optimizer"]:
                model.optimizer = arguments["optimizer"]
            else:
                model.compile(**arguments)
        except Exception as error:
            raise RerailError(
                f"a callback has compiled the model in a way that cannot be restored ({error!r:.200}): define its "
                "loss and metrics at the script's top level, or make two calls of fit"
            ) from error
        self._compilation, self.compiled_again = self._adapter.compilation(model), recorded
        return True

    def _set(self, places: Mapping[str, _Place], changes: Mapping[str, Setting]) -> None:
        """Sets each to its change or its first value, in order: a layer's `trainable` also sets its inner layers'."""
        for path, (holder, name) in places.items():
            wanted = changes.get(path, self._first.get(path))
            if path in self._first and _is_setting(now := _value(holder, name)) and _differs(_plain(now), wanted):
                _set(holder, name, wanted)

    def _of_model(self) -> Iterator[tuple[str, _Place]]:
        model = self._model
        layers = {f"layer/{number}": layer for number, layer in enumerate(self._adapter.layers(model))}
        for path, holder in (layers | {"optimizer": model.optimizer}).items():
            yield from _within(path, holder, depth=1)
        yield from ((f"{path}/trainable", (layer, "trainable")) for path, layer in layers.items())
        for number, variable in enumerate(self._adapter.variables(model)):
            yield f"variable/{number}", (variable, "trainable")

    def _of_script(self) -> Iterator[tuple[str, _Place]]:
        own = [type(layer).__module__ for layer in self._adapter.layers(self._model) if not adapters.is_built_in(layer)]
        for name in dict.fromkeys(["__main__", *own]):
            if name in sys.modules:
                yield from _within(f"{_GLOBALS}{name}", sys.modules[name], depth=1)


def _within(path: str, holder: object, depth: int) -> Iterator[tuple[str, _Place]]:
    items = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    for name, value in list(items.items()):
        if not isinstance(name, str) or name.startswith("_") or name in _READ_BY_THE_LOOP:
            continue
        if _is_setting(value):
            yield f"{path}/{name}", (holder, name)
        elif depth and _holds_settings(value):
            yield from _within(f"{path}/{name}", value, depth - 1)


def _holds_settings(value: object) -> bool:
    """Whether to look for settings inside a value, as in a loss or a regularizer, but not in a layer or a callback."""
    if isinstance(value, dict):
        return len(value) <= _MOST_ITEMS
    if isinstance(value, (types.ModuleType, type)) or digests.package_of(type(value)) == "rerail":
        return False
    kinds = (adapters.classes(path) for path in ("losses.Loss", "regularizers.Regularizer"))
    return not digests.is_part_of_training(value) or any(isinstance(value, kind) for kind in kinds)


def _is_setting(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, (np.floating, np.integer))


def _plain(value: Any) -> Setting:
    plain: Setting = value.item() if isinstance(value, np.generic) else value
    return plain


def _differs(one: Setting, other: Setting) -> bool:
    return one != other and repr(one) != repr(other)  # NaN is as it was


def _value(holder: object, name: str) -> object:
    return holder.get(name, holder) if isinstance(holder, dict) else getattr(holder, name, holder)


def _values(places: Mapping[str, _Place]) -> Settings:
    return {path: _plain(value) for path, place in places.items() if _is_setting(value := _value(*place))}


def _set(holder: object, name: str, value: Setting) -> None:
    if isinstance(holder, dict):
        holder[name] = value
    else:
        setattr(holder, name, value)


def _config(compilation: Any) -> dict[str, Json]:
    """The arguments of `compile` as JSON. If they have no config, the result fails to restore, and says why."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return dict(json.loads(json.dumps(compilation.serialize())))
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            return {"loss": {"class_name": f"what has no config ({error})", "config": {}}}


def _without_names(config: Json) -> Json:
    """The config without its names, which differ between sessions since Keras numbers them through the process."""
    if isinstance(config, dict):
        return {key: _without_names(value) for key, value in config.items() if key not in ("name", "shared_object_id")}
    return list(map(_without_names, config)) if isinstance(config, list) else config
