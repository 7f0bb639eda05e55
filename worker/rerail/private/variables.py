"""Keeping a model's variables plain, whatever strategy is around them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random import seed_generator
from keras.src.utils import rng_utils
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import resource_variable_ops

from rerail.aliases import AnyVariable, Logs
from rerail.private.functions import Traced


@contextlib.contextmanager
def as_one_process() -> Iterator[None]:
    """Hides the current strategy from the code inside."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def creating_plain(made: list[tf.Variable] | None = None) -> contextlib.AbstractContextManager[None]:
    """A scope whose new variables are ordinary ones, made at once even while a step is being traced.

    Those that are not a metric's are added to `made`.
    """

    def create(_: object, **arguments: Any) -> tf.Variable:
        if tf.is_symbolic_tensor(arguments["initial_value"]):
            arguments["initial_value"] = tf.get_static_value(arguments["initial_value"])
        with tf.init_scope(), as_one_process():
            variable = resource_variable_ops.default_variable_creator_v2(None, **arguments)
        if made is not None and arguments.get("synchronization") != tf.VariableSynchronization.ON_READ:
            made.append(variable)
        return variable

    scope: contextlib.AbstractContextManager[None] = tf.variable_creator_scope(create)
    return scope


def with_keras_globals(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keras keeps its global seed, dtype policy and layer numbers by thread, and a strategy runs a step in its own."""
    home = vars(global_state.GLOBAL_STATE_TRACKER)

    def carried(*arguments: Any) -> Any:
        away = vars(global_state.GLOBAL_STATE_TRACKER)
        away.update(home)
        try:
            return function(*arguments)
        finally:
            home.update(away)

    return carried


def local(variable: AnyVariable) -> tf.Variable:
    """This worker's own `tf.Variable` behind a Keras variable or a mirrored one."""
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable


def layers_of(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Those that the model holds as attributes, and those inside them."""
    found: list[keras.Optimizer] = []
    holders = list(vars(model).values())
    while holders:
        holder = holders.pop(0)
        if isinstance(holder, (list, tuple, dict)):
            holders += holder.values() if isinstance(holder, dict) else holder
        elif isinstance(holder, keras.optimizers.Optimizer) and not any(holder is known for known in found):
            found.append(holder)
            holders += vars(holder).values()
    return found


def unmirror(model: keras.Model) -> None:
    """Makes a model that was built in a strategy's scope an ordinary one."""
    if model._distribute_strategy is None:
        return
    optimizers = optimizers_of(model)
    keys = [{optimizer._var_key(v): v for v in optimizer._trainable_variables} for optimizer in optimizers]
    with creating_plain():
        for variable in [*model.variables, *model.metrics_variables, *(v for it in optimizers for v in it.variables)]:
            if (own := local(variable)) is not variable.value:
                variable._value = tf.Variable(own.read_value(), trainable=own.trainable, name=variable.name)
    with as_one_process():
        for optimizer, old in zip(optimizers, keys, strict=True):
            optimizer._distribution_strategy = tf.distribute.get_strategy()
            for table in (optimizer._trainable_variables_indices, getattr(optimizer, "_weight_decay_by_var_key", {})):
                entries = {optimizer._var_key(old[key]): value for key, value in table.items()}
                for key in list(table):
                    del table[key]  # `clear` would bypass TensorFlow's tracking, which then refuses to export
                table.update(entries)
    for layer in layers_of(model):
        if isinstance(layer, keras.Model):
            layer._distribute_strategy = None


def global_seed() -> keras.Variable:
    """The variable behind `keras.random` calls that are given no seed."""
    return seed_generator.global_seed_generator().state


@contextlib.contextmanager
def op_seeds_preserved() -> Iterator[None]:
    """An unseeded op or shuffle that is made after this gets the same seed, however many were made inside."""
    generator = getattr(context.context(), "_rng", None)
    state = generator and generator.getstate()
    try:
        yield
    finally:
        if generator:
            generator.setstate(state)


def script_seed() -> int | None:
    """What `keras.utils.set_random_seed` was last given."""
    seed: int | None = rng_utils.get_random_seed()
    return seed


def is_seed(variable: AnyVariable) -> bool:
    return "seed_generator_state" in variable.name


def learning_rate_variable(optimizer: keras.Optimizer) -> keras.Variable | None:
    """None under a schedule."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


class Use(NamedTuple):
    """A variable that a traced function uses."""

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


def flatten_logs(model: keras.Model, logs: Logs) -> Any:
    """The list that `evaluate` returns."""
    return model._flatten_metrics_in_order(logs)
