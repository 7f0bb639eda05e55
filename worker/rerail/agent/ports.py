"""Ports for TensorFlow's server. Each group has its own, so that a peer left over from an old one reaches nobody."""

import socket


class Ports:
    """Holds the port that is offered for the next group, so that nothing else takes it."""

    def __init__(self) -> None:
        self._held = [_hold()]

    @property
    def offered(self) -> int:
        return int(self._held[-1].getsockname()[1])

    def spend(self) -> None:
        """The offered port stays held, for the process that is starting, until the next is spent."""
        for old in self._held[:-1]:
            old.close()
        self._held = [self._held[-1], _hold()]


def _hold() -> socket.socket:
    """Bound but not listening: the kernel gives the port to nobody else, and TensorFlow can still take it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder
