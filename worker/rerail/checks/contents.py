"""Values that no model should get, and shapes and types that this one cannot take."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from rerail.checks.findings import Finding
from rerail.checks.samples import Column, Sample
from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Model

_UNSCALED = 100
_KNOWN_LOSSES = "sparse", "binary", "categorical", "mean", "huber", "logcosh"
"""How the names of the losses begin whose needs are known."""


def _uses_labels(model: Model) -> bool:
    """Whether the model reads its labels through a built-in loss. A loss of the script's own may be given dummies."""
    built_in = isinstance(model.loss, str) or adapters.is_built_in(model.loss)
    return built_in and all(adapters.is_built_in(getattr(model, method)) for method in ("train_step", "compute_loss"))


def plain_faults(sample: Sample, model: Model | None, *, training: bool) -> Iterator[Finding]:
    for column in (*sample.features, *sample.labels):
        if column.bad_row is not None:
            evidence = (
                f"the {sample.name}'s {column.name} hold NaN or an infinity, first in row {column.bad_row} as read"
            )
            yield Finding("not-finite", evidence, "drop or fill those rows, and look for a division by zero")
    if not training or len(sample.keys) < 8:
        return
    if len(set(sample.keys)) == 1:
        evidence = f"all {len(sample.keys)} rows of the {sample.name} have the same features"
        yield Finding(
            "constant", evidence, "look for a cast to integers after scaling, or a value fixed when `map` was traced"
        )
    for column in sample.labels if model is None or _uses_labels(model) else []:
        if column.low == column.high:
            evidence = f"the {sample.name}'s {column.name} are {column.low:g} in all {len(sample.keys)} rows read"
            yield Finding(
                "constant", evidence, "check how the labels are made, and shuffle data that is sorted by class"
            )


def _fits(shape: tuple[int | None, ...], wanted: tuple[int | None, ...]) -> bool:
    """Whether the shapes agree, given that Keras adds or drops a last axis of one."""
    shape, wanted = (
        (*dims, 1) if len(dims) < len(other) else dims for dims, other in ((shape, wanted), (wanted, shape))
    )
    return len(shape) == len(wanted) and all(
        None in pair or pair[0] == pair[1] for pair in zip(shape, wanted, strict=True)
    )


def feature_faults(sample: Sample, model: Model) -> Iterator[Finding]:
    try:
        inputs = getattr(model, "inputs", None) or []
    except ValueError:  # from a Sequential without an Input, in older versions of Keras 3
        return
    if len(inputs) != 1 or len(sample.features) != 1:
        return
    column, wanted = sample.features[0], inputs[0]
    what = f"the {sample.name}'s features"
    if not _fits(column.shape, tuple(wanted.shape)):
        evidence = f"{what} have the shape {column.shape} and the model takes {wanted.shape}"
        yield Finding("shape", evidence, "batch a Dataset exactly once, and reshape its rows to the model's input")
    dtype = tf.as_dtype(wanted.dtype)
    if (column.dtype.kind == "O") != (dtype == tf.string) or (dtype.is_integer and not column.whole):
        evidence = f"{what} are {'text' if column.dtype.kind == 'O' else column.dtype} and the model takes {dtype.name}"
        yield Finding("type", evidence, "convert them, or give the model's Input their dtype")
    kinds = adapters.of(model).keras.layers
    reshaping = kinds.InputLayer, kinds.Flatten, kinds.Reshape, kinds.Dropout
    layers = [layer for layer in model.layers if not isinstance(layer, reshaping)]
    if not layers or not any(
        layers[0].input is tensor
        for tensor in [wanted, *(layer.output for layer in model.layers if isinstance(layer, reshaping))]
    ):
        return
    span = f"{what} go from {column.low:g} to {column.high:g}"
    if isinstance(layers[0], kinds.Embedding) and (column.low < 0 or column.high >= layers[0].input_dim):
        mend = "raise the Embedding's input_dim, or map unknown ids to one of its rows"
        yield Finding("out-of-range", f"{span} and {layers[0].name} has {layers[0].input_dim} rows", mend)
    normalized = any("Normalization" in type(layer).__name__ for layer in layers[:3])
    if hasattr(layers[0], "kernel") and not normalized and max(-column.low, column.high) > _UNSCALED:
        yield Finding(
            "unscaled", f"{span} and reach {layers[0].name} as they are", "add a Rescaling or Normalization layer"
        )


def label_faults(sample: Sample, model: Model, outputs: list[tf.Tensor]) -> Iterator[Finding]:
    """The labels that do not fit the loss, in a model that Keras's own `train_step` trains with one built-in loss."""
    loss = model.loss if isinstance(model.loss, str) else getattr(model.loss, "__name__", type(model.loss).__name__)
    if _uses_labels(model) and len(outputs) == len(sample.labels) == 1:
        kind = loss.lower().replace("_", "")
        yield from _against_loss(
            f"the {sample.name}'s labels", sample.labels[0], (None, *outputs[0].shape[1:]), kind, model.loss
        )


def _against_loss(
    what: str, labels: Column, output: tuple[int | None, ...], kind: str, loss: object
) -> Iterator[Finding]:
    sparse = kind.startswith("sparse")
    if not (kind.startswith(_KNOWN_LOSSES) or kind in ("mse", "mae", "bce")):
        return
    if labels.dtype.kind == "O" or (sparse and not labels.whole):
        given = "text" if labels.dtype.kind == "O" else "fractions"
        yield Finding(
            "type", f"{what} are {given}, which this loss cannot take", "map each class to a whole number from 0"
        )
    elif not _fits(labels.shape, wanted := output[:-1] if sparse else output):
        mend = "use the sparse loss for class numbers and the plain one for one-hot rows, or reshape the labels"
        yield Finding("shape", f"{what} have the shape {labels.shape} and the loss needs {wanted}", mend)
    elif sparse or "crossentropy" in kind or kind == "bce":
        high = (output[-1] or np.inf) - 1 if sparse else 1
        ignored = loss.get_config().get("ignore_class") if hasattr(loss, "get_config") else None
        if any(
            not 0 <= label <= high and label != ignored for label in (labels.low, labels.high) if np.isfinite(label)
        ):
            evidence = f"{what} go from {labels.low:g} to {labels.high:g} and the loss takes 0 to {high:g}"
            yield Finding(
                "out-of-range", evidence, "number the classes from 0, and give the last layer a unit for each"
            )
