"""Tracing an optimizer's update once for each shape of variable, and not once for each variable.

For a model under Adam, those updates are two thirds of the tracing and of the graph that TensorFlow then optimizes.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

from rerail.frameworks import adapters, variables
from rerail.frameworks.adapters.adapter import Adapter, subclasses_with
from rerail.frameworks.functions import Traced
from rerail.frameworks.interfaces import AnyVariable, Optimizer
from rerail.frameworks.replacement import Replacement

_ALIKE = ("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb", "Lion", "RMSprop")
"""Keras's optimizers that treat variables of one shape alike, whatever their names. Nadam counts its calls."""
_WORTH_A_FUNCTION = 3


class _Update(NamedTuple):
    """An optimizer's update, as it was traced for one variable."""

    function: Traced
    written: list[tf.Variable]
    """That variable and its slots."""


def replacements(adapter: Adapter, *, compiled: bool) -> Iterator[Replacement]:
    """The patches for one trace of a step. Under XLA each update is marked for it, and copied into the step's graph."""
    for kind in subclasses_with("update_step", adapter.optimizer_classes):
        if kind.__name__ in _ALIKE and adapters.is_built_in(update := vars(kind)["update_step"]):
            yield Replacement(kind, "update_step", _shared(update, compiled))


def _shared(update: Callable[..., None], compiled: bool) -> Callable[..., None]:
    traced: dict[object, _Update] = {}
    counts = collections.Counter[object]()

    def update_step(optimizer: Optimizer, gradient: tf.Tensor, variable: AnyVariable, *rate: object) -> None:
        def update_this(given: tf.Tensor) -> None:
            with tf.xla.experimental.jit_scope() if compiled else contextlib.nullcontext():
                update(optimizer, given, variable, *rate)

        if not (adapters.is_built_in(type(optimizer)) and tf.is_symbolic_tensor(gradient)):
            return update(optimizer, gradient, variable, *rate)
        written = _with_slots(optimizer, variable)
        types = [(tensor.dtype, tensor.shape) for tensor in (gradient, *written)]
        counts[kind := (id(optimizer), gradient.graph, *map(id, rate), *types)] += 1
        if counts[kind] == _WORTH_A_FUNCTION:
            body = tf.function(update_this, autograph=False, experimental_attributes={"_noinline": not compiled})
            function = body.get_concrete_function(tf.TensorSpec.from_tensor(gradient))
            if {id(use.variable) for use in variables.captured(function) if use.written} <= set(map(id, written)):
                traced[kind] = _Update(function, written)
        return _call(traced[kind], gradient, written) if kind in traced else update_this(gradient)

    return update_step


def _with_slots(optimizer: Any, variable: AnyVariable) -> list[tf.Variable]:
    """The variable and its slots. An optimizer keeps each kind of slot in a list, in the order of its variables."""
    places = getattr(optimizer, "_trainable_variables_indices", None) or optimizer._index_dict
    place = places[optimizer._var_key(variable)]
    lists = [value for name, value in vars(optimizer).items() if name != "_variables" and isinstance(value, list)]
    found = [variable, *(slots[place] for slots in lists if len(slots) == len(places))]
    return [variables.local(item) for item in found if variables.is_variable(item)]


def _call(update: _Update, gradient: tf.Tensor, written: list[tf.Variable]) -> None:
    instead = {id(old.handle): new for old, new in zip(update.written, written, strict=True)}
    used = [instead.get(id(traced.handle), traced) for traced in update.function.graph.variables]
    for variable in used:
        resource_variable_ops.variable_accessed(variable)
    captured = [
        instead[id(tensor)].handle if id(tensor) in instead else tensor for tensor in update.function.captured_inputs
    ]
    update.function._inference_function.call_flat(*map(tf.convert_to_tensor, (gradient, *captured)))
