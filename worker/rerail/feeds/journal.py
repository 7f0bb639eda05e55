"""A PyDataset or a loader may remember all that has been asked of it, so a resume follows a journal of that."""

import copy
from dataclasses import dataclass, field, replace

from rerail.feeds.position import Entry, Position

READ = "read"


@dataclass
class Journal:
    """A run of reads is the entry `[READ, pass, the pass's length, first index, index after the last]`."""

    entries: list[Entry] = field(default_factory=list)
    repeats_reads: bool = False
    """Whether a resume must make the reads of all passes again, because each depends on those before it."""

    def note_read(self, number: int, length: int | None, index: int) -> None:
        last = self.entries[-1] if self.entries else [None]
        if last[:2] != [READ, number] or last[4] != index:
            self.entries.append(last := [READ, number, length, index, index])
        last[4] = index + 1

    def added_to(self, position: Position) -> Position:
        return replace(position, journal=copy.deepcopy(self.entries))

    def restore(self, position: Position) -> None:
        self.entries = copy.deepcopy(position.journal or [])
