"""Taking over the moment at which a step gets the gradients of variables from a tape."""

import functools
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.eager import record

from rerail.aliases import Nest
from rerail.private import variables
from rerail.private.adapters.adapter import Gradients
from rerail.private.patches.replacement import Replacement


def replacements(intercept: Callable[[Gradients], Gradients]) -> Iterator[Replacement]:
    """`tape.gradient` returns what `intercept` makes of the gradients of trainable variables."""
    gradient = tf.GradientTape.gradient

    @functools.wraps(gradient)
    def intercepted(tape: tf.GradientTape, target: Nest, sources: Nest, *positional: object, **named: object) -> Nest:
        result = gradient(tape, target, sources, *positional, **named)
        flat, flat_sources = tf.nest.flatten(result), tf.nest.flatten(sources)
        places = [n for n, it in enumerate(flat_sources) if variables.is_variable(it) and it.trainable]
        for place, changed in zip(places, intercept([flat[place] for place in places]), strict=True):
            flat[place] = changed
        return tf.nest.pack_sequence_as(result, flat)

    yield Replacement(tf.GradientTape, "gradient", intercepted)


def is_recording() -> bool:
    """Whether some tape may differentiate what is computed now, as for a gradient of a gradient."""
    return bool(record.could_possibly_record())
