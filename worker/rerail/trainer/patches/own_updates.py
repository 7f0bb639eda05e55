"""Watching a script take gradients by itself, eagerly or in a traced function."""

import functools
import weakref
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

from rerail.aliases import Nest
from rerail.frameworks import variables

Watcher = Callable[[list[tf.Variable]], None]


def watch(wanted: Callable[[], bool], on_gradients: Watcher) -> None:
    """While `wanted`, `on_gradients` gets the variables of each gradient, once for each time that it is computed."""
    gradient, call = tf.GradientTape.gradient, ConcreteFunction._call_flat
    traced = weakref.WeakKeyDictionary[tf.Graph, list[tf.Variable]]()

    @functools.wraps(gradient)
    def watched_gradient(
        tape: tf.GradientTape, target: Nest, sources: Nest, *positional: object, **named: object
    ) -> Nest:
        if wanted() and (found := list(filter(variables.is_variable, tf.nest.flatten(sources)))):
            if tf.executing_eagerly():
                on_gradients(found)
            else:
                traced[_outermost(tf.compat.v1.get_default_graph())] = found
                ConcreteFunction._call_flat = watched_call
        gradients: Nest = gradient(tape, target, sources, *positional, **named)
        return gradients

    @functools.wraps(call)
    def watched_call(function: ConcreteFunction, *positional: object, **named: object) -> object:
        result = call(function, *positional, **named)
        if wanted() and tf.executing_eagerly() and (found := traced.get(function.graph)):
            on_gradients(found)
        return result

    tf.GradientTape.gradient = watched_gradient


def _outermost(graph: tf.Graph) -> tf.Graph:
    while (outer := getattr(graph, "outer_graph", None)) is not None and outer.building_function:
        graph = outer
    return graph
