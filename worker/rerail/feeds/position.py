"""A place in an input."""

from dataclasses import dataclass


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
    """Of the last batch, to check a replay by."""
