"""Variables that a callback holds and that are none of the stage's, as those of an average of the weights."""

import contextlib
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from rerail.frameworks import variables
from rerail.objects import digests
from rerail.state import tensors, upgrades

_DEPTH = 3


class HeldVariables:
    """Only those that have changed are saved, so a frozen model costs a checkpoint nothing."""

    def __init__(self) -> None:
        self._saved_elsewhere: set[int] = set()
        self._initial: dict[str, digests.Digest] = {}
        self._of_the_input: set[str] = set()

    def begin(self, attributes: Mapping[str, object], saved_elsewhere: set[int]) -> None:
        self._saved_elsewhere = saved_elsewhere
        self._initial = {path: digests.of(variable) for path, variable in self._found(attributes).items()}

    def note_input_resumed(self, attributes: Mapping[str, object]) -> None:
        """A generator that this has drawn from is left to the input, whose threads may be reading ahead."""
        self._of_the_input = {
            path
            for path, variable in self._found(attributes).items()
            if variables.is_random(variable) and self._initial.get(path) != digests.of(variable)
        }

    def _found(self, attributes: Mapping[str, object]) -> dict[str, tf.Variable]:
        held = {path: _within(value, _DEPTH) for path, value in attributes.items()}
        found = {f"{path}.{number}": variable for path, each in held.items() for number, variable in enumerate(each)}
        return {path: variable for path, variable in found.items() if id(variable) not in self._saved_elsewhere}

    def paths(self, attributes: Mapping[str, object]) -> set[str]:
        return set(self._found(attributes))

    def changes(self, attributes: Mapping[str, object]) -> dict[str, tf.Tensor]:
        return {
            path: tensors.read([variable])[0]
            for path, variable in self._found(attributes).items()
            if path not in self._initial or self._initial[path] != digests.of(variable)
        }

    def restore(self, attributes: Mapping[str, object], changes: Mapping[str, tf.Tensor]) -> list[str]:
        """Returns the paths of those that are absent, or do not fit."""
        found, lost = self._found(attributes), dict.fromkeys(path for path in changes if path not in self._of_the_input)
        for path in lost.keys() & found.keys():
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                value = upgrades.tensor(changes[path], found[path].dtype)
                if found[path].dtype == value.dtype and found[path].shape.is_compatible_with(value.shape):
                    tensors.assign([found[path]], [value])
                    del lost[path]
        return list(lost)

    @staticmethod
    def are_in(value: object) -> bool:
        return bool(_within(value, _DEPTH))


def _within(value: Any, depth: int) -> list[tf.Variable]:
    """A long collection is searched only if its first item has any."""
    if variables.is_variable(value):
        return [variables.local(value)]
    if isinstance(value, (list, tuple, dict)):
        items = list(value.values()) if isinstance(value, dict) else value
        if not depth or (len(items) > 100 and not _within(items[0], depth - 1)):
            return []
        return [variable for item in items for variable in _within(item, depth - 1)]
    if isinstance(value, (tf.random.Generator, keras.random.SeedGenerator)):
        return [variables.local(value.state)]
    if hasattr(type(value), "variables") and digests.is_part_of_training(value):  # a layer, a metric or an optimizer
        with contextlib.suppress(ValueError):  # Keras 2's model before it is built
            return list(map(variables.local, value.variables() if callable(value.variables) else value.variables))
    return []
