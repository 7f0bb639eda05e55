"""What rank 0 tells the other ranks between two collectives, and how it waits for them there."""

import contextlib
import json

from rerail.aliases import Json, Parsed
from rerail.exchange.channel import Channel
from rerail.exchange.links import Links
from rerail.exchange.peer_loss import PeerLost

_TOLD, _WAITING, _DONE = range(3)


class Notes:
    """Rank 0 does not wait to be heard. Another rank that wants a note waits until it comes, or until rank 0 has
    entered the next collective. So neither side waits for ever if the two go different ways.

    `send`, `wait_for_others` and `hear` can be called again after a loss, as `Group.mending` does.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._gap = 0
        """The count of collectives after which the notes at hand were told."""
        self._told: list[bytes] = []
        self._heard = 0
        self._unread: list[Json] = []
        self._waiting: dict[int, int] = {}
        """For each rank that waits, how many notes it had heard by then."""
        self._done: set[int] = set()
        """The ranks that tell and hear no more."""
        self._channel.links.on_note = self._take

    def follow_links(self, *, tell_again: bool = True) -> None:
        """After the channel has got new links. What was told on the old ones may not have arrived."""
        self._channel.links.on_note = self._take
        self._begin_gap()
        self._waiting.clear()
        for note in self._told if tell_again else ():
            self._send_to_others(note)

    def add(self, note: Json) -> None:
        self._begin_gap()
        self._told.append(self._encoded(_TOLD, len(self._told), note))

    def send(self) -> None:
        """Sends the note that was added last."""
        self._read_what_has_come(self._channel.links)
        self._send_to_others(self._told[-1])

    def wait_for_others(self) -> None:
        """Until each has heard all and waits for more, or is in a collective, or is done."""
        self._begin_gap()
        for seat, rank in self._others(links := self._channel.links):
            while self._waiting.get(rank) != len(self._told) and rank not in self._done and links.read_note(seat):
                pass

    def hear(self) -> Parsed:
        """The next note, or None if no more will come before the next collective."""
        self._begin_gap()
        links = self._channel.links
        while not self._unread and links.ranks[0] == 0 and 0 not in self._done:
            if not links.has_message(0):
                links.send_note(0, self._encoded(_WAITING, self._heard, None))
            if not links.read_note(0):
                break
        return self._unread.pop(0) if self._unread else None

    def end(self, *, wait: bool) -> None:
        """With `wait`, until the others are done too or in a collective, so that closing the links loses no note."""
        links = self._channel.links
        with contextlib.suppress(PeerLost):
            peers = [pair for pair in self._others(links) if 0 in (links.seat, pair[0])]
            for seat, _ in peers if wait or links.is_connected else ():
                links.send_note(seat, self._encoded(_DONE, 0, None))
            for seat, rank in peers if wait else ():
                while rank not in self._done and links.read_note(seat):
                    pass

    def _begin_gap(self) -> None:
        if self._gap != self._channel.count:
            self._gap, self._heard = self._channel.count, 0
            self._told, self._unread, self._waiting = [], [], {}

    def _others(self, links: Links) -> list[tuple[int, int]]:
        return [(seat, rank) for seat, rank in enumerate(links.ranks) if seat != links.seat]

    def _read_what_has_come(self, links: Links) -> None:
        for seat, rank in self._others(links):
            while rank not in self._done and links.has_message(seat) and links.read_note(seat):
                pass

    def _send_to_others(self, note: bytes) -> None:
        for seat, rank in self._others(links := self._channel.links):
            if rank not in self._done:
                links.send_note(seat, note)

    def _encoded(self, kind: int, number: int, note: Json) -> bytes:
        return json.dumps([kind, self._channel.count, number, note]).encode()

    def _take(self, rank: int, encoded: bytes) -> None:
        kind, gap, number, note = json.loads(encoded)
        if kind == _DONE:
            self._done.add(rank)
        elif gap == self._gap and kind == _WAITING:
            self._waiting[rank] = number
        elif gap == self._gap and number == self._heard:
            self._heard += 1
            self._unread.append(note)
