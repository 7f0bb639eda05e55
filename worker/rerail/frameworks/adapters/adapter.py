"""What rerail needs of a Keras, beyond the public names that all of them share."""

import abc
import collections
import contextlib
import random
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from rerail.aliases import NestSpec
from rerail.frameworks import variables
from rerail.frameworks.interfaces import AnyVariable, Callback, Layer, Logs, Model, Optimizer
from rerail.frameworks.replacement import Replacement

Results: TypeAlias = float | np.ndarray | list[float | np.ndarray]
"""What `evaluate` returns: a value for the loss and for each metric, or the only value by itself."""
Gradients: TypeAlias = list[tf.Tensor | None]
Apply: TypeAlias = Callable[[Gradients], object]
InterceptApply: TypeAlias = Callable[[Optimizer, Gradients, Apply], object]
"""Is called with an optimizer, its gradients, and a function that applies gradients as the optimizer would have."""
Place: TypeAlias = tuple[object, str]
"""A function, as its module or class and its name."""

_unmirrored: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()


class Adapter(abc.ABC):
    """One line of Keras."""

    keras: ModuleType
    name: str
    newest_tested: str
    reading_arguments: tuple[str, ...] = ()
    """The arguments of `fit` and `evaluate` that say how a Sequence is read."""
    uses_autograph = False
    """Whether it traces a step with AutoGraph."""
    optimizer_classes: tuple[type[Optimizer], ...]
    extractor: Place
    """The function that `get_file` unpacks an archive with, in the module that has both."""

    @property
    def version(self) -> str:
        return str(self.keras.__version__)

    # A model

    @abc.abstractmethod
    def is_compiled(self, model: Model) -> bool: ...

    def is_mirrored(self, model: Model) -> bool:
        """Whether the model was built or compiled in a strategy's scope, and has not been made plain since."""
        strategies = [getattr(optimizer, "_distribution_strategy", None) for optimizer in self.optimizers(model)]
        return any(map(variables.distributes, [self._strategy_of(model), *strategies]))

    def was_mirrored(self, model: Model) -> bool:
        return _unmirrored.get(id(model)) is model

    def make_plain(self, model: Model) -> None:
        """Makes a mirrored model an ordinary one."""
        _unmirrored[id(model)] = model
        self._unmirror(model)

    def compilation(self, model: Model) -> object:
        """The arguments of the last call of `compile`. It is another object after each call."""
        return getattr(model, "_compile_config", None)

    def counters(self, model: Model) -> dict[str, tf.Variable]:
        """The variables in which Keras's loop counts the calls of `train_step` and `test_step`, by those names."""
        return {}

    @abc.abstractmethod
    def _strategy_of(self, model: Model) -> tf.distribute.Strategy | None: ...

    @abc.abstractmethod
    def _unmirror(self, model: Model) -> None: ...

    @abc.abstractmethod
    def variables(self, model: Model) -> list[AnyVariable]:
        """The model's variables, without those of its metrics and its optimizers."""

    @abc.abstractmethod
    def metric_variables(self, model: Model) -> list[AnyVariable]: ...

    @abc.abstractmethod
    def steps_per_execution(self, model: Model) -> int: ...

    def ordered(self, logs: Logs) -> Logs:
        """The logs in the order in which callbacks get them."""
        return logs

    @abc.abstractmethod
    def flatten_logs(self, model: Model, logs: Logs) -> Results:
        """The list that `evaluate` returns."""

    @abc.abstractmethod
    def progress_bar(self) -> Callback: ...

    def script_seed(self) -> int | None:
        """What `keras.utils.set_random_seed` was last given."""
        return variables.tensorflow_seed()

    def steps(self, given: int | None) -> int | None:
        """What a number of steps in a call of `fit` or `evaluate` means."""
        return given

    def epochs(self, given: int) -> int:
        return given

    def initializer_seeds(self) -> random.Random | None:
        """What unseeded layers take their seeds from, if that is not Python's global generator."""
        return None

    def as_compiled(self, model: Model) -> contextlib.AbstractContextManager[None]:
        """A scope around a `fit`, in which the layers are trainable as this Keras would have them."""
        return contextlib.nullcontext()

    def layers(self, model: Any) -> list[Layer]:
        return list(model._flatten_layers())

    def _compiled_variables(self, model: Model, *holders: str) -> list[Any]:
        """The variables of the metrics that the model was compiled with, which it lists only after its first step."""
        found = [vars(layer).get(name) for layer in self.layers(model) for name in holders]
        held = tf.nest.flatten([list(vars(holder).values()) for holder in found if holder is not None])
        return [
            variable
            for metric in held
            if isinstance(metric, self.keras.metrics.Metric)
            for variable in metric.variables
        ]

    # Its optimizers

    @abc.abstractmethod
    def optimizer_variables(self, optimizer: Optimizer) -> list[AnyVariable]:
        """The optimizer's variables, with its learning rate."""

    @abc.abstractmethod
    def learning_rate_variable(self, optimizer: Optimizer) -> AnyVariable | None:
        """The variable that holds the learning rate, or None under a schedule."""

    def is_built(self, optimizer: Optimizer) -> bool:
        return bool(getattr(optimizer, "built", None) or getattr(optimizer, "_built", None))

    @abc.abstractmethod
    def build_optimizer(self, model: Model) -> None:
        """Builds the model's optimizer, unless it is built."""

    def build_metrics(self, model: Model, batch: NestSpec) -> None:  # noqa: B027 (only a trace builds Keras 2's)
        """Builds the metrics that the model was compiled with, without tracing the step."""

    @abc.abstractmethod
    def finalize(self, model: Model) -> None:
        """Has the optimizer do what it does after the last epoch of a `fit`."""

    @abc.abstractmethod
    def show_step(self, model: Model, traced: object) -> None:
        """Puts the training step's trace, or None, where the `TensorBoard` callback looks for a graph.

        The callback would fail on Keras's own function, which is never traced.
        """

    def undoer(self, optimizer: Optimizer) -> Callable[[], None]:
        """Returns a function that makes the optimizer, and the one inside it, as unbuilt as they are now."""
        holders = filter(None, [optimizer, getattr(optimizer, "inner_optimizer", None)])
        before = [(vars(holder), dict(vars(holder))) for holder in holders]
        grown = [
            (value, len(value)) for _, attributes in before for value in attributes.values() if isinstance(value, list)
        ]
        filled = [
            (value, set(value)) for _, attributes in before for value in attributes.values() if isinstance(value, dict)
        ]

        def undo() -> None:
            for attributes, old in before:
                attributes.clear()
                attributes.update(old)
                if tracker := old.get("_tracker"):
                    tracker.unlock()
            for items, size in grown:
                while len(items) > size:
                    items.pop()
            for table, keys in filled:
                for key in set(table) - keys:
                    del table[key]

        return undo

    def optimizers(self, model: Model) -> list[Optimizer]:
        """The optimizers that the model holds as attributes, and those inside them."""
        found: list[Optimizer] = []
        holders = collections.deque(vars(model).values())
        while holders:
            holder = holders.popleft()
            if isinstance(holder, (list, tuple, dict)):
                holders.extend(holder.values() if isinstance(holder, dict) else holder)
            elif isinstance(holder, self.optimizer_classes) and not any(holder is known for known in found):
                found.append(holder)
                holders.extend(vars(holder).values())
        return found

    @abc.abstractmethod
    def applying(self, intercept: InterceptApply) -> Iterable[Replacement]:
        """Patches by which an optimizer calls `intercept` with its gradients, before any clipping or accumulation."""

    # Files

    @abc.abstractmethod
    def writers(self) -> list[Place]:
        """The functions that every way to save or export a model ends in. Their second argument is the path."""

    @abc.abstractmethod
    def readers(self) -> list[Place]: ...

    @abc.abstractmethod
    def overwrite_question(self) -> Place: ...


def subclasses_with(name: str, bases: Iterable[type]) -> Iterator[type]:
    """Those of these classes and of their subclasses that define `name` themselves."""
    classes = list(bases)
    for kind in classes:
        below: list[type] = kind.__subclasses__()
        classes += [subclass for subclass in below if subclass not in classes]
        if name in vars(kind):
            yield kind


def existing(places: Iterable[Place]) -> list[Place]:
    """The places that exist in the installed version, since some came with a later one."""
    return [(owner, name) for owner, name in places if hasattr(owner, name)]
