"""Reading a PyDataset's next batches before their steps: each rank every Nth, with the dataset's own workers.

That gives the batches of reading one by one as long as the dataset's attributes stay as they are. They are looked at
before each step and after each round of reads. If they have changed on any rank, what was read ahead is dropped, and
every rank reads every batch for the rest of the epoch. So nothing of this needs to be in a checkpoint.
"""

import contextlib
from collections.abc import Callable, Iterable

from rerail.aliases import Nest
from rerail.errors import RerailError
from rerail.feeds import rows, turns
from rerail.feeds.pools import Pool, Request
from rerail.feeds.reader import Reader
from rerail.objects.attributes import Attributes


class ReadAhead:
    """The shares of batches that have been read early. Every rank must make the same calls."""

    def __init__(
        self, pool: Pool, attributes: Attributes, like: Nest, reader: Reader, remark: Callable[[str], None]
    ) -> None:
        """`like` is any batch. `remark` is told how the reading differs from what the user may expect."""
        self._pool, self._attributes, self._like, self._reader, self._remark = pool, attributes, like, reader, remark
        self._ready: dict[int, rows.Batch | None] = {}
        self._taken, self._given_up = 0, False
        self._stamp: object = None
        self._named: list[int] = []
        self._undo: Callable[[], None] = lambda: None
        self._may_miss_changes = False

    def note_reached_in_steps(self, reached: Iterable[object]) -> None:
        """Large data cannot be looked at before each step, so it counts as changed if a batch's hook could edit it."""
        unstamped = {id(value): value for value in self._attributes.unstamped()}
        self._may_miss_changes = any(id(value) in unstamped for value in reached)

    def begin_epoch(self) -> None:
        self.close()
        self._taken, self._given_up = 0, False

    def close(self) -> None:
        self._ready = {}
        self._pool.close()

    def take(self, indices: range, request: Callable[[int], Request], cut: turns.Cut) -> rows.Batch | None:
        """The share of the first of the epoch's remaining batches, or None if every rank must read that itself.

        All do so with an epoch's first batch, which they compare, and with one whose read has failed, so that all
        raise its error.
        """
        self._taken += 1
        if self._given_up or self._taken == 1:
            return None
        named = self._attributes.stamp_of_named()
        if self._taken == 2:
            self._undo = self._attributes.undoer()
            self._stamp = self._attributes.stamp()
        else:
            changed = (self._attributes.stamp(), named) != (self._stamp, self._named)
            changes, doubts = zip(*self._reader.gather([changed, self._may_miss_changes]), strict=True)
            if any(changes):
                self._give_up("is changed between two steps, or a variable of the script's that it uses is")
            elif any(doubts):
                self._give_up("uses large data that a callback could change between two steps")
        if not self._given_up and indices[0] not in self._ready:
            self._read_round(indices, request, cut)
            named = self._attributes.stamp_of_named()  # reads may count themselves in a global
        self._named = named
        return self._ready.pop(indices[0], None)

    def _read_round(self, indices: range, request: Callable[[int], Request], cut: turns.Cut) -> None:
        reader, pool = self._reader, self._pool
        now = indices[: pool.at_once * reader.group.workers]
        own = [index for index in indices[: pool.ahead * reader.group.workers] if turns.is_own(index, reader)]
        wanted = [index for index in own if index in now]
        batches = pool.read(list(map(request, wanted)), list(map(request, own[len(wanted) :])))
        changed = self._attributes.stamp() != self._stamp
        if changed:
            self._undo()
        lasting = changed and self._attributes.stamp() != self._stamp
        changes, lastings = zip(*self._reader.gather([changed or pool.changed_a_copy, lasting]), strict=True)
        if any(lastings):
            raise RerailError(
                f"reading one of the batches {now[0]} to {now[-1]} of an epoch has changed the PyDataset in a way that "
                "cannot be undone, so the workers would go on with different data: make that change in "
                "`on_epoch_end`, or give the object get_state and set_state"
            )
        if any(changes):
            self._give_up("changes when some of its batches are read")
            return
        made = {}
        for index, batch in zip(wanted, batches, strict=True):
            with contextlib.suppress(Exception):
                made[index] = rows.standard(batch)
        self._ready = turns.hand_round(now, made, cut, self._like, reader)

    def _give_up(self, why: str) -> None:
        self.close()
        self._given_up = True
        self._remark(f"{why}, so for the rest of such an epoch every worker reads all of it in its training thread")
