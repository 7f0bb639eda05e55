"""Calling a traced step."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import cancellation, context
from tensorflow.python.eager.polymorphic_function import autograph_util

from rerail.aliases import Nest

T = TypeVar("T")
Traced: TypeAlias = tf.types.experimental.ConcreteFunction


def whole(step: Callable[..., tf.Tensor], *, compiled: bool) -> tf.types.experimental.PolymorphicFunction:
    """A `tf.function` that stays one piece where another calls it, and so computes the same bits there."""
    return tf.function(step, autograph=False, jit_compile=compiled or None, experimental_attributes={"_noinline": True})


def call_with_autograph(function: Callable[..., T], /, *positional: object, **named: object) -> T:
    """Calls a Python function as a `tf.function` does while it is traced."""
    with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
        result: T = autograph_util.py_func_from_autograph(function)(*positional, **named)
    return result


def call(function: Traced, arguments: Sequence[Nest]) -> tf.Tensor:
    """Calls the function without TensorFlow's checks, which cost a millisecond. The types must fit exactly."""
    leaves = [leaf for leaf in tf.nest.flatten(arguments, expand_composites=True) if leaf is not None]
    inputs = [
        leaf if isinstance(leaf, tf.Tensor) else tf.constant(leaf, slot.dtype)
        for leaf, slot in zip(leaves, function.inputs, strict=False)
    ]
    return function._inference_function.call_flat(*inputs, *function.captured_inputs)[0]


@contextlib.contextmanager
def few_passes(*, compiled: bool) -> Iterator[None]:
    """A function that is called inside gets only its ops fused. The other passes double a first step and speed up no
    later one.

    They stay where there is a GPU, whose layouts and cuDNN kernels they choose, or the script has chosen some.
    A `compiled` function loses only those that make new ops, which XLA would leave out. Without the
    rest, TensorFlow cannot choose one device for its parts.
    """
    eager = context.context()
    usual = eager.function_call_options
    eager.function_call_options = _with_few_passes(usual, compiled)
    try:
        yield
    finally:
        eager.function_call_options = usual


@functools.lru_cache(2)
def _with_few_passes(usual: context.FunctionCallOptions, compiled: bool) -> context.FunctionCallOptions:
    config = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
    rewrites = config.graph_options.rewrite_options
    chosen = {name for name, on in tf.config.optimizer.get_experimental_options().items() if on}
    chosen.discard("scoped_allocator_optimization")  # which a strategy switches on
    if compiled:
        rewrites.remapping = rewrites.arithmetic_optimization = rewrites.OFF
    elif not (chosen or rewrites.remapping == rewrites.OFF or tf.config.get_visible_devices("GPU")):
        rewrites.optimizers.append("remap")
        rewrites.meta_optimizer_iterations = rewrites.ONE
    return context.FunctionCallOptions(usual.executor_type, config)


def prepare(function: Traced, *, compiled: bool = False) -> None:
    """Has TensorFlow optimize the graph, as it does in a first call."""
    slots = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    if any(slot.dtype == tf.variant for slot in slots):
        return
    inputs = [tf.zeros([], slot.dtype) for slot in slots]
    with cancelled(), few_passes(compiled=compiled):
        function._inference_function.call_flat(*inputs, *function.captured_inputs)


@contextlib.contextmanager
def cancelled() -> Iterator[None]:
    """A function that is called inside is optimized, and then ends the block before any of its ops has run."""
    (manager := cancellation.CancellationManager()).start_cancel()
    with contextlib.suppress(tf.errors.CancelledError), cancellation.CancellationManagerContext(manager):
        yield
