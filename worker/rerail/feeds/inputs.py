"""Which source reads which kind of `x`."""

import math
from collections.abc import Iterator

import keras
import tensorflow as tf

from rerail.aliases import Input, Nest
from rerail.errors import RerailError
from rerail.feeds import arrays, rows
from rerail.feeds.datasets import GlobalDataset, WorkerDataset
from rerail.feeds.python import Generator, Sequence
from rerail.feeds.source import Gather, Place, Source


def is_stream(x: Input) -> bool:
    """Whether `x` makes its own batches, labels included."""
    streams = (tf.data.Dataset, tf.distribute.DistributedDataset, keras.utils.PyDataset, Iterator)
    return isinstance(x, streams) or callable(x)


def pack(x: Input, y: Nest, sample_weight: Nest) -> Input:
    if is_stream(x):
        for name, value in (("y", y), ("sample_weight", sample_weight)):
            if value is not None:
                raise RerailError(f"`{name}` cannot be given beside a {type(x).__name__}: yield it with each batch")
        return x
    if x is None:
        raise RerailError("there is no data: pass `x`")
    if sample_weight is not None and tf.nest.is_nested(y) and not tf.nest.is_nested(sample_weight):
        sample_weight = tf.nest.map_structure(lambda _: sample_weight, y)
    return arrays.indexable(keras.utils.pack_x_y_sample_weight(x, y, sample_weight))


def split(data: Input, fraction: float, given: Input) -> tuple[Input, Input]:
    """The training data, and the validation data or None."""
    if given is not None:
        return data, pack(*keras.utils.unpack_x_y_sample_weight(given))
    if not fraction:
        return data, None
    if is_stream(data):
        raise RerailError(f"validation_split needs arrays, not a {type(data).__name__}: pass validation_data instead")
    return arrays.split(data, fraction)


def source_for(
    data: Input,
    place: Place,
    *,
    gather: Gather,
    batch_size: int | None,
    steps: int | None,
    shuffle: bool | str,
) -> Source:
    if isinstance(data, tf.distribute.DistributedDataset):
        raise RerailError(
            "a distributed dataset's position cannot be saved: pass the Dataset, or the function, that it was made from"
        )
    if isinstance(data, tf.data.Dataset):
        return GlobalDataset(data, place)
    if isinstance(data, keras.utils.PyDataset):
        return Sequence(data, place, shuffle=bool(shuffle))
    if isinstance(data, Iterator):
        return Generator(data, place)
    if callable(data):
        return WorkerDataset(data, place, gather)
    default = max(1, math.ceil(rows.count(data) / steps)) if steps else 32
    return arrays.Arrays(data, place, batch_size=batch_size or default, shuffle=shuffle)
