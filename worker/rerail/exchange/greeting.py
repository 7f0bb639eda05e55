"""How the two ends of a new link prove to each other that they hold the job's secret, without sending it.

answerer ─► a challenge
caller   ─► its rank, a challenge of its own, and its proof
answerer ─► its proof

A proof is an HMAC of both challenges, both ranks and the group's addresses, so it is of no use on any other link.
"""

import hmac
import secrets
import socket
import struct
import time
from collections.abc import Container

_SIZE = 32
"""Of a challenge, and of a proof."""
_CLAIM = struct.Struct(f"!I{_SIZE}s{_SIZE}s")


class Greeting:
    """One rank's. Its methods raise an `OSError` unless the other end is the member that it claims to be."""

    def __init__(self, secret: str, group: str, rank: int) -> None:
        if not secret:
            raise ValueError("the links of a group need a secret")
        self._secret, self._group, self._rank = secret.encode(), group, rank

    def call(self, link: socket.socket, peer: int) -> None:
        """Waits without end, since a rank answers only once it has come to its first collective."""
        challenges = _receive(link, _SIZE, None) + (own := secrets.token_bytes(_SIZE))
        proof = self._proof("caller", self._rank, peer, challenges)
        link.sendall(_CLAIM.pack(self._rank, own, proof), socket.MSG_NOSIGNAL)
        if not hmac.compare_digest(_receive(link, _SIZE, None), self._proof("answerer", self._rank, peer, challenges)):
            raise ConnectionError("not a member of this group")

    def answer(self, link: socket.socket, expected: Container[int], seconds: float) -> int:
        """Returns the caller's rank. A caller that takes longer than `seconds` is turned away, and may call again."""
        link.sendall(own := secrets.token_bytes(_SIZE), socket.MSG_NOSIGNAL)
        peer, theirs, proof = _CLAIM.unpack(_receive(link, _CLAIM.size, time.monotonic() + seconds))
        if not (hmac.compare_digest(proof, self._proof("caller", peer, self._rank, own + theirs)) and peer in expected):
            raise ConnectionError("not a member of this group")
        link.sendall(self._proof("answerer", peer, self._rank, own + theirs), socket.MSG_NOSIGNAL)
        return int(peer)

    def _proof(self, role: str, caller: int, answerer: int, challenges: bytes) -> bytes:
        return hmac.digest(self._secret, challenges + repr((role, caller, answerer, self._group)).encode(), "sha256")


def _receive(link: socket.socket, size: int, deadline: float | None) -> bytes:
    received = b""
    while len(received) < size:
        link.settimeout(deadline and max(deadline - time.monotonic(), 1e-3))
        if not (more := link.recv(size - len(received))):
            raise ConnectionError("it has closed the connection")
        received += more
    return received
