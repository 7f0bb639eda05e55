"""A callback's `tf.random` ops, eager or in a graph, whose state lies inside kernels, where no checkpoint reaches."""

import threading
from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf

from rerail.frameworks import variables
from rerail.frameworks.replacement import Replacement, replaced
from rerail.objects import randomness
from rerail.step.patches import random_ops


class HookRandom:
    """A draw depends only on the call of the hook that makes it, and on how many that call has made before."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._call: object = None
        self._draws = 0
        self._caller: object = None
        self._replacements = list(map(self._if_eager, random_ops.replacements(cast(Any, self))))

    def call(self, name: object, hook: Callable[..., None], *arguments: object) -> None:
        """`name` tells this call from the run's others, and is the same in every process that makes it."""
        self._call, self._draws, self._caller = name, 0, _caller()
        with replaced(self._replacements):
            hook(*arguments)

    def next(self) -> tf.Tensor:
        """The next draw's seed, as from a `SeedGenerator`."""
        self._draws += 1
        return tf.constant([randomness.derive(self._seed, self._call, self._draws, half) for half in (0, 1)], tf.int64)

    def _if_eager(self, replacement: Replacement) -> Replacement:
        stateful, stateless = getattr(replacement.owner, replacement.name), cast(Any, replacement.value)

        def draw(*arguments: object, **named: object) -> tf.Tensor:
            is_of_the_hook = tf.executing_eagerly() and _caller() == self._caller
            return (stateless if is_of_the_hook else stateful)(*arguments, **named)

        return replacement._replace(value=draw)


def _caller() -> object:
    """It changes with `tf.random.set_seed`, after which a hook draws what that seed gives in any process."""
    return threading.get_ident(), variables.op_seeds()
