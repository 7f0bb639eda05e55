"""What every way of making a step has in common: calling the model's own method, and learning what that uses."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from rerail.aliases import Nest
from rerail.errors import RerailError
from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.group import Group
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch
from rerail.frameworks import adapters, functions, variables
from rerail.frameworks.adapters.adapter import Apply, Gradients
from rerail.frameworks.functions import Traced
from rerail.frameworks.interfaces import Logs, Model, Optimizer
from rerail.frameworks.replacement import Replacement, replaced
from rerail.frameworks.variables import Use
from rerail.step import determinism
from rerail.step import logs as step_logs
from rerail.step.patches import nested_functions, output_losses, random_ops

Method = Literal["train_step", "test_step"]


@dataclass(frozen=True)
class StepResult:
    """A step's logs and its tally of votes, which are the same on every rank."""

    logs: Logs
    tally: Tally


def new_seeds(seed: int) -> keras.random.SeedGenerator:
    """What a step's `tf.random` ops draw from."""
    return keras.random.SeedGenerator(seed, name="tf_random")


class ModelStep:
    """A model's `train_step` or `test_step`, as Keras calls it. Only its `tf.random` ops are made resumable."""

    def __init__(self, model: Model, method: Method, seeds: keras.random.SeedGenerator) -> None:
        self.model, self.method, self.seeds, self.adapter = model, method, seeds, adapters.of(model)
        self.eagerly = bool(model.run_eagerly or tf.config.functions_run_eagerly())
        self.optimizers: list[Optimizer] = []
        """The optimizers that the step has applied gradients with."""
        self.created: list[tf.Variable] = []
        self.log_shapes: dict[str, tf.TensorShape] = {}
        """As far as the latest call has known them."""

    def __call__(self, data: Nest, patches: Iterable[Replacement] = ()) -> tf.Tensor:
        """Calls the model's method, and returns its logs as one vector. `patches` are applied after this step's own."""
        own = [*random_ops.replacements(self.seeds), nested_functions.replacement(), output_losses.replacement()]
        method = getattr(self.model, self.method)
        if self.adapter.uses_autograph and not tf.executing_eagerly():
            method = functools.partial(functions.call_with_autograph, method)
        with (
            replaced([*own, *self.adapter.applying(self._apply)]),
            replaced(patches),
            variables.creating_plain(self.created),
        ):
            logs = method(data)
        if not isinstance(logs, dict):
            raise RerailError(f"{self.method} returned a {type(logs).__name__}: return a dict of metrics")
        values = step_logs.numeric(logs)
        self.log_shapes = {name: value.shape for name, value in values.items()}
        return step_logs.packed(values.values())

    def logs(self, vector: tf.Tensor | np.ndarray) -> Logs:
        return step_logs.unpacked(np.asarray(vector), self.log_shapes)

    def _apply(self, optimizer: Optimizer, gradients: Gradients, apply: Apply) -> object:
        if not any(optimizer is known for known in self.optimizers):
            self.optimizers.append(optimizer)
        return apply(gradients)


class Step(abc.ABC):
    """A way for the group to make a model's step."""

    def __init__(self, own: ModelStep, group: Group, feed: Feed) -> None:
        self.own, self.model, self.group, self.feed = own, own.model, group, feed
        self.traced: Traced | None = None
        """The graph for the usual batch, once it is prepared, unless the step runs eagerly."""
        self.used: list[Use] = []
        """The variables that it uses, once it is prepared."""
        self.compiled = bool(own.model.jit_compile)

    @abc.abstractmethod
    def prepare(self, example: Callable[[], Batch]) -> None:
        """Builds whatever the model and its optimizers have not built yet, and finds what the step uses."""

    def for_batch(self, batch: Batch) -> "Step":
        """The step that makes this batch."""
        return self

    def optimize_ahead(self) -> None:  # noqa: B027 (an eager step has nothing to optimize)
        """Does the part of the first step's work that needs no other rank."""

    @abc.abstractmethod
    def __call__(self, batch: Batch, ballot: Ballot) -> StepResult: ...

    @contextlib.contextmanager
    def _running(self, function: Traced, *, whole: bool = True) -> Iterator[None]:
        """Around a call of a trace, or of its phases if it is not `whole`. Those are each compiled by themselves."""
        kernels = determinism.kernels_for(function, compiled=self.compiled)
        with kernels, self.group.running_step(), functions.few_passes(compiled=self.compiled and whole):
            yield

    def _call(self, function: Traced, *arguments: Nest) -> tf.Tensor:
        with self._running(function):
            return functions.call(function, arguments) if self.feed.source.regular else function(*arguments)

    def _optimize(self, function: Traced, *, within: Traced | None = None) -> None:
        """Has TensorFlow optimize a trace, or a function `within` which it runs."""
        with determinism.kernels_for(function, compiled=self.compiled):
            functions.prepare(within or function, compiled=self.compiled)
