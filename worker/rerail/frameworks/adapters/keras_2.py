"""Keras 2, which is the package `tf_keras`, and `tf.keras` under `TF_USE_LEGACY_KERAS`."""

import contextlib
import math
import random
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.python.distribute import distribute_lib
from tf_keras.src import backend
from tf_keras.src.engine import training, training_utils
from tf_keras.src.mixed_precision.autocast_variable import AutoCastVariable
from tf_keras.src.optimizers.optimizer import _BaseOptimizer
from tf_keras.src.saving import saving_lib
from tf_keras.src.saving.legacy import save as legacy_save
from tf_keras.src.utils import data_utils, io_utils

from rerail.frameworks import variables
from rerail.frameworks.adapters.adapter import Adapter, Gradients, InterceptApply, Place, Results, subclasses_with
from rerail.frameworks.interfaces import AnyVariable, Logs, Model, Optimizer
from rerail.frameworks.replacement import Replacement


class Keras2(Adapter):
    """The package `tf_keras`."""

    keras = tf_keras
    name = "tf_keras"
    newest_tested = "2.22"
    reading_arguments = ("max_queue_size", "workers", "use_multiprocessing")
    uses_autograph = True
    optimizer_classes = _BaseOptimizer, tf_keras.optimizers.legacy.Optimizer
    extractor = data_utils, "_extract_archive"

    def is_compiled(self, model: Any) -> bool:
        return bool(model._is_compiled)

    def _strategy_of(self, model: Any) -> tf.distribute.Strategy | None:
        return model._distribution_strategy

    def _unmirror(self, model: Any) -> None:
        """Layers hold TensorFlow's variables themselves, so each is turned into a plain one in place."""
        layers, optimizers = self.layers(model), self.optimizers(model)
        generators = [getattr(getattr(layer, "_random_generator", None), "_generator", None) for layer in layers]
        holders = [*layers, *optimizers, *filter(None, generators)]
        found = [*model.variables, *self.metric_variables(model), *tf.train.TrackableView(model).descendants()]
        found += self._compiled_variables(model, "compiled_loss", "compiled_metrics")
        found += [state for optimizer in optimizers for state in self.optimizer_variables(optimizer)]
        for variable in (*found, *(value for holder in holders for value in vars(holder).values())):
            if isinstance(variable, AutoCastVariable):
                variable.__class__, variable = AutoCastVariable, variable._variable
            if isinstance(variable, tf.Variable) and isinstance(variable, tf.distribute.DistributedValues):
                _make_plain(variable)
        for holder in holders:
            if "_distribution_strategy" in vars(holder):
                default = distribute_lib._get_default_strategy()
                vars(holder)["_distribution_strategy"] = default if isinstance(holder, _BaseOptimizer) else None
            if isinstance(holder, tf_keras.Model):
                holder.train_function = holder.test_function = holder.predict_function = None

    def variables(self, model: Model) -> list[AnyVariable]:
        metrics = set(map(id, self.metric_variables(model)))
        found = (
            weight
            for layer in cast(list[Any], self.layers(model))
            for weight in (*layer._trainable_weights, *layer._non_trainable_weights)
        )
        weights = model.weights if model.built else found  # a model that only its own step calls is never built
        by_id = {id(weight): weight for weight in weights if isinstance(weight, tf.Variable)}
        return [weight for key, weight in by_id.items() if key not in metrics]

    def metric_variables(self, model: Model) -> list[AnyVariable]:
        return [variable for metric in model.metrics for variable in metric.variables]

    def steps_per_execution(self, model: Any) -> int:
        return int(model._steps_per_execution.numpy())

    def flatten_logs(self, model: Any, logs: Logs) -> Results:
        results: Results = training.flatten_metrics_in_order(logs, model.metrics_names)
        return results

    def progress_bar(self) -> Any:
        return tf_keras.callbacks.ProgbarLogger(count_mode="steps")

    def counters(self, model: Any) -> dict[str, tf.Variable]:
        return {"train_step": model._train_counter, "test_step": model._test_counter}

    def steps(self, given: Any) -> int | None:
        """Rounds a float up, since scripts pass `len(x) / batch_size`. Keras 2 takes -1 for no limit."""
        if isinstance(given, (float, np.floating)) and math.isfinite(given):
            given = math.ceil(given)
        return None if given == -1 else given

    def initializer_seeds(self) -> random.Random | None:
        return getattr(backend._SEED_GENERATOR, "generator", None)

    def as_compiled(self, model: Model) -> contextlib.AbstractContextManager[None]:
        """Keras 2 trains the layers that were trainable at `compile`. A GAN of two compiled models relies on that."""
        scope: contextlib.AbstractContextManager[None] = training_utils.RespectCompiledTrainableState(model)
        return scope

    def optimizer_variables(self, optimizer: Any) -> list[AnyVariable]:
        rate, scale = self.learning_rate_variable(optimizer), getattr(optimizer, "_loss_scale", None)
        found = [optimizer.iterations, *optimizer.variables(), rate, getattr(optimizer, "_current_learning_rate", None)]
        found += getattr(scale, "_weights", {}).values()
        return [variable for variable in found if variable is not None]

    def learning_rate_variable(self, optimizer: Optimizer) -> AnyVariable | None:
        inner: Any = getattr(optimizer, "inner_optimizer", optimizer)
        rate = inner._learning_rate if isinstance(inner, _BaseOptimizer) else inner.learning_rate
        return rate if isinstance(rate, tf.Variable) else None

    def build_optimizer(self, model: Model) -> None:
        if isinstance(inner := getattr(model.optimizer, "inner_optimizer", model.optimizer), _BaseOptimizer):
            with tf.name_scope(inner.name or "optimizer"):
                inner.build(model.trainable_variables)

    def finalize(self, model: Model) -> None:
        inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        if isinstance(model.optimizer, _BaseOptimizer) and getattr(inner, "_built", False):
            model.optimizer.finalize_variable_values(model.trainable_variables)

    def show_step(self, model: Any, traced: object) -> None:
        model.train_tf_function = traced and SimpleNamespace(function_spec=None, _concrete_variable_creation_fn=traced)

    def applying(self, intercept: InterceptApply) -> Iterator[Replacement]:
        def intercepted(apply: Callable[..., object]) -> Callable[..., object]:
            def hand_over(
                optimizer: Optimizer,
                grads_and_vars: Iterable[tuple[tf.Tensor | None, AnyVariable]],
                *positional: object,
                **named: object,
            ) -> object:
                pairs = list(grads_and_vars)

                def apply_these(gradients: Gradients) -> object:
                    changed = [(gradient, variable) for gradient, (_, variable) in zip(gradients, pairs, strict=True)]
                    return apply(optimizer, changed, *positional, **named)

                return intercept(optimizer, [gradient for gradient, _ in pairs], apply_these)

            return hand_over

        for kind in subclasses_with("apply_gradients", self.optimizer_classes):
            yield Replacement(kind, "apply_gradients", intercepted(vars(kind)["apply_gradients"]))

    def writers(self) -> list[Place]:
        return [(saving_lib, "save_model"), (saving_lib, "save_weights_only"), *_legacy("save_model", "save_weights")]

    def readers(self) -> list[Place]:
        return [(saving_lib, "load_model"), (saving_lib, "load_weights_only"), *_legacy("load_model", "load_weights")]

    def overwrite_question(self) -> Place:
        return io_utils, "ask_to_proceed_with_overwrite"


def _legacy(*names: str) -> list[Place]:
    return [(legacy_save, name) for name in names]


def _make_plain(mirrored: tf.Variable) -> None:
    # Or the script could not compile the model in its scope again, as for fine-tuning.
    mirrored.distribute_strategy.extended.variable_created_in_scope = lambda _: True
    own = variables.local(mirrored)
    with variables.creating_plain():
        plain = tf.Variable(
            own.read_value(), own.trainable, name=variables.path(own), constraint=own.constraint, dtype=own.dtype
        )
    plain._unique_id = mirrored._unique_id  # optimizers find their slots by it
    mirrored.__class__, mirrored.__dict__ = type(plain), vars(plain)
