"""What rerail uses of the objects of Keras 3 and Keras 2, which have no base in common.

Code that reaches for a private name, or for that of one version or one subclass, takes the object as `Any`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:  # naming a type must not load TensorFlow
    import numpy as np
    import tensorflow as tf

Log: TypeAlias = "float | np.ndarray"
Logs: TypeAlias = dict[str, Log]
"""Keras's logs, by each metric's name."""


class AnyVariable(Protocol):
    """A `keras.Variable`, a `tf.Variable` or a mirrored one. `variables.local` gives the `tf.Variable` behind it."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tf.TensorShape | tuple[int, ...]: ...
    @property
    def dtype(self) -> tf.DType | str: ...
    @property
    def trainable(self) -> bool: ...
    def assign(self, value: tf.Tensor | np.ndarray, /) -> object: ...
    def numpy(self) -> np.ndarray: ...


class Layer(Protocol):
    """One of a model's layers, or the model itself."""

    built: bool

    @property
    def name(self) -> str: ...
    @property
    def input(self) -> object: ...
    @property
    def output(self) -> object: ...
    def __call__(self, inputs: object, /) -> tf.Tensor: ...


class Metric(Protocol):
    """One of a model's metrics."""

    @property
    def name(self) -> str: ...
    @property
    def variables(self) -> Sequence[AnyVariable]: ...
    def result(self) -> tf.Tensor: ...


class Optimizer(Protocol):
    """Its variables and its building differ between the versions, so the adapter has those."""

    @property
    def iterations(self) -> AnyVariable: ...


class Model(Layer, Protocol):
    """A compiled model. It may lack `history` and `stop_evaluating` until a loop of rerail's has set them."""

    optimizer: Optimizer
    loss: object
    jit_compile: bool
    run_eagerly: bool
    train_function: Callable[..., object] | None
    test_function: Callable[..., object] | None
    history: History
    stop_training: bool
    stop_evaluating: bool

    @property
    def layers(self) -> Sequence[Layer]: ...
    @property
    def metrics(self) -> Sequence[Metric]: ...
    @property
    def weights(self) -> Sequence[AnyVariable]: ...
    @property
    def trainable_variables(self) -> Sequence[AnyVariable]: ...
    def get_weights(self) -> list[np.ndarray]: ...
    def compile(self, *positional: Any, **named: Any) -> None: ...
    def evaluate(self, *positional: Any, **named: Any) -> Any: ...
    def train_on_batch(self, *positional: Any, **named: Any) -> Any: ...
    def train_step(self, data: object, /) -> dict[str, tf.Tensor]: ...
    def make_train_function(self, force: bool = False) -> object: ...
    def make_test_function(self, force: bool = False) -> object: ...
    def reset_metrics(self) -> None: ...
    def get_metrics_result(self) -> Logs: ...
    def save(self, path: str, /) -> None: ...
    def export(self, path: str, /, *, verbose: bool = ...) -> object: ...


class Callback(Protocol):
    """Its hooks are looked up by their names."""

    def set_model(self, model: Model, /) -> None: ...
    def set_params(self, params: dict[str, int | str | None], /) -> None: ...
    def on_epoch_end(self, epoch: int, logs: Logs, /) -> None: ...


class History(Callback, Protocol):
    """What `fit` returns."""

    history: dict[str, list[Log]]
    epoch: list[int]
    params: dict[str, int | str | None]
    model: Model
