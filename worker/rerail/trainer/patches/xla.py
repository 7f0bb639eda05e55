"""Letting a script ask for XLA although rerail has made the ops deterministic."""

import keras
from tensorflow.python.framework import config

from rerail.frameworks.interfaces import Model
from rerail.frameworks.replacement import Replacement, replaced


def allow_with_determinism() -> None:
    """Keeps Keras 3 from turning `jit_compile=True` into False. What `auto` means stays Keras's decision."""
    owner = next(base for base in keras.Model.__mro__ if "jit_compile" in vars(base))
    attribute: property = vars(owner)["jit_compile"]

    def set_jit_compile(model: Model, value: bool) -> None:
        with replaced([Replacement(config, "is_op_determinism_enabled", lambda: False)]):
            attribute.__set__(model, value)

    owner.jit_compile = attribute.setter(set_jit_compile)
