"""Passing the outcomes of rank 0's dealings to the other ranks."""

import collections
from collections.abc import Callable
from contextlib import AbstractContextManager

from rerail.exchange.group import Group
from rerail.outside.outcomes import NOT_SHARED, Outcome


class Relay:
    """Dealings are matched by their sites, in order. So a rank that makes one more or one less stays in step."""

    def __init__(self, group: Group, ending_on_loss: Callable[[], AbstractContextManager[None]]) -> None:
        self._group, self._notes, self._ending_on_loss = group, group.notes, ending_on_loss
        self._heard = collections.defaultdict[str, list[tuple[str, Outcome]]](list)
        self._gap = 0
        self.is_over = False

    @property
    def is_open(self) -> bool:
        """A newcomer has no links yet. A file that the garbage collector closes may interrupt their use."""
        group = self._group
        return group.size > 1 and not (group.alone or group.channel.busy or self.is_over)

    @property
    def has_lost_rank_zero(self) -> bool:
        return self._group.channel.links.ranks[0] != 0

    def wait_for_others(self) -> None:
        """So that none of them still reads what this rank is about to change."""
        with self._ending_on_loss():
            self._group.mending(self._notes.wait_for_others)

    def tell(self, site: str, subject: str, outcome: Outcome) -> None:
        with self._ending_on_loss():
            self._notes.add([site, subject, outcome])
            self._group.mending(self._notes.send)

    def hear(self, site: str, subject: str) -> Outcome | None:
        """None if rank 0 has not made this dealing, or has made it with another subject."""
        if self._gap != self._group.channel.count:
            self._gap = self._group.channel.count
            self._heard.clear()
        with self._ending_on_loss():
            while not self._heard[site] and (note := self._group.mending(self._notes.hear)):
                self._heard[note[0]].append((note[1], note[2]))
        if not (heard := self._heard[site]):
            return None
        told, outcome = heard.pop(next((place for place, note in enumerate(heard) if note[0] == subject), 0))
        return outcome if told == subject and outcome != NOT_SHARED else None

    def end(self, *, wait: bool) -> None:
        if self.is_open:
            with self._group.waiting():
                self._notes.end(wait=wait)
        self.is_over = True
