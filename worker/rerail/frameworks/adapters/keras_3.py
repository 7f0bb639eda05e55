"""Keras 3, on its TensorFlow backend."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src import backend, export
from keras.src.legacy.saving import legacy_h5_format
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.saving import saving_api, saving_lib
from keras.src.utils import file_utils, io_utils, rng_utils

from rerail.aliases import NestSpec
from rerail.frameworks import variables
from rerail.frameworks.adapters.adapter import (
    Adapter,
    Gradients,
    InterceptApply,
    Place,
    Results,
    existing,
    subclasses_with,
)
from rerail.frameworks.interfaces import AnyVariable, Logs, Optimizer
from rerail.frameworks.replacement import Replacement


class Keras3(Adapter):
    """The package `keras`."""

    keras = keras
    name = "keras"
    newest_tested = "3.16"
    optimizer_classes = (BaseOptimizer,)
    extractor = file_utils, "extract_archive"

    def is_compiled(self, model: Any) -> bool:
        return bool(model.compiled)

    def show_step(self, model: Any, traced: object) -> None:
        model.train_function._concrete_stateful_fn = traced

    def _strategy_of(self, model: Any) -> tf.distribute.Strategy | None:
        return model._distribute_strategy

    def _unmirror(self, model: Any) -> None:
        optimizers: list[Any] = self.optimizers(model)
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

    def variables(self, model: Any) -> list[AnyVariable]:
        return list(model.variables)

    def metric_variables(self, model: Any) -> list[AnyVariable]:
        return list(model.metrics_variables)

    def steps_per_execution(self, model: Any) -> int:
        return int(model.steps_per_execution)

    def ordered(self, logs: Logs) -> Logs:
        return dict(sorted(logs.items()))

    def flatten_logs(self, model: Any, logs: Logs) -> Results:
        results: Results = model._flatten_metrics_in_order(logs)
        return results

    def progress_bar(self) -> Any:
        return keras.callbacks.ProgbarLogger()

    def steps(self, given: int | None) -> int | None:
        most: int | None = getattr(keras.config, "max_steps_per_epoch", lambda: None)()
        return min(given or most, most) if most else given

    def epochs(self, given: int) -> int:
        return min(given, getattr(keras.config, "max_epochs", lambda: None)() or given)

    def script_seed(self) -> int | None:
        """Older versions of Keras 3 do not keep the seed, so there it is read from TensorFlow."""
        seed: int | None = getattr(rng_utils, "get_random_seed", variables.tensorflow_seed)()
        return seed

    def optimizer_variables(self, optimizer: Any) -> list[AnyVariable]:
        return list(optimizer.variables)

    def learning_rate_variable(self, optimizer: Any) -> AnyVariable | None:
        rate = optimizer._learning_rate
        return rate if isinstance(rate, backend.Variable) else None

    def build_optimizer(self, model: Any) -> None:
        if not model.optimizer.built:
            with keras.name_scope(model.optimizer.name):
                model.optimizer.build(model.trainable_variables)

    def build_metrics(self, model: Any, batch: NestSpec) -> None:
        model._symbolic_build(data_batch=batch)

    def finalize(self, model: Any) -> None:
        if isinstance(model.optimizer, BaseOptimizer) and model.optimizer.built:
            model.optimizer.finalize_variable_values(model.trainable_weights)

    def applying(self, intercept: InterceptApply) -> Iterator[Replacement]:
        def intercepted(apply: Callable[..., object]) -> Callable[..., object]:
            def hand_over(optimizer: Optimizer, grads: Gradients, trainable_variables: object = None) -> object:
                return intercept(optimizer, list(grads), lambda these: apply(optimizer, these, trainable_variables))

            return hand_over

        for kind in subclasses_with("apply", self.optimizer_classes):
            yield Replacement(kind, "apply", intercepted(vars(kind)["apply"]))

    def writers(self) -> list[Place]:
        always = (saving_lib, "save_model"), (saving_lib, "save_weights_only"), (legacy_h5_format, "save_model_to_hdf5")
        exports = [(export, f"export_{form}") for form in ("litert", "onnx", "openvino")]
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
