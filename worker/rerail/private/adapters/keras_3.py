"""Keras 3, on its TensorFlow backend."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend, export
from keras.src.backend.common import global_state
from keras.src.legacy.saving import legacy_h5_format
from keras.src.losses import loss as keras_loss
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving import saving_api, saving_lib
from keras.src.trainers.compile_utils import CompileLoss
from keras.src.utils import file_utils, io_utils, rng_utils

from rerail.aliases import AnyVariable, Callback, Layer, Logs, Metric, Model, Nest, Optimizer
from rerail.private import variables
from rerail.private.adapters.adapter import (
    Adapter,
    Gradients,
    InterceptApply,
    InterceptLoss,
    Moments,
    Place,
    PoolMoments,
    existing,
    subclasses_with,
)
from rerail.private.patches.replacement import Replacement


class Keras3(Adapter):
    """The package `keras`."""

    keras = keras
    name = "keras"
    newest_tested = "3.16"
    thread_state = global_state.GLOBAL_STATE_TRACKER

    def is_compiled(self, model: Model) -> bool:
        return bool(model.compiled)

    def _strategy_of(self, model: Model) -> tf.distribute.Strategy | None:
        return model._distribute_strategy

    def unmirror(self, model: Model) -> None:
        optimizers = self.optimizers(model)
        keys = [{optimizer._var_key(v): v for v in optimizer._trainable_variables} for optimizer in optimizers]
        with variables.creating_plain():
            found = [*model.variables, *model.metrics_variables, *(v for o in optimizers for v in o.variables)]
            for variable in [*found, *self._compiled_variables(model, "_compile_metrics")]:
                if (own := variables.local(variable)) is not variable.value:
                    variable._value = tf.Variable(own.read_value(), trainable=own.trainable, name=variable.name)
        with variables.as_one_process():
            for optimizer, old in zip(optimizers, keys, strict=True):
                optimizer._distribution_strategy = tf.distribute.get_strategy()
                tables = optimizer._trainable_variables_indices, getattr(optimizer, "_weight_decay_by_var_key", {})
                for table in tables:
                    entries = {optimizer._var_key(old[key]): value for key, value in table.items()}
                    for key in list(table):
                        del table[key]  # `clear` would bypass TensorFlow's tracking, which then refuses to export
                    table.update(entries)
        for layer in self.layers(model):
            if isinstance(layer, keras.Model):
                layer._distribute_strategy = None

    def variables(self, model: Model) -> list[AnyVariable]:
        return list(model.variables)

    def metric_variables(self, model: Model) -> list[AnyVariable]:
        return list(model.metrics_variables)

    def steps_per_execution(self, model: Model) -> int:
        return int(model.steps_per_execution)

    def step_function(self, method: Callable[[Nest], Logs]) -> Callable[[Nest], Logs]:
        return method

    def ordered(self, logs: Logs) -> Logs:
        return dict(sorted(logs.items()))

    def flatten_logs(self, model: Model, logs: Logs) -> Any:
        return model._flatten_metrics_in_order(logs)

    def progress_bar(self) -> Callback:
        return keras.callbacks.ProgbarLogger()

    def added_losses(self, layer: Layer) -> list[tf.Tensor]:
        losses: list[tf.Tensor] = layer._losses
        return losses

    def script_seed(self) -> int | None:
        """Older versions only hand it on to TensorFlow."""
        seed: int | None = getattr(rng_utils, "get_random_seed", variables.tensorflow_seed)()
        return seed

    @property
    def optimizer_classes(self) -> tuple[type, ...]:
        return (BaseOptimizer,)

    def optimizer_variables(self, optimizer: Optimizer) -> list[AnyVariable]:
        return list(optimizer.variables)

    def learning_rate_variable(self, optimizer: Optimizer) -> AnyVariable | None:
        rate = optimizer._learning_rate
        return rate if isinstance(rate, backend.Variable) else None

    def build_optimizer(self, model: Model) -> None:
        if not model.optimizer.built:
            with keras.name_scope(model.optimizer.name):
                model.optimizer.build(model.trainable_variables)

    def finalize(self, model: Model) -> None:
        if isinstance(model.optimizer, BaseOptimizer) and model.optimizer.built:
            model.optimizer.finalize_variable_values(model.trainable_weights)

    def own_variables(self, metric: Metric) -> list[AnyVariable]:
        return list(metric._variables)

    def applying(self, intercept: InterceptApply) -> Iterator[Replacement]:
        def intercepted(apply: Callable[..., object]) -> Callable[..., object]:
            def hand_over(optimizer: Optimizer, grads: Gradients, trainable_variables: object = None) -> object:
                return intercept(optimizer, list(grads), lambda means: apply(optimizer, means, trainable_variables))

            return hand_over

        for each in subclasses_with("apply", self.optimizer_classes):
            yield Replacement(each, "apply", intercepted(vars(each)["apply"]))

    def reducing(self, intercept: InterceptLoss) -> Iterator[Replacement]:
        reduce = keras_loss.reduce_weighted_values

        def intercepted(
            values: tf.Tensor,
            sample_weight: tf.Tensor | None = None,
            mask: tf.Tensor | None = None,
            reduction: str | None = "sum_over_batch_size",
            dtype: str | None = None,
        ) -> tf.Tensor:
            loss = reduce(values, sample_weight, mask, reduction, dtype)
            if reduction in (None, "none", "sum"):
                return intercept(loss, values, "sum" if reduction == "sum" else "none", None)
            if reduction == "mean_with_sample_weight" and sample_weight is not None:
                return intercept(loss, values, "mean", reduce(tf.ones_like(values), sample_weight, mask, "sum", dtype))
            return intercept(loss, values, "mean", None if mask is None else tf.reduce_sum(tf.cast(mask, loss.dtype)))

        yield Replacement(keras_loss, "reduce_weighted_values", intercepted)
        for owner, name in existing((keras_loss, f"{it}_loss_for_distribution") for it in ("scale", "unscale")):
            yield Replacement(owner, name, lambda value: value)

    def synchronizing(self, moments: PoolMoments) -> Iterator[Replacement]:
        local_moments = keras.layers.BatchNormalization._moments

        def pooled(x: tf.Tensor, axes: Sequence[int], keepdims: bool) -> Moments:
            return moments(x, axes, keepdims, None)

        def masked(layer: Layer, inputs: tf.Tensor, mask: tf.Tensor | None) -> Moments:
            """With a mask, Keras forgets that the layer is synchronized."""
            if mask is None or not layer.synchronized:
                mean, variance = local_moments(layer, inputs, mask)
                return mean, variance
            return moments(inputs, layer._reduction_axes, False, mask)

        ops = getattr(backend, "ops", backend)
        yield Replacement(sys.modules[ops.nn.moments.__module__], "_compute_moments_sync", pooled)
        yield Replacement(keras.layers.BatchNormalization, "_moments", masked)

    def weighting_outputs(self, weights: list[tf.Tensor]) -> Iterable[Replacement]:
        call = CompileLoss.call

        def call_with_rows(loss: CompileLoss, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
            """Keras weights each output's loss by the batch's rows, but only where their number is static."""
            first = tf.nest.flatten(y_pred)[0]
            weights.append(tf.shape(first)[0] if first.shape.rank else weights[0])
            try:
                return call(loss, y_true, y_pred, sample_weight)
            finally:
                weights.pop()

        return [Replacement(CompileLoss, "call", call_with_rows)]

    def mask(self, tensor: tf.Tensor) -> tf.Tensor | None:
        return getattr(backend, "get_keras_mask", super().mask)(tensor)

    def set_mask(self, tensor: tf.Tensor, mask: tf.Tensor) -> None:
        getattr(backend, "set_keras_mask", super().set_mask)(tensor, mask)

    def writers(self) -> list[Place]:
        always = (saving_lib, "save_model"), (saving_lib, "save_weights_only"), (legacy_h5_format, "save_model_to_hdf5")
        exports = [(export, f"export_{it}") for it in ("litert", "onnx", "openvino")]
        return [*always, *existing([*exports, (getattr(keras.saving, "KerasFileEditor", None), "save")])]

    def readers(self) -> list[Place]:
        return [
            (saving_lib, "load_model"),
            (saving_lib, "load_weights_only"),
            (saving_api, "load_weights"),
            (legacy_h5_format, "load_model_from_hdf5"),
        ]

    def overwrite_question(self) -> Place:
        return io_utils, "ask_to_proceed_with_overwrite"

    def extractor(self) -> Place:
        return file_utils, "extract_archive"
