"""Where an input stands. Checkpoints store these fields by name."""

from dataclasses import dataclass, replace
from typing import Any

Entry = list[Any]
"""One thing that has been asked of an object of the script's: its kind, and then its facts."""
_RAW = "raw batches"


@dataclass(frozen=True)
class Position:
    """Where a feed stands. A pass is one reading of the data from its start to its end."""

    number: int = 0
    """The pass."""
    index: int = 0
    """Batches read in that pass."""
    batch: int = 0
    """Batches read in the epoch. With `steps_per_epoch`, an epoch and a pass need not begin together."""
    fingerprint: str | None = None
    """The fingerprint of the last batch, by which a replay is checked."""
    journal: list[Entry] | None = None

    @property
    def has_journal(self) -> bool:
        """Whether `journal` is that of a script's object, and not a count of raw batches."""
        return self.journal is not None and self.raw_batches is None

    @property
    def raw_batches(self) -> int | None:
        """How many the pass has used, if a Dataset's maps are postponed. A saved iterator then yields raw batches."""
        return int(self.journal[0][1]) if self.journal and self.journal[0][0] == _RAW else None

    def with_raw_batches(self, count: int | None) -> "Position":
        """The count is the one entry in the journal of such a Dataset."""
        return self if count is None else replace(self, journal=[[_RAW, count]])

    def one_before(self) -> "Position":
        """The position before the last batch was read."""
        return Position(self.number, self.index - 1, self.batch - 1)

    def start_of(self, number: int) -> "Position":
        """The start of a pass over the same input."""
        return Position(number).with_raw_batches(None if self.raw_batches is None else 0)
