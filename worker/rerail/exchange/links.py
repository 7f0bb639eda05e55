"""A TCP connection from this rank to each of the others."""

import contextlib
import resource
import socket
import struct
import time
from collections.abc import Mapping, Sequence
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
    """It listens from the start, and connects in its first `swap`. One thread at a time may use it."""

    def __init__(self, addresses: Sequence[Address], rank: int, secret: str) -> None:
        self.rank, self.workers, self._addresses = rank, len(addresses), addresses
        self._greeting = Greeting(secret, repr(list(addresses)), rank)
        self._sockets: dict[int, socket.socket] = {}
        self._greeted: socket.socket | None = None
        self._closed = False
        self._sender = ThreadPoolExecutor(1, "rerail-send")
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, self.workers + _OTHER_FILES)), hard))
        family = socket.AF_INET6 if ":" in addresses[rank][0] else socket.AF_INET
        self._listener: socket.socket | None = socket.create_server(
            addresses[rank], family=family, backlog=max(self.workers, 128)
        )

    def swap(
        self, purpose: int, sends: Mapping[int, np.ndarray], receives: Mapping[int, np.ndarray | None]
    ) -> dict[int, np.ndarray]:
        """Sends bytes to some ranks and receives bytes from some. None stands for a message of any length.

        Each rank serves the one k places after it while it hears the one k places before, so none waits in a circle.
        """
        try:
            if self._listener:
                self._connect(self._listener)
            rest = []
            for peer in sorted(sends, key=lambda it: (it - self.rank) % self.workers):
                rest += _send_what_fits(self._sockets[peer], purpose, sends[peer])
            sent = self._sender.submit(_send_all, rest) if rest else None
            order = sorted(receives, key=lambda it: (self.rank - it) % self.workers)
            received = {peer: self._receive(peer, purpose, receives[peer]) for peer in order}
            if sent:
                sent.result()
            return received
        except OSError as error:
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
        link = self._sockets[peer]
        given, size = _HEADER.unpack(_fill(link, np.empty(_HEADER.size, "uint8")).data)
        if given != purpose or (into is not None and into.size != size):
            raise OutOfStepError.between(*sorted((peer, self.rank)))
        return _fill(link, np.empty(size, "uint8") if into is None else into)

    def _connect(self, listener: socket.socket) -> None:
        """Waits without end for a rank that is late. The controller ends the session if one never comes."""
        for peer in range(self.rank):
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
                missing = set(range(self.rank + 1, self.workers)) - self._sockets.keys()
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
    return [(link, it) for it in (parts[0][sent:], parts[1][max(0, sent - _HEADER.size) :]) if it.nbytes]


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
