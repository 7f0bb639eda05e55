"""Whose code a thread is running, which decides whether its dealings are followed."""

import contextlib
import threading
from collections.abc import Iterator


class Scope(threading.local):
    """Only the main thread's dealings are followed, and only while it runs the script's own code or a callback."""

    is_followed = False
    is_own = False
    """Whether rerail's own code is at work in this thread."""
    alone = False
    """Whether no other rank runs this code, as that of a callback on rank 0."""
    by_rank = False
    """Whether each rank acts for itself in this code."""

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """Around rerail's own work."""
        before, self.is_followed, self.is_own = (self.is_followed, self.is_own), False, True
        try:
            yield
        finally:
            self.is_followed, self.is_own = before

    @contextlib.contextmanager
    def followed(self, *, alone: bool = False, by_rank: bool = False) -> Iterator[None]:
        """Around the script's code."""
        before = self.is_followed, self.is_own, self.alone, self.by_rank
        self.is_followed, self.is_own = True, False
        self.alone, self.by_rank = self.alone or alone, self.by_rank or by_rank
        try:
            yield
        finally:
            self.is_followed, self.is_own, self.alone, self.by_rank = before
