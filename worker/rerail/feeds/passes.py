"""Reading a source pass after pass, and bringing it back to a position."""

import time

import tensorflow as tf

from rerail.aliases import Nest
from rerail.feeds import rows
from rerail.feeds.position import Position
from rerail.feeds.sequences import Sequence
from rerail.feeds.source import Source
from rerail.feeds.streamed import Streamed
from rerail.feeds.tfdata.postponed_dataset import PostponedDataset

_REVISED = "2:"
"""Begins the fingerprints of a source that `has_revised_order`."""


class Passes:
    """Where a source stands. It knows nothing of epochs."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._turns = source if isinstance(source, (Sequence, PostponedDataset)) else None
        """The source, if the ranks may take turns to read it."""
        self._known_changes = source.reader.group.changes
        self._mark = _REVISED if source.has_revised_order else ""
        self.number = self.index = 0
        self.is_open = self._just_resumed = False
        self._last: Nest = None
        """The signature of the last batch."""
        self.replay_seconds = 0.0
        """How long a replay up to here would take, at least."""

    def _open(self) -> None:
        if not self.is_open:
            self._source.open(self.number)
            self.is_open = True

    def read(self, *, is_first: bool, most: int | None) -> rows.Batch | None:
        """The next batch, to be given to `count`, or None at the end of the pass.

        `is_first` begins a run of reads, such as an epoch's. `most` limits what is left of that run.
        """
        self._open()
        if self._turns:
            self._follow_changes(self._turns)
            if is_first or self._just_resumed:
                self._turns.begin_reads(most)
                self._follow_changes(self._turns)
        started = time.monotonic()
        batch = self._source.read()
        self.replay_seconds += self._replay_seconds_since(started)
        return batch

    def count(self, batch: rows.Batch) -> None:
        """Moves the position past the batch that was read last."""
        self.index, self._last, self._just_resumed = self.index + 1, batch.signature, False

    def end_pass(self) -> None:
        if self._source.rewinds:
            self.number, self.index, self.is_open, self._last = self.number + 1, 0, False, None
            if not (self._source.journal and self._source.journal.repeats_reads):
                self.replay_seconds = 0.0

    def _follow_changes(self, turns: Sequence | PostponedDataset) -> None:
        if (changes := self._source.reader.group.changes) != self._known_changes:
            self._known_changes = changes
            turns.regroup()

    def _replay_seconds_since(self, started: float) -> float:
        seconds = time.monotonic() - started
        return self._source.replay_seconds(seconds) if isinstance(self._source, PostponedDataset) else seconds

    def fingerprint(self) -> str | None:
        return None if self._last is None else self._mark + rows.fingerprint(self._last)

    def position(self, batch: int) -> Position:
        source, position = self._source, Position(self.number, self.index, batch, self.fingerprint())
        if isinstance(source, PostponedDataset):
            return source.mark(position)
        return source.journal.added_to(position) if source.journal else position

    def capture(self) -> list[tf.Tensor] | None:
        self._open()
        return self._source.capture() if isinstance(self._source, Streamed) else None

    def resume(self, position: Position, state: bytes | None) -> bool:
        started = time.monotonic()
        last = self._source.resume(position, state)
        self.replay_seconds = self._replay_seconds_since(started)
        self.number, self._last = position.number, None if position.has_journal else last
        self.is_open = bool(position.index) or not self._source.seeds_when_opened
        return self._arrive(position)

    def can_read_on(self, position: Position) -> bool:
        return self.number == position.number and 0 < self.index <= position.index

    def read_on(self, position: Position) -> bool:
        if (last := self._source.read_on(position, position.index - self.index)) is not None:
            self._last = last
        return self._arrive(position)

    def _arrive(self, position: Position) -> bool:
        """Returns whether the last batch is the position's, as far as that is known."""
        self.index, self._just_resumed = position.index, True
        stored = position.fingerprint
        return self._last is None or stored is None or not stored.startswith(self._mark) or stored == self.fingerprint()
