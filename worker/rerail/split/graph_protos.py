"""The protocol buffers that describe a function, and calling a function that exists only as one of them."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf
from tensorflow.core.framework import function_pb2, op_def_pb2
from tensorflow.core.function.polymorphism import function_type
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import function_def_to_graph, op_def_registry

AttrValue: TypeAlias = tf.compat.v1.AttrValue
FunctionDef: TypeAlias = function_pb2.FunctionDef
OpDef: TypeAlias = op_def_pb2.OpDef
Registered: TypeAlias = atomic_function.AtomicFunction
"""A function that TensorFlow's runtime knows by its name, for as long as this object lives."""

MUST_COMPILE = "_XlaMustCompile"


@functools.cache
def op_def(op: str) -> OpDef | None:
    """The op's definition. None where `op` is the name of a function, which older graphs call as if it were an op."""
    return op_def_registry.get(op)


def callees(op: tf.Operation) -> dict[str, Registered]:
    """The functions that the op calls, by their names, less any that only TensorFlow's runtime knows."""
    if (attrs := _function_attrs(op.type)) is None:
        names = [op.type]
    else:
        values = [op.node_def.attr[attr] for attr in attrs]
        names = [function.name for value in values for function in (value.func, *value.list.func) if function.name]
    return {name: function for name in names if (function := _find(op.graph, name))}


@functools.cache
def _function_attrs(op: str) -> list[str] | None:
    definition = op_def(op)
    return definition and [attr.name for attr in definition.attr if "func" in attr.type]


def _find(graph: tf.Graph | None, name: str) -> Registered | None:
    while graph is not None:
        if function := graph._get_function(name):
            return function
        graph = getattr(graph, "outer_graph", None)
    return None


def graph_of(function: Registered) -> tf.Graph:
    """The function's graph. One that `Defun` has made, as in TensorFlow's CTC loss, keeps none, so it is rebuilt."""
    if hasattr(function, "graph"):
        return function.graph
    with tf.Graph().as_default() as library:
        function.add_to_graph(library)
        return function_def_to_graph.function_def_to_graph(function.definition)


def register(definition: FunctionDef, callees: Sequence[Registered]) -> Registered:
    runtime = context.context()
    runtime.add_function_def(definition)
    return atomic_function.AtomicFunction(
        definition.signature.name, runtime, function_type.FunctionType([]), children=list(callees)
    )


def call(function: Registered, arguments: list[tf.Tensor], results: int) -> Sequence[tf.Tensor]:
    """Calls the function eagerly. TensorFlow's own way would first spend seconds on a Python object for each op."""
    return context.context().call_function(function.name, arguments, results) or ()


def add_origin(error: tf.errors.OpError, names: Sequence[str], traced: tf.types.experimental.ConcreteFunction) -> None:
    """Puts the frames that made these ops of a trace into the error's message, as a call of the trace itself would."""
    function = traced._inference_function
    interpolation = atomic_function.InterpolateRuntimeError(function)
    error._message = interpolation.interpolate(error.message, names, function.graph_debug_info)


def stays_whole(function: FunctionDef) -> bool:
    """Whether it is marked as one that is not to be copied into its callers."""
    return "_noinline" in function.attr and bool(function.attr["_noinline"].b)


def must_compile(function: FunctionDef) -> bool:
    """Whether it was traced with `jit_compile`."""
    return MUST_COMPILE in function.attr and bool(function.attr[MUST_COMPILE].b)
