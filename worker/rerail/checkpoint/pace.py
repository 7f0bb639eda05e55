"""When rank 0's clock calls for a checkpoint, and what follows from how long they take. No I/O."""

import math
import re

from rerail.protocol import EVERY_PATTERN

_SLOWDOWN = 0.02
_STORE_SHARE = 0.2
_SHORTEST_SECONDS = 0.5
_SET_UP_SECONDS = 0.1
_UNITS = {"s": 1, "m": 60, "h": 3600}


class Pace:
    """The `every` setting: a count of steps, a time, or as often as the measured cost and the storage allow."""

    def __init__(self, every: str, now: float) -> None:
        match = re.fullmatch(EVERY_PATTERN, every)
        assert match
        self.steps = int(match[1]) if match[2] == "steps" else None
        self._seconds = int(match[1]) * _UNITS[match[2]] if match[2] in _UNITS else None
        self._last = now
        self._cost: float | None = None
        self._store_seconds = (0.0, 0.0)
        self._has_advised = False

    def due_by_clock(self, now: float) -> bool:
        """Rank 0 decides this, and tells the others."""
        auto = max(_SHORTEST_SECONDS, (self._cost or 0) / _SLOWDOWN, min(self._store_seconds) / _STORE_SHARE)
        return self.steps is None and now - self._last >= (self._seconds or auto)

    def note_start(self, now: float) -> None:
        self._last = now

    def note_store_time(self, seconds: float) -> None:
        """How long one checkpoint kept the storage busy. The shorter of the last two counts, so an outage does not."""
        self._store_seconds = (self._store_seconds[1], seconds)

    def note_cost(self, seconds: float) -> None:
        """What one checkpoint took from training. The estimate follows a fall at once and a rise by halves.

        A session's first includes setting TensorFlow's ops up.
        """
        self._cost = (
            min(seconds, (self._cost + seconds) / 2) if self._cost else max(seconds - _SET_UP_SECONDS, seconds / 4)
        )

    def advise_on_grace(self, seconds: float, grace: float) -> str | None:
        """Once, if a checkpoint took longer than the half of its grace period that a deleted pod keeps for its last."""
        if seconds <= grace / 2 or self._has_advised:
            return None
        self._has_advised = True
        return (
            f"a checkpoint took {seconds:.1f} s and a deleted pod has {grace:g} s, so an eviction may lose steps: "
            f"set the template's terminationGracePeriodSeconds to {math.ceil(3 * seconds) + 5} or more"
        )
