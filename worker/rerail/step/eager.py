"""A step that runs as Python code, for `run_eagerly=True`."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from rerail.aliases import Nest, NestSpec
from rerail.exchange.ballot import Ballot
from rerail.exchange.eager import EagerSums
from rerail.feeds import rows
from rerail.feeds.feed import Feed
from rerail.private import undoing, variables
from rerail.private.variables import Use
from rerail.step.step import Step

_PLAIN = (bool, int, float, str)


class EagerStep(Step):
    """It runs in the script's own thread, where a debugger can stop it."""

    changed_attributes: tuple[str, ...] = ()
    """Those of the model's layers that a step has set to another number or text."""

    def prepare(self, feed: Feed) -> None:
        """There is no graph to look at, so a training step is made once in silence, and undone."""
        if self._method == "train_step":
            with self.trial() as self.used:
                self(feed.example(), None, Ballot(), undo_if_no_rows=[])

    @contextlib.contextmanager
    def trial(self) -> Iterator[list[Use]]:
        """Around steps that must leave nothing behind. Afterwards the list has the variables that they used."""
        layers = self._adapter.layers(self.model)
        plain = [(it, name, value) for it in layers for name, value in vars(it).items() if isinstance(value, _PLAIN)]
        plain = [(layer, name, value) for layer, name, value in plain if name != "built" and not name.startswith("_")]
        try:
            with variables.op_seeds_preserved(), undoing.unheard(), undoing.undone() as uses:
                yield uses
        finally:
            changed = [(layer, name, value) for layer, name, value in plain if vars(layer).get(name) is not value]
            for layer, name, value in changed:
                object.__setattr__(layer, name, value)
            self.changed_attributes = tuple(f"{layer.name}.{name}" for layer, name, _ in changed)

    def _run(self, data: Nest, spec: NestSpec, fraction_and_ballot: np.ndarray) -> tf.Tensor:
        return self._run_with(EagerSums(self.group), data, fraction_and_ballot)

    def _run_with(self, sums: EagerSums, data: Nest, fraction_and_ballot: np.ndarray) -> tf.Tensor:
        alone = self.group.workers == 1
        with contextlib.nullcontext() if alone else tf.distribute.ReplicaContext(self.group.strategy, self.group.rank):
            data = rows.each(lambda leaf: leaf if tf.is_tensor(leaf) else tf.constant(leaf), data)
            return self._on_each_rank(data, tf.constant(fraction_and_ballot), sums)
