"""Keeping each trainer's output in the run directory, where it outlives the pod."""

import contextlib
import threading

from rerail.rundir.stores import Store

_LIMIT = 16 << 20


class Log:
    """Collects output in memory. `flush` does the I/O, so that slow storage never holds the agent up."""

    def __init__(self, store: Store, session: str, rank: int) -> None:
        self._store = store
        self._path = f"logs/session-{session}_rank-{rank}.log"
        self._text = bytearray()
        self._flushed = 0
        self._flushing = threading.Lock()

    def add(self, chunk: bytes) -> None:
        if len(self._text) < _LIMIT:
            self._text += chunk
            if len(self._text) >= _LIMIT:
                self._text += b"\nrerail: this log is full; the rest is only in the pod's own log\n"

    def flush(self) -> None:
        with self._flushing, contextlib.suppress(OSError):  # tried again next time; a log is not worth a failed job
            size = len(self._text)
            if size == self._flushed:
                return
            if self._store.local:
                (self._store.local / "logs").mkdir(exist_ok=True)
                with (self._store.local / self._path).open("ab") as file:
                    file.write(self._text[self._flushed : size])
            else:
                self._store.replace(self._path, bytes(self._text[:size]))
            self._flushed = size
