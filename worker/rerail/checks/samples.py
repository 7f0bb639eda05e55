"""The first rows of an input, in the order of training, reduced to what the checks need."""

import hashlib
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rerail.aliases import Leaf, Nest
from rerail.feeds import rows
from rerail.feeds.sequences import Sequence
from rerail.feeds.source import Source

_SECONDS = 8.0
_ROWS = 500_000
_ENDLESS_BATCHES = 20


def dense(leaf: Leaf) -> np.ndarray:
    if isinstance(leaf, tf.RaggedTensor):
        leaf = leaf.to_tensor()
    return np.asarray(tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf)


def row_keys(data: Nest) -> list[str]:
    """A short hash of each row."""
    columns = [leaf.to_list() if isinstance(leaf, tf.RaggedTensor) else dense(leaf) for leaf in rows.leaves(data)]

    # Adding zero turns -0.0 into 0.0, so that the two get one hash.
    columns = [
        column + 0 if isinstance(column, np.ndarray) and column.dtype.kind == "f" else column for column in columns
    ]

    def encode(cell: object) -> bytes:
        if isinstance(cell, (np.ndarray, np.generic)) and cell.dtype.kind not in "OSU":
            return cell.tobytes()
        return repr(np.asarray(cell, object).tolist()).encode()

    return [
        hashlib.blake2b(b"".join(map(encode, row)), digest_size=8).hexdigest() for row in zip(*columns, strict=True)
    ]


@dataclass
class Column:
    """One leaf of the features or the labels."""

    name: str
    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]
    low: float = np.inf
    high: float = -np.inf
    whole: bool = True
    """Whether every value is a whole number."""
    bad_row: int | None = None
    """The first row with NaN or an infinity."""

    def add(self, values: np.ndarray, offset: int) -> None:
        if values.dtype.kind not in "biuf" or not values.size:
            return
        finite = np.isfinite(values)
        if self.bad_row is None and not finite.all():
            self.bad_row = offset + int(np.argwhere(~finite)[0][0])
        if (good := values if finite.all() else values[finite]).size:
            self.low, self.high = min(self.low, float(good.min())), max(self.high, float(good.max()))
            self.whole = self.whole and bool((good == np.floor(good)).all())


@dataclass
class Sample:
    """What was read of one input."""

    name: str
    endless: bool
    first: Nest = None
    """The first batch."""
    complete: bool = False
    keys: list[str] = field(default_factory=list)
    """A hash of each row's features."""
    features: list[Column] = field(default_factory=list)
    labels: list[Column] = field(default_factory=list)
    classes: list[np.ndarray] = field(default_factory=list)
    """For each batch, one number for each row's label, where there is such a thing."""

    @property
    def repeated_share(self) -> float:
        """The share of rows that occur twice or more. It estimates how often an unrelated row equals one of these."""
        return sum(count for count in Counter(self.keys).values() if count > 1) / max(1, len(self.keys))

    def add(self, batch: Nest) -> None:
        x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
        if self.first is None:
            self.first, self.features, self.labels = batch, _columns("features", x), _columns("labels", y)
        for column, leaf in zip((*self.features, *self.labels), rows.leaves((x, y)), strict=True):
            column.add(dense(leaf), len(self.keys))
        if len(self.labels) == 1 and self.labels[0].whole and self.labels[0].dtype.kind in "biuf":
            labels = dense(rows.leaves(y)[0])
            if labels.size == len(labels):
                self.classes.append(labels.ravel())
            elif labels.ndim == 2 and (labels.sum(1) == 1).all():
                self.classes.append(labels.argmax(1))
        self.keys += row_keys([feature for feature in rows.leaves(x) if feature.shape[:1] == (rows.leading(x),)])


def _columns(name: str, data: Nest) -> list[Column]:
    return [Column(path, (None, *leaf.shape[1:]), dense(leaf).dtype) for path, leaf in by_path(name, data).items()]


def by_path(name: str, data: Nest) -> dict[str, Leaf]:
    """The leaves, each under the expression that leads to it from `name`."""
    pairs = zip(tf.__internal__.nest.yield_flat_paths(data), tf.nest.flatten(data), strict=True)
    return {name + "".join(f"[{key!r}]" for key in path): leaf for path, leaf in pairs if leaf is not None}


def _detached(leaf: Leaf) -> Leaf:
    """A generator may fill the same arrays again for each batch."""
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def take(name: str, source: Source, steps: int | None) -> Sample:
    """Samples one epoch, or as much of it as some seconds allow."""
    sample, deadline = Sample(name, source.endless), time.monotonic() + _SECONDS
    limit = (steps if source.length is None else None) or (_ENDLESS_BATCHES if source.endless else None)
    if isinstance(source, Sequence):  # its hooks may shuffle it
        source.begin_call()
        source.begin_epoch()
    source.open(0)
    for count, batch in enumerate(iter(source.read, None), 1):
        sample.add(rows.each(_detached, batch.data))
        if count == limit or len(sample.keys) > _ROWS or time.monotonic() > deadline:
            return sample
    sample.complete = True
    return sample
