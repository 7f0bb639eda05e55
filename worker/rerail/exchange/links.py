"""A TCP connection from this rank to each of the others."""

import contextlib
import resource
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from rerail.errors import RerailError
from rerail.exchange.greeting import Greeting
from rerail.exchange.peer_loss import PeerLost

_HEADER = struct.Struct("!IQ")
"""What a message is for, and its length."""
_GREETING_SECONDS, _RETRY_SECONDS = 5.0, 0.005
_OTHER_FILES = 1024
_NOTE = 200

Address = tuple[str, int]


class OutOfStepError(RerailError):
    """Another rank has come to another place in the script."""

    @classmethod
    def between(cls, one: int, other: int) -> Self:
        return cls(
            f"ranks {one} and {other} are not making the same call: every worker must call fit and evaluate in the "
            "same order, with the same model and the same kind of data"
        )


class Links:
    """It listens from the start, and connects when it is first used. One thread at a time may use it.

    Its ends are known by their seats, which count from 0. A note is a message outside the collectives.
    """

    def __init__(
        self, addresses: Sequence[Address] = (), seat: int = 0, secret: str = "", ranks: Sequence[int] = (0,)
    ) -> None:
        """Without arguments, that of a worker alone."""
        self.seat, self.workers, self.ranks, self._addresses = seat, len(addresses) or 1, ranks, addresses
        self.on_note: Callable[[int, bytes], None] = lambda rank, note: None
        self._sockets: dict[int, socket.socket] = {}
        self._headers: dict[int, tuple[int, int]] = {}
        """Those of the messages that a wait for notes has met."""
        self._greeted: socket.socket | None = None
        self._closed = False
        self._sender = ThreadPoolExecutor(1, "rerail-send")
        self._listener: socket.socket | None = None
        if self.workers > 1:
            self._greeting = Greeting(secret, repr(list(addresses)), seat)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, self.workers + _OTHER_FILES)), hard))
            family = socket.AF_INET6 if ":" in addresses[seat][0] else socket.AF_INET
            self._listener = socket.create_server(addresses[seat], family=family, backlog=max(self.workers, 128))

    @classmethod
    def between(cls, peers: Sequence[str], ranks: Sequence[int], rank: int, secret: str, *, port: int = 1) -> Self:
        """Those of `rank` to the other `ranks`, on the `port`-th port after each one's in `peers`."""
        addresses = [peers[other].rpartition(":") for other in ranks]
        places = [(host.strip("[]"), int(first) + port) for host, _, first in addresses]
        return cls(places, ranks.index(rank), secret, ranks)

    @property
    def is_connected(self) -> bool:
        return self._listener is None

    def swap(
        self, purpose: int, sends: Mapping[int, np.ndarray], receives: Mapping[int, np.ndarray | None]
    ) -> dict[int, np.ndarray]:
        """Sends bytes to some seats and receives bytes from some. None stands for a message of any length.

        Each serves the one k places after it while it hears the one k places before, so none waits in a circle.
        """
        with self._in_touch():
            rest = []
            for peer in sorted(sends, key=lambda seat: (seat - self.seat) % self.workers):
                rest += _send_what_fits(self._sockets[peer], purpose, sends[peer])
            sent = self._sender.submit(_send_all, rest) if rest else None
            order = sorted(receives, key=lambda seat: (self.seat - seat) % self.workers)
            received = {peer: self._receive(peer, purpose, receives[peer]) for peer in order}
            if sent:
                sent.result()
            return received

    def send_note(self, peer: int, note: bytes) -> None:
        self.swap(_NOTE, {peer: np.frombuffer(note, "uint8")}, {})

    def has_message(self, peer: int) -> bool:
        with self._in_touch():
            (waiting := select.poll()).register(self._sockets[peer].fileno(), select.POLLIN)
            return peer in self._headers or bool(waiting.poll(0))

    def read_note(self, peer: int) -> bool:
        """Waits for the peer's next message, and gives it to `on_note` if it is a note. Returns whether it is."""
        with self._in_touch():
            return self._take_note(peer)

    def _take_note(self, peer: int) -> bool:
        link = self._sockets[peer]
        if peer not in self._headers:
            self._headers[peer] = _HEADER.unpack(_fill(link, np.empty(_HEADER.size, "uint8")).data)
        if self._headers[peer][0] != _NOTE:
            return False
        self.on_note(self.ranks[peer], _fill(link, np.empty(self._headers.pop(peer)[1], "uint8")).tobytes())
        return True

    @contextlib.contextmanager
    def _in_touch(self) -> Iterator[None]:
        try:
            if self._closed:
                raise ConnectionError("the links are closed")
            if self._listener:
                self._connect(self._listener)
            yield
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError) and not self._closed:
                raise
            self.close()  # which frees the ranks that wait for this one
            raise PeerLost(error) from error

    def close(self) -> None:
        """Any thread may call this, and so free the one that waits in `swap`."""
        self._closed = True
        for each in filter(None, [self._listener, self._greeted, *self._sockets.values()]):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)  # a forked child may hold a copy
            each.close()

    def discard(self) -> None:
        self.close()
        self._sender.shutdown()

    def _receive(self, peer: int, purpose: int, into: np.ndarray | None) -> np.ndarray:
        while self._take_note(peer):
            pass
        link, (given, size) = self._sockets[peer], self._headers.pop(peer)
        if given != purpose or (into is not None and into.size != size):
            raise OutOfStepError.between(*sorted((self.ranks[peer], self.ranks[self.seat])))
        return _fill(link, np.empty(size, "uint8") if into is None else into)

    def _connect(self, listener: socket.socket) -> None:
        """Waits without end for a rank that is late. The controller ends the session if one never comes."""
        for peer in range(self.seat):
            while peer not in self._sockets:
                try:
                    self._greet(socket.create_connection(self._addresses[peer], _GREETING_SECONDS), called=peer)
                except OSError:
                    if self._closed:
                        raise
                    time.sleep(_RETRY_SECONDS)
        listener.settimeout(None)
        while len(self._sockets) < self.workers - 1:
            link, _ = listener.accept()
            with contextlib.suppress(OSError):
                self._greet(link, called=None)
        listener.close()
        self._listener = None

    def _greet(self, link: socket.socket, *, called: int | None) -> None:
        """Keeps the link if a member of this group is at its other end. `called` is None if that end has called."""
        with contextlib.ExitStack() as unwanted:
            self._greeted = unwanted.enter_context(link)
            if self._closed:
                raise ConnectionError("the links are closed")
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if (peer := called) is None:
                missing = set(range(self.seat + 1, self.workers)) - self._sockets.keys()
                peer = self._greeting.answer(link, missing, _GREETING_SECONDS)
            else:
                self._greeting.call(link, peer)
            link.settimeout(None)
            self._sockets[peer] = link
            unwanted.pop_all()


def _send_what_fits(link: socket.socket, purpose: int, data: np.ndarray) -> list[tuple[socket.socket, memoryview]]:
    """Returns the rest."""
    parts = [memoryview(_HEADER.pack(purpose, data.size)), data.data]
    try:
        sent = link.sendmsg(parts, [], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    except BlockingIOError:
        sent = 0
    return [(link, rest) for rest in (parts[0][sent:], parts[1][max(0, sent - _HEADER.size) :]) if rest.nbytes]


def _send_all(parts: list[tuple[socket.socket, memoryview]]) -> None:
    for link, data in parts:
        link.sendall(data, socket.MSG_NOSIGNAL)


def _fill(link: socket.socket, into: np.ndarray) -> np.ndarray:
    """In one call if it can, since each return must wait for Python's lock."""
    rest = into.data
    while rest.nbytes:
        if not (count := link.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionError("it has closed the connection")
        rest = rest[count:]
    return into
