"""Waking the controller's long poll."""

import asyncio
import contextlib


class Changes:
    """Counts the changes of an agent's state that the controller must see at once."""

    def __init__(self) -> None:
        self.revision = 0
        self._next = asyncio.Event()

    def note(self) -> None:
        self.revision += 1
        self._next.set()
        self._next = asyncio.Event()

    async def wait(self, after: int, seconds: float) -> None:
        """Until the revision is not `after`, or the time is up."""
        if after == self.revision:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._next.wait(), seconds)
