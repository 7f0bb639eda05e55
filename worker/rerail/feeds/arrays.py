"""Arrays as input. Each worker gathers only its own rows of a batch."""

import functools
import math

import numpy as np
import tensorflow as tf

from rerail.aliases import Input, Leaf, Nest, NestSpec
from rerail.errors import RerailError
from rerail.feeds import rows
from rerail.feeds.indexed import Indexed
from rerail.feeds.reader import Reader
from rerail.objects import bulk

_MOST_COPIED = 32 << 20
"""Bytes of one array."""


def indexable(data: Input) -> Nest:
    """Converts each leaf without copying it, so that a memory-mapped file stays on disk."""

    def convert(leaf: Leaf) -> rows.Array:
        if isinstance(leaf, tf.SparseTensor):
            return tf.sparse.reorder(leaf)
        if isinstance(leaf, tf.RaggedTensor):
            return leaf
        if hasattr(leaf, "tocsr"):
            return leaf.tocsr()
        if not hasattr(leaf, "__array__"):
            raise RerailError(
                f"cannot train on a {type(leaf).__name__}: pass NumPy arrays, a tf.data.Dataset, "
                "a keras.utils.PyDataset, a generator, a Grain dataset, a torch DataLoader, "
                "or a function from an InputContext to a Dataset"
            )
        array = np.asarray(leaf)
        return array[:, None] if type(leaf).__name__ == "Series" else array

    return rows.each(convert, rows.lists_as_arrays(data))


def split(data: Nest, fraction: float) -> tuple[Nest, Nest]:
    """The last rows are for validation, as in Keras."""
    total = rows.count(data)
    cut = math.floor(total * (1.0 - fraction))
    if not 0 < cut < total:
        raise RerailError(f"validation_split={fraction} of {total} rows leaves nothing for training or for validation")
    return rows.take(data, range(cut)), rows.take(data, range(cut, total))


class Arrays(Indexed):
    """Rows in memory or in a mapped file, in a seeded order."""

    known_by = "arrays"

    def __init__(self, data: Nest, reader: Reader, *, batch_size: int, shuffle: bool | str) -> None:
        super().__init__(reader)
        self.held, self._batch_size, self._shuffle = rows.each(_copied_if_small, data), batch_size, shuffle
        self._uncopied = list(filter(_is_large, rows.leaves(data)))
        self._checksums = list(map(bulk.checksum, self._uncopied))
        self._rows = self.size = rows.count(data)
        self.length = math.ceil(self._rows / batch_size)
        self.regular = not any(isinstance(leaf, tf.RaggedTensor) for leaf in rows.leaves(data))
        if not (self._rows % batch_size or batch_size % reader.group.size):
            self.share_rows = batch_size // reader.group.size
        self._order: np.ndarray | None = None

    def spec(self) -> NestSpec:
        if not self._rows:
            return None
        spec = rows.spec_of(self._gather(np.arange(1)))
        return spec if self._rows % self._batch_size else rows.with_rows(spec, self._batch_size)

    def end_reads(self) -> None:
        if self._index != self.length:
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        """At both ends of a pass."""
        if self._checksums != list(map(bulk.checksum, self._uncopied)):
            raise RerailError(
                "an array of over 32 MB has changed since the call that it was passed to, and Keras would not see "
                "that: pass a copy of it, or a keras.utils.PyDataset if the change is to count"
            )

    def open(self, number: int) -> None:
        self._require_unchanged()
        super().open(number)
        whole = self._shuffle and self._shuffle != "batch"
        self._order = np.random.default_rng(self.seed).permutation(self._rows) if whole else None

    def batch(self, index: int) -> Nest:
        return self._gather(self._indices(index))

    def share(self, index: int) -> rows.Batch:
        if index + 1 == self.length:
            self._require_unchanged()
        indices = self._indices(index)
        portion, total, all_rows = self.reader.portion(), len(indices), functools.partial(self._gather, indices)
        own = portion.rows(total)
        data = self._gather(indices[own.start : own.stop] if own else indices[:1])
        # Ranks that loaded or shuffled their arrays differently would train on some rows twice and on others never.
        whole = self.batch(0) if index == 0 else None
        return rows.Batch(data, len(own), total, whole, units=total, portion=portion, all_rows=all_rows)

    def _indices(self, index: int) -> np.ndarray:
        start = index * self._batch_size
        stop = min(start + self._batch_size, self._rows)
        indices = np.arange(start, stop) if self._order is None else self._order[start:stop]
        return np.random.default_rng([self.seed, start]).permutation(indices) if self._shuffle == "batch" else indices

    def _gather(self, indices: np.ndarray) -> Nest:
        def pick(leaf: rows.Array) -> rows.Array:
            if isinstance(leaf, tf.SparseTensor):
                return rows.as_array(_sparse_rows(leaf, indices))
            return rows.as_array(tf.gather(leaf, indices) if isinstance(leaf, tf.RaggedTensor) else leaf[indices])

        return rows.each(pick, self.held)


def _is_large(leaf: rows.Array) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.nbytes > _MOST_COPIED


def _copied_if_small(leaf: rows.Array) -> rows.Array:
    """Keras reads a copy, which a callback's edits do not reach."""
    return leaf.copy() if isinstance(leaf, np.ndarray) and not _is_large(leaf) else leaf


def _sparse_rows(tensor: tf.SparseTensor, indices: np.ndarray) -> tf.SparseTensor:
    """`tf.gather`, for a tensor whose entries are in order."""
    coordinates = np.asarray(tensor.indices)
    starts, stops = (np.searchsorted(coordinates[:, 0], indices, side) for side in ("left", "right"))
    entries = np.concatenate(list(map(np.arange, starts, stops)))
    chosen = coordinates[entries]
    chosen[:, 0] = np.repeat(np.arange(len(indices)), stops - starts)
    return tf.SparseTensor(chosen, tf.gather(tensor.values, entries), [len(indices), *tensor.shape[1:]])
