"""A place in an input."""

from dataclasses import dataclass
from typing import Any

Journal = list[list[Any]]
"""What has been asked of an object of the script's, in order: each entry is a kind and its facts."""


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
    journal: Journal | None = None
