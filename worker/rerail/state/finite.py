"""Telling numbers that training has spoilt, by turning them NaN or infinite."""

from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from rerail.frameworks import views
from rerail.state import tensors
from rerail.state.discovery import Entry


class Soundness:
    """NaN is never sound. Infinity is sound in a variable that the script has made so, as for a mask."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        """While the variables hold the script's own values."""
        self.follow(entries)
        values = zip(self._weights, tensors.read(self._weights.values()), strict=True)
        self._unbounded = {name for name, value in values if np.isinf(_extremes(value)).any()}

    def follow(self, entries: Iterable[Entry]) -> None:
        """These are the stage's variables from now on."""
        floats = [entry for entry in entries if entry.variable.dtype.is_floating and entry.role != "total"]
        self._weights = {entry.name: entry.variable for entry in floats if entry.is_weight}
        self._judged = {entry.name for entry in floats if entry.is_weight or entry.role == "shared"}

    def weights_are_sound(self) -> bool:
        return self.are_sound(dict(zip(self._weights, tensors.read(self._weights.values()), strict=True)))

    def are_sound(self, values: Mapping[str, tf.Tensor]) -> bool:
        """Those of weights and optimizers, by name. A metric may be NaN, as after an overflow in half precision."""
        judged = ((name, _extremes(value)) for name, value in values.items() if name in self._judged)
        return all(np.all(~np.isnan(ends) if name in self._unbounded else np.isfinite(ends)) for name, ends in judged)


def _extremes(value: tf.Tensor) -> np.ndarray:
    """Without TensorFlow, whose first op of each kind takes tens of milliseconds, and without a temporary array."""
    array = views.of(value)
    with np.errstate(invalid="ignore"):
        return np.array([array.min(), array.max()] if array.size else [], "float64")
