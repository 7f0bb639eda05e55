"""Tracing the script's own `tf.function`s as a part of the step that calls them.

A graph of their own could hold no exchange between the ranks, and would keep the patches of whichever trace came first.
"""

import tensorflow as tf
from tensorflow.python.autograph.core import config
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from rerail.frameworks import functions
from rerail.frameworks.replacement import Replacement

_LIBRARIES = ("tensorflow", "keras", "tf_keras")

# AutoGraph, which converts such functions and Keras 2's steps, would go on into the patches that they call.
config.CONVERSION_RULES = (config.DoNotConvert("rerail"), *config.CONVERSION_RULES)


def replacement() -> Replacement:
    """The patch that inlines the script's functions. One with an `input_signature` keeps its graph, since its body
    counts on the arguments being converted."""
    call = Function.__call__

    def call_inline(function: Function, *positional: object, **named: object) -> object:
        body = function.python_function
        own = type(function) is Function and (getattr(body, "__module__", None) or "").split(".")[0] not in _LIBRARIES
        if not own or function.input_signature:  # which is empty, and not None, for one without arguments
            return call(function, *positional, **named)
        if tf.executing_eagerly() or not function._autograph:
            return body(*positional, **named)
        return functions.call_with_autograph(body, *positional, **named)

    return Replacement(Function, "__call__", call_inline)
