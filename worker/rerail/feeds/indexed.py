"""The contract for input that can make any batch without those before it."""

from abc import abstractmethod

from rerail.aliases import Nest
from rerail.feeds import rows
from rerail.feeds.position import Position
from rerail.feeds.reader import seeded
from rerail.feeds.source import Source
from rerail.objects import randomness


class Indexed(Source):
    """A subclass sets `length` and writes `batch`. A resume then reads nothing."""

    @abstractmethod
    def batch(self, index: int) -> Nest:
        """All rows of one batch of the open pass. They may depend on `self.seed`, and on the global generators."""

    def share(self, index: int) -> rows.Batch:
        """This worker's rows of that batch. Override this to spare each worker the making of the others' rows."""
        return self._cut(self._whole(index))

    def read(self) -> rows.Batch | None:
        return self.share(self._index - 1) if self.advance() else None

    def resume(self, position: Position, state: bytes | None) -> Nest:
        self.open(position.number)
        self._index = position.index
        return None

    def advance(self) -> bool:
        """Counts the next batch as read, unless the pass has ended."""
        if self.length is not None and self._index >= self.length:
            return False
        self._index += 1
        return True

    def _whole(self, index: int) -> Nest:
        return rows.standard(seeded(randomness.derive(self.seed, index), lambda: self.batch(index)))
