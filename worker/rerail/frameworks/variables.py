"""Keeping a model's variables plain, whatever strategy is around them."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard, cast

import tensorflow as tf
from keras.src import backend
from keras.src.random import seed_generator
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, lift_to_graph
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from rerail.frameworks.functions import Traced
from rerail.frameworks.interfaces import AnyVariable


@contextlib.contextmanager
def as_one_process() -> Iterator[None]:
    """Hides the current strategy from the code inside."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def distributes(strategy: tf.distribute.Strategy | None) -> bool:
    return strategy not in (None, distribute_lib._get_default_strategy())


def creating_plain(made: list[tf.Variable] | None = None) -> contextlib.AbstractContextManager[None]:
    """A scope whose new variables are ordinary ones, made at once even while a step is being traced.

    Those that are not a metric's are added to `made`.
    """

    def create(_: object, **arguments: Any) -> tf.Variable:
        with tf.init_scope(), as_one_process():
            if tf.is_symbolic_tensor(arguments["initial_value"]):
                arguments["initial_value"] = _evaluated(arguments["initial_value"])
            variable = resource_variable_ops.default_variable_creator_v2(None, **arguments)
        if made is not None and arguments.get("synchronization") != tf.VariableSynchronization.ON_READ:
            made.append(variable)
        return variable

    scope: contextlib.AbstractContextManager[None] = tf.variable_creator_scope(create)
    return scope


def _evaluated(traced: tf.Tensor) -> tf.Tensor:
    """The value of a tensor in a graph that is being traced. It must depend on none of that graph's arguments."""
    if (known := tf.get_static_value(traced)) is not None:
        return known

    def copied() -> tf.Tensor:
        return lift_to_graph.lift_to_graph([traced], tf.compat.v1.get_default_graph())[traced]

    return tf.function(copied, autograph=False).get_concrete_function()()


def local(variable: AnyVariable) -> tf.Variable:
    """This worker's own `tf.Variable` behind a Keras variable, one that casts itself, or a mirrored one."""
    return _unwrapped(variable).values[0] if is_mirrored(variable) else _unwrapped(variable)


def is_mirrored(variable: AnyVariable) -> bool:
    return isinstance(_unwrapped(variable), tf.distribute.DistributedValues)


def _unwrapped(variable: AnyVariable) -> tf.Variable:
    return variable.value if isinstance(variable, backend.Variable) else vars(variable).get("_variable", variable)


def is_variable(thing: object) -> TypeGuard[AnyVariable]:
    return isinstance(thing, (backend.Variable, tf.Variable))


def path(variable: AnyVariable) -> str:
    """The variable's name, after those of the layers that hold it."""
    return str(variable.path if isinstance(variable, backend.Variable) else variable.name.removesuffix(":0"))


def shape_behind(handle: tf.Tensor) -> tf.TensorShape:
    """The shape of the variable that a graph knows by this handle."""
    known = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.TensorShape(known[0].shape if known else None)


def global_seed() -> AnyVariable:
    """The variable behind `keras.random` calls that are given no seed."""
    return cast(AnyVariable, seed_generator.global_seed_generator().state)


def op_seeds() -> random.Random | None:
    """What an unseeded op or shuffle takes its seed from."""
    return getattr(context.context(), "_rng", None)


@contextlib.contextmanager
def op_seeds_preserved() -> Iterator[None]:
    """An unseeded op or shuffle that is made after this gets the same seed, however many were made inside."""
    generator = op_seeds()
    state = generator.getstate() if generator else ()
    try:
        yield
    finally:
        if generator:
            generator.setstate(state)


def tensorflow_seed() -> int | None:
    """What `tf.random.set_seed` was last given."""
    seed: int | None = context.global_seed()
    return seed


def is_seed(variable: AnyVariable) -> bool:
    """Whether the variable is a `keras.random.SeedGenerator`'s state."""
    return "seed_generator_state" in variable.name


def is_generator_state(variable: AnyVariable) -> bool:
    """Whether the variable is a `tf.random.Generator`'s state, which Keras 2's random layers draw from."""
    return "StateVar" in variable.name and variable.dtype == tf.int64


def is_random(variable: AnyVariable) -> bool:
    return is_seed(variable) or is_generator_state(variable)


class Use(NamedTuple):
    """A variable that a traced function or a trial uses."""

    variable: tf.Variable
    written: bool


def captured(function: Traced) -> list[Use]:
    """The variables that a traced function uses, in the order of first use."""
    graph = function.graph
    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    written = {id(tensor) for index, tensor in enumerate(graph.inputs) if index not in read_only}
    by_handle = {id(variable.handle): variable for variable in graph.variables}
    return [
        Use(by_handle[id(outer)], id(inner) in written) for outer, inner in graph.captures if id(outer) in by_handle
    ]
