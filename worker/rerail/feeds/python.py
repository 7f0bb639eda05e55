"""Batches made by Python code: a generator or a `keras.utils.PyDataset`.

That code draws from global random generators of its own, seeded for each batch, so that it gives the same batches on
every rank and in every replay, whatever the callbacks draw in between.
"""

from collections.abc import Callable, Iterator

import keras
import numpy as np

from rerail.aliases import Nest, NestSpec
from rerail.feeds import randomness, rows
from rerail.feeds.source import Place, Source


def _seeded(seed: int, function: Callable[[], Nest]) -> Nest:
    with randomness.preserved():
        randomness.reseed(seed)
        return function()


def _standard(batch: Nest) -> Nest:
    return rows.each(rows.as_array, tuple(batch) if isinstance(batch, list) else batch)


class Generator(Source):
    """It can be read only once, so it has one pass."""

    regular = rewinds = False
    replay_reason = "it is a generator"

    def __init__(self, generator: Iterator[Nest], place: Place) -> None:
        self._generator, self._place = generator, place
        self._made = 0
        self._ahead = self._make()

    def _make(self) -> Nest:
        self._made += 1
        batch = _seeded(self._place.key(self._made), lambda: next(self._generator, None))
        return None if batch is None else _standard(batch)

    def spec(self) -> NestSpec:
        return None if self._ahead is None else rows.spec_of(self._ahead)

    def open(self, number: int) -> None:
        pass

    def read(self) -> rows.Batch | None:
        whole, self._ahead = self._make() if self._ahead is None else self._ahead, None
        return None if whole is None else rows.share(whole, self._place.rank, self._place.workers)

    def pass_by(self, number: int, index: int) -> None:
        self.resume(number, index, None)


class Sequence(Source):
    """A PyDataset. Earlier passes are replayed through its epoch hooks, and batch by batch only if it has to be."""

    regular = False

    def __init__(self, dataset: keras.utils.PyDataset, place: Place, *, shuffle: bool) -> None:
        self._dataset, self._place, self._shuffle = dataset, place, shuffle
        self.size = self.length = dataset.num_batches
        self.endless = self.length is None
        self._number, self._index, self._open = -1, 0, False
        self._order: np.ndarray | None = None
        probes = [self._item(0), self._item(0)] if self.length != 0 else []
        self._spec = rows.spec_of(probes[0]) if probes else None
        if len(set(map(rows.fingerprint, probes))) > 1:
            self.replay_reason = "its PyDataset gives another batch each time that it is asked for the same one"

    def _item(self, index: int) -> Nest:
        item = index if self._order is None else int(self._order[index])
        seed = randomness.derive(self._place.key(self._number), index)
        return _standard(_seeded(seed, lambda: self._dataset[item]))

    def spec(self) -> NestSpec:
        return self._spec

    def open(self, number: int) -> None:
        self.close()
        self._number, self._index, self._open = number, 0, True
        key = self._place.key(number)
        _seeded(key, self._dataset.on_epoch_begin)
        self.length = self._dataset.num_batches
        self._order = np.random.default_rng(key).permutation(self.length) if self._shuffle and self.length else None

    def read(self) -> rows.Batch | None:
        if self.length is not None and self._index >= self.length:
            return None
        self._index += 1
        return rows.share(self._item(self._index - 1), self._place.rank, self._place.workers)

    def resume(self, number: int, index: int, state: bytes | None) -> rows.Batch | None:
        self.pass_by(number, 0)
        if self.replay_reason or not index:
            return super().resume(number, index, state)
        self.open(number)
        self._index = index - 1
        return self.read()

    def pass_by(self, number: int, index: int) -> None:
        if index:
            self.resume(number, index, None)
            return
        for earlier in range(number):
            self.open(earlier)
            while self.replay_reason and self.length and self.read():
                pass

    def close(self) -> None:
        if self._open:
            self._open = False
            _seeded(self._place.key(self._number) + 1, self._dataset.on_epoch_end)
