"""Weighting the logged loss of each of a model's outputs by the batch's rows.

Keras 3 gives the static number of rows as the weight. Where a trace leaves that open it is None, and a last batch of
two rows would count as much as a full one.
"""

from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.compile_utils import CompileLoss

from rerail.aliases import Nest
from rerail.frameworks.replacement import Replacement, replaced


def replacement() -> Replacement:
    call, update = CompileLoss.call, keras.metrics.Mean.update_state

    def call_weighted(loss: Any, y_true: Nest, y_pred: Nest, *positional: object, **named: object) -> object:
        def update_weighted(metric: object, *given: object, **options: object) -> object:
            is_open = options.get("sample_weight", 1) is None  # Versions that pass no weight at all are left so.
            if is_open and any(metric is own for own in getattr(loss, "metrics", ())):
                options["sample_weight"] = _rows((y_true, y_pred))
            return update(metric, *given, **options)

        with replaced([Replacement(keras.metrics.Mean, "update_state", update_weighted)]):
            return call(loss, y_true, y_pred, *positional, **named)

    return Replacement(CompileLoss, "call", call_weighted)


def _rows(batch: Nest) -> tf.Tensor | None:
    parts = (part for part in keras.tree.flatten(batch) if tf.is_tensor(part) and part.shape.rank)
    return next((tf.shape(part)[0] for part in parts), None)
