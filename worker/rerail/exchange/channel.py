"""A rank's way through the group's collectives, which goes on over new links after the loss of another rank."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from rerail.exchange import collectives, membership, parcels
from rerail.exchange.links import Links

Results = list[np.ndarray]


class Regrouped(Exception):
    """The group has other members than a collective was prepared for. All of them get this at the same collective."""


class Channel:
    """No rank completes a collective before all have entered it. So survivors are at most one collective apart, and
    one that is behind takes the results of that one from another. The members change before the next."""

    def __init__(self, links: Links) -> None:
        self.links = links
        self.count = 0
        """The collectives that this rank has completed."""
        self.busy = False
        self._last: Results = []
        self._given: Results | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    @property
    def has_caught_up(self) -> bool:
        """Whether another survivor has given this one the results of the collective that has just failed."""
        return self._given is not None

    def run(self, collective: Callable[[Links], Results], *, keep: bool) -> Results:
        """With `keep`, the results stay at hand for a survivor that turns out to be behind."""
        results = collective(self.links) if self._given is None else self._given
        self.count, self._last, self._given = self.count + 1, results if keep else [], None
        return results

    def relink(self, links: Links, count: int | None = None) -> None:
        """A newcomer gives the others' `count`."""
        self.links.discard()
        self.links, self.count = links, self.count if count is None else count

    def catch_up(self) -> None:
        """Every survivor calls this first on its new links. Raises `ApartError` if they cannot be brought level."""
        links = self.links
        counts = [parcels.unpack(count) for count in collectives.gather(links, parcels.pack(self.count))]
        furthest, behind = membership.catching_up(counts)
        for seat in behind if links.seat == furthest else ():
            parcels.send(links, seat, self._last)
        if links.seat in behind:
            self._given = parcels.receive(links, furthest)
