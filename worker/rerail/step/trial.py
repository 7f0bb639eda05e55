"""Finding what an eager step uses, by making it once so that it leaves nothing changed."""

import contextlib
import functools
import io
import sys
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, ResourceVariable, _UnreadVariable

from rerail.frameworks import adapters, variables
from rerail.frameworks.interfaces import Layer
from rerail.frameworks.replacement import Replacement, replaced
from rerail.frameworks.variables import Use
from rerail.step.step import ModelStep

_PLAIN = (bool, int, float, str)
_WRITING = [
    (owner, name)
    for owner in (BaseResourceVariable, ResourceVariable)
    for name in vars(owner)
    if name.startswith(("assign", "scatter", "batch_scatter"))
]


def variables_used(own: ModelStep, make_step: Callable[[], object]) -> list[Use]:
    """The variables that an eager step uses. It is made once in silence, and undone.

    That step may apply no gradients, as under accumulation, so the model's other optimizers count too.
    """
    adapter, model = own.adapter, own.model
    with _attributes_kept(adapter.layers(model)), variables.op_seeds_preserved(), _unheard(), _undone() as uses:
        make_step()
    held = adapter.optimizers(model)
    inner = [getattr(optimizer, "inner_optimizer", None) for optimizer in held]
    if own.method == "train_step":
        if not own.optimizers and [optimizer for optimizer in held if optimizer not in inner] == [model.optimizer]:
            adapter.build_optimizer(model)
        own.optimizers += [
            optimizer for optimizer in held if adapter.is_built(optimizer) and optimizer not in own.optimizers
        ]
    return uses


@contextlib.contextmanager
def _attributes_kept(layers: list[Layer]) -> Iterator[None]:
    """Afterwards puts back the layers' attributes that are numbers or text, and takes back what lists have gained."""
    found = [(layer, *attribute) for layer in layers for attribute in vars(layer).items()]
    plain = [(layer, name, value) for layer, name, value in found if _is_plain(layer, name, value)]
    lists = [(value, len(value)) for _, name, value in found if isinstance(value, list) and not name.startswith("_")]
    try:
        yield
    finally:
        for layer, name, value in plain:
            if vars(layer).get(name) is not value:
                object.__setattr__(layer, name, value)
        for grown, size in lists:
            while len(grown) > size and isinstance(grown[-1], (*_PLAIN, np.generic, np.ndarray, tf.Tensor)):
                grown.pop()


def _is_plain(layer: Layer, name: str, value: object) -> bool:
    """Whether a trial must put this attribute back. Not `built` or a private flag, where Keras notes what is done."""
    if name.startswith("_"):
        return type(value) in (int, float) and not adapters.is_built_in(layer)
    return isinstance(value, _PLAIN) and name != "built"


@contextlib.contextmanager
def _undone() -> Iterator[list[Use]]:
    """Every variable that the block uses gets its value back. Afterwards the list has them, in the order of use."""
    handle = BaseResourceVariable.handle
    before: dict[int, tuple[tf.Variable, tf.Tensor]] = {}
    written: set[int] = set()

    def watched_handle(variable: tf.Variable) -> tf.Tensor:
        found = handle.fget(variable)
        if (
            id(variable) not in before
            and not isinstance(variable, _UnreadVariable)
            and not tf.is_symbolic_tensor(found)
        ):
            with tf.init_scope(), record.stop_recording():
                before[id(variable)] = variable, tf.raw_ops.ReadVariableOp(resource=found, dtype=variable.dtype)
        return found

    def watched(write: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(write)
        def note_and_write(variable: tf.Variable, *positional: object, **named: object) -> object:
            written.add(id(variable))
            return write(variable, *positional, **named)

        return note_and_write

    patches = [Replacement(owner, name, watched(getattr(owner, name))) for owner, name in _WRITING]
    uses: list[Use] = []
    try:
        with replaced([Replacement(BaseResourceVariable, "handle", property(watched_handle)), *patches]):
            yield uses
    finally:
        for variable, value in before.values():
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
            uses.append(Use(variable, id(variable) in written))


@contextlib.contextmanager
def _unheard() -> Iterator[None]:
    """The block's prints go nowhere, and it stops at no `breakpoint()`."""
    muted = [
        Replacement(owner, name, lambda *_, **__: None) for owner, name in ((sys, "breakpointhook"), (tf, "print"))
    ]
    with contextlib.redirect_stdout(io.StringIO()), replaced(muted):
        yield
