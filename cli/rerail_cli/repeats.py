"""Showing once what every rank prints, as a script without rank guards does."""

import re
from collections import Counter, OrderedDict, deque
from collections.abc import Collection

HOLD_SECONDS = 2.0
_REMEMBERED = 100_000
# A log's time of day, and the durations in Keras's progress lines.
_TIMES = re.compile(r"[0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?|[0-9]{1,9}s(?: -)? [0-9]{1,9}[mu]?s/step")


class Repeats:
    """Filters the ranks' output, so that a line is shown as often as the rank that prints it most often.

    Another rank's line is held back for a moment, so that rank 0's copy is the one that shows, in its place.
    """

    def __init__(self) -> None:
        self._counts: OrderedDict[int, Counter[int | None]] = OrderedDict()
        """By a line's hash, how often each rank has printed it. Under None, how often it has been shown."""
        self._held: deque[tuple[float, int, str]] = deque()

    def add(self, rank: int, lines: list[str], now: float) -> list[str]:
        """Returns the lines to show at once."""
        if rank == 0:
            return [line for line in lines if self._is_new(0, line)]
        self._held.extend((now, rank, line) for line in lines)
        return []

    def due(self, now: float) -> list[tuple[int, str]]:
        """The other ranks' lines that rank 0 has not printed in time."""
        found = []
        while self._held and (now - self._held[0][0] >= HOLD_SECONDS or len(self._held) > _REMEMBERED):
            _, rank, line = self._held.popleft()
            if self._is_new(rank, line):
                found.append((rank, line))
        return found

    def keep(self, survivors: Collection[int]) -> None:
        """The other ranks run the script again. All of a new rank 0's lines show, since no other rank prints some."""
        if 0 not in survivors:
            self._counts.clear()
        for counts in self._counts.values():
            for rank in counts.keys() - {None, *survivors}:
                del counts[rank]

    def _is_new(self, rank: int, line: str) -> bool:
        key = hash(_TIMES.sub("", line) if ":" in line or "/step" in line else line)
        if (counts := self._counts.get(key)) is None:
            counts = self._counts[key] = Counter()
            if len(self._counts) > _REMEMBERED:
                self._counts.popitem(last=False)
        counts[rank] += 1
        if new := counts[rank] > counts[None]:
            counts[None] += 1
        return new
