"""The contract for input that gives its batches only in order."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from rerail.aliases import Nest
from rerail.feeds import rows
from rerail.feeds.position import Position
from rerail.feeds.reader import Result, seeded
from rerail.feeds.source import Source
from rerail.feeds.tfdata import iterators
from rerail.objects import randomness

STATE_LIMIT = 256 << 20
"""An iterator with more bytes of state than this resumes by replay."""


class Streamed(Source):
    """A subclass writes `batches`, and a resume replays.

    If its iterators have `get_state` and `set_state` for plain data, it sets `replay_reason` to None instead.
    """

    replay_reason: str | None = "it can only be read from its start"
    _iterator: Any = None

    @abstractmethod
    def batches(self) -> Iterator[Nest]:
        """The whole batches of the open pass. They may depend on `self.seed`, and on the global generators."""

    def open(self, number: int) -> None:
        super().open(number)
        self._iterator = None

    def read(self) -> rows.Batch | None:
        whole = self.next_whole()
        self._index += 1
        return None if whole is None else self._cut(whole)

    def resume(self, position: Position, state: bytes | None) -> Nest:
        if self.seeds_when_opened and not position.index:
            return None
        self.open(position.number)
        if position.raw_batches is None and self._try_to_restore(state):
            self._index = position.index
            return None
        return self.read_on(position, position.index)

    def limit_state(self, size: int) -> bool:
        """Turns to replays if a captured state of so many bytes is too large. Returns whether it has done so now."""
        if size <= STATE_LIMIT or self.replay_reason:
            return False
        self.replay_reason = f"its state takes {size >> 20} MB"
        return True

    def capture(self) -> list[tf.Tensor] | None:
        """The state of the pass's iterator, if it can be saved."""
        if self._iterator is None or self.replay_reason:
            return None
        try:
            state = self._iterator.get_state()
            text = json.dumps({"bytes": state.decode()} if isinstance(state, bytes) else {"state": state})
        except (TypeError, ValueError, NotImplementedError):
            self.replay_reason = "the state of its iterator is no plain data"
            return None
        return [tf.constant(text)]

    def _try_to_restore(self, state: bytes | None) -> bool:
        """If the state does not fit, the source is left at the start of its pass."""
        if state is None or self.replay_reason:
            return False
        try:
            self._restore(state)
        except (tf.errors.OpError, ValueError, KeyError, TypeError):  # the pipeline was edited
            self.open(self._number)
            return False
        return True

    def _restore(self, state: bytes) -> None:
        saved = json.loads(iterators.first_text(state))
        self._iterator = self.call_seeded(-1, self.batches)
        self._iterator.set_state(saved["bytes"].encode() if "bytes" in saved else saved["state"])

    def call_seeded(self, index: int, function: Callable[[], Result]) -> Result:
        return seeded(randomness.derive(self.seed, index), function)

    def next_whole(self) -> Nest:
        """The next batch, or None. The iterator is made only now, once a resume has restored the data's attributes."""
        if self._iterator is None:
            self._iterator = self.call_seeded(-1, self.batches)
            for index in range(self._index):
                self.call_seeded(index, lambda: next(self._iterator, None))
        batch = self.call_seeded(self._index, lambda: next(self._iterator, None))
        return None if batch is None else rows.standard(batch)
