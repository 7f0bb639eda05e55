"""Epochs, cut from a source's passes as Keras cuts them."""

import dataclasses

import tensorflow as tf

from rerail.aliases import Nest, NestSpec
from rerail.errors import RerailError
from rerail.feeds import rows
from rerail.feeds.position import Position
from rerail.feeds.source import Gather, Source


class Feed:
    """One input of a stage, as this rank's batches, epoch by epoch."""

    def __init__(
        self,
        source: Source,
        *,
        name: str,
        steps: int | None,
        gather: Gather,
        class_weight: dict[int, float] | None = None,
    ) -> None:
        self.source, self._name, self._limit, self._gather, self._class_weight = (
            source,
            name,
            steps,
            gather,
            class_weight,
        )
        self.steps = steps or source.length
        """Batches in an epoch, once that is known."""
        self.batch = 0
        self._number = self._index = 0
        self._opened = False
        self._last: Nest = None
        self._spec = source.spec()
        if self._spec is None:
            raise self._empty()
        if class_weight is not None:
            self._spec = self._weighted_spec()

    @property
    def own_shapes(self) -> bool:
        """Whether the rows of one batch can differ in shape between the ranks."""
        return not (self.source.regular or self.source.same_on_all_ranks)

    @property
    def resizable(self) -> bool:
        """Whether another number of workers could go on from here with the same rows."""
        return self.source.same_on_all_ranks or not self.batch

    def _empty(self) -> RerailError:
        return RerailError(f"the {self._name} is empty: check its files, its filters, and any `drop_remainder=True`")

    def _weighted_spec(self) -> NestSpec:
        zeros = rows.each(lambda leaf: tf.zeros([size or 1 for size in leaf.shape]), self._spec)
        weights = rows.spec_of(rows.with_class_weights(zeros, {})[2])
        return (*self._spec[:2], weights)

    def spec(self, batch: rows.Batch | None = None) -> NestSpec:
        """The type to trace a step for. It depends on the batch alone, or a resumed run could use another trace."""
        if batch is None or self.source.regular:
            return self._spec
        return tf.nest.map_structure(
            lambda usual, own: usual and (usual.most_specific_common_supertype([own]) or own),
            self._spec,
            rows.spec_of(batch.data),
            check_types=False,
        )

    def _open(self) -> None:
        if not self._opened:
            self.source.open(self._number)
            self._opened = True

    def rewind(self) -> None:
        """Makes the next batch the first of an epoch, and of a pass."""
        self.batch = 0
        if self._index:
            self._end_pass()

    def _end_pass(self) -> None:
        if self.source.rewinds:
            self._number, self._index, self._opened, self._last = self._number + 1, 0, False, None

    def next(self) -> rows.Batch | None:
        """None at the end of the epoch. The call after that begins the next one."""
        if self.batch == self._limit:
            if self._index == self.source.length:
                self._end_pass()
            self.batch = 0
            return None
        self._open()
        batch = self.source.read()
        if batch is None:
            if self._index == 0:
                raise self._empty()
            self._end_pass()
            if self.batch == 0 and self.source.rewinds:
                return self.next()  # the last epoch took exactly what there was
            self.steps, self.batch = self._limit or self.batch, 0
            return None
        if self.source.same_on_all_ranks and batch.whole is not None and self.batch == 0:
            self._compare(batch)
        self._index, self.batch, self._last = self._index + 1, self.batch + 1, batch.whole
        if self._class_weight is not None:
            return dataclasses.replace(batch, data=rows.with_class_weights(batch.data, self._class_weight))
        return batch

    def _compare(self, batch: rows.Batch) -> None:
        seen = self._gather([rows.fingerprint(batch.whole), self.source.size])
        if odd := [rank for rank, other in enumerate(seen) if other != seen[0]]:
            raise RerailError(
                f"ranks 0 and {odd[0]} see different batches of the {self._name}, so rows would be missed or doubled: "
                "give every random generator in it the same seed on all ranks, "
                "or pass a function from an InputContext to each worker's own Dataset"
            )

    def position(self) -> Position:
        return Position(
            self._number, self._index, self.batch, None if self._last is None else rows.fingerprint(self._last)
        )

    def capture(self) -> list[tf.Tensor] | None:
        """The iterator's state, if it has one that can be saved."""
        self._open()
        return self.source.capture()

    def resume(self, position: Position, state: bytes | None) -> bool:
        """Returns False if a replay came to another batch than the one that was trained on."""
        last = self.source.resume(position.number, position.index, state)
        self._number, self._index, self.batch, self._opened = position.number, position.index, position.batch, True
        if self.source.draws_in_background and not position.index:
            self._opened = False  # opening seeds the global generators, so it must come when it would have
        self._last = None if last is None else last.whole
        return self._last is None or position.fingerprint in (None, rows.fingerprint(self._last))
