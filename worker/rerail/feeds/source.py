"""What a feed asks of its input. A kind of input gets all of these methods from `Indexed` or from `Streamed`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from rerail.aliases import Nest, NestSpec
from rerail.feeds import rows
from rerail.feeds.position import Position
from rerail.feeds.reader import Reader
from rerail.feeds.traits import Traits


class Source(Traits, ABC):
    """Numbered passes over some data. A pass's batches depend only on `self.seed`, which `open` sets."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._number, self._index, self.seed = -1, 0, reader.seed_of(-1)
        self._first: Nest = None
        """A whole batch that a subclass has read already, because reading has effects on the script's object."""

    def open(self, number: int) -> None:
        """Goes to the start of a pass."""
        self._number, self._index, self.seed = number, 0, self.reader.seed_of(number)

    @abstractmethod
    def read(self) -> rows.Batch | None:
        """This worker's share of the next batch, or None at the end of the pass."""

    @abstractmethod
    def resume(self, position: Position, state: bytes | None) -> Nest:
        """Goes to a position, at which the iterator had `state`.

        Returns the signature of the batch before it, if it read that again.
        """

    def read_on(self, position: Position, count: int) -> Nest:
        """Like `resume`, by replay, for a source that stands `count` batches before the position."""
        batch = None
        for _ in range(count):
            batch = self.read()
        return batch.signature if batch else None

    def example(self) -> rows.Batch | None:
        """A first batch, before any pass is opened. Reading it changes none of the batches that follow."""
        if self._first is not None:
            return self._cut(self._first)
        self.open(0)
        return self.read()

    def spec(self) -> NestSpec:
        """The type of a whole batch, or None if the data is empty."""
        first = self.example()
        return rows.spec_of(first.whole) if first else None

    def make_up_first_pass(self, most: int | None) -> None:
        """Comes before a resume in a later pass, for what the first leaves behind. That had at most so many reads."""

    def note_reached_in_steps(self, reached: Iterable[object]) -> None:
        """Is told what the script's hooks could change between two steps."""

    def end_reads(self) -> None:
        """Comes after the last step of a `fit`, where that is known before the hooks of the epoch's end."""

    def keep_files(self) -> None:
        """Comes before `close`, unless there was an error."""

    def close(self) -> None:
        """Ends the source's threads and processes."""

    def _cut(self, whole: Nest, seat: int | None = None) -> rows.Batch:
        return rows.share(whole, self.reader.portion(seat))
