"""Which source reads which kind of `x`."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from rerail.aliases import Input, Nest
from rerail.errors import RerailError
from rerail.feeds import arrays, loaders, rows, sequences
from rerail.feeds.reader import Reader
from rerail.feeds.source import Source
from rerail.feeds.tfdata import sharding
from rerail.feeds.tfdata.datasets import WorkerDataset


class _Context(tf.distribute.InputContext):  # type: ignore[misc]
    """What an input function is given. It asks for the rank only when the script does."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.group.size, 0, reader.group.size)
        self._reader = reader

    @property
    def input_pipeline_id(self) -> int:
        self._reader.note_rank_asked()
        return self._reader.group.rank


def _of_function(function: Callable[[_Context], object], reader: Reader) -> Source:
    dataset = function(_Context(reader))
    if not isinstance(dataset, tf.data.Dataset):
        raise RerailError(f"the input function returned a {type(dataset).__name__}, not a tf.data.Dataset")
    return WorkerDataset(dataset, reader)


def _kind_of(x: Input, *, shuffle: bool = False) -> Callable[..., Source] | None:
    """What makes a source of `x` and a reader, or None if `x` can only be arrays."""
    if isinstance(x, tf.data.Dataset):
        return sharding.source_for
    if sequences.is_sequence(x):
        return functools.partial(sequences.Sequence, shuffle=shuffle)
    if loaders.is_torch(x):
        return loaders.TorchLoader
    if loaders.is_grain(x):
        return loaders.Grain
    if isinstance(x, Iterator):
        return loaders.Generator
    return _of_function if callable(x) else None


def makes_batches(x: Input) -> bool:
    """Whether `x` makes its own batches, labels included."""
    return isinstance(x, tf.distribute.DistributedDataset) or _kind_of(x) is not None


def is_function(x: Input) -> bool:
    """Whether `x` is an input function. Other kinds of input may be callable too."""
    return _kind_of(x) is _of_function


def pack(x: Input, y: Nest, sample_weight: Nest) -> Input:
    if makes_batches(x):
        for name, value in (("y", y), ("sample_weight", sample_weight)):
            if value is not None:
                raise RerailError(f"`{name}` cannot be given beside a {type(x).__name__}: yield it with each batch")
        return sharding.undistributed(x)
    if x is None:
        raise RerailError("there is no data: pass `x`")
    x, y, sample_weight = map(rows.lists_as_arrays, (x, y, sample_weight))
    if sample_weight is not None and tf.nest.is_nested(y) and not tf.nest.is_nested(sample_weight):
        sample_weight = tf.nest.map_structure(lambda _: sample_weight, y)
    return arrays.indexable(keras.utils.pack_x_y_sample_weight(x, y, sample_weight))


def split(data: Any, fraction: float, given: Input) -> tuple[Input, Input]:
    """The training data, and the validation data or None."""
    if given is not None:
        return data, pack(*keras.utils.unpack_x_y_sample_weight(given))
    if not fraction:
        return data, None
    if makes_batches(data):
        raise RerailError(f"validation_split needs arrays, not a {type(data).__name__}: pass validation_data instead")
    return arrays.split(data, fraction)


def source_for(data: Any, reader: Reader, *, batch_size: int | None, steps: int | None, shuffle: bool | str) -> Source:
    data = sharding.undistributed(data)
    if kind := _kind_of(data, shuffle=bool(shuffle)):
        return kind(data, reader)
    default = max(1, math.ceil(rows.count(data) / steps)) if steps else 32
    return arrays.Arrays(data, reader, batch_size=batch_size or default, shuffle=shuffle)
