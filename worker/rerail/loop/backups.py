"""Taking a stage's backups, from which a lost rank can be healed."""

import contextlib
import time
from collections.abc import Iterator

import tensorflow as tf

from rerail.exchange.ballot import Tally
from rerail.exchange.group import Group
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Shards
from rerail.healing import free_memory
from rerail.healing.backup import Backup
from rerail.healing.healer import Healer
from rerail.healing.pace import BackupPace
from rerail.private import iterators
from rerail.rundir.records import Manifest
from rerail.session.identity import Session
from rerail.state.snapshot import InputPlace
from rerail.state.state import State

_OWN_ITERATORS_LIMIT = 128 << 20
_COPIED_BYTES_A_SECOND = 3e9


class Backups:
    """Like a checkpoint, one is voted for in a step, and taken around the read of the next batch."""

    def __init__(self, healer: Healer, session: Session, group: Group, state: State, feed: Feed) -> None:
        self._healer, self._session, self._group, self._state, self._feed = healer, session, group, state, feed
        self._pace, self._cost = BackupPace(), 0.0
        self._wanted: int | None = None
        """Set while one is wanted, to the group's healings at that time: a newcomer knows of no earlier vote."""

    def vote(self) -> bool:
        """A large model's sums can outgrow their limit before a backup is due. They then take free memory."""
        since = self._healer.memory.since
        short = bool(since and since.size > since.limit / 2)
        if since and short:
            since.allow(min(since.limit, free_memory.beyond_half()))
        self._healer.report()
        return self._group.rank == 0 and self._pace.due(time.monotonic(), memory_is_short=short)

    def note_tally(self, tally: Tally) -> None:
        if tally.backup and self._group.steady:
            self._wanted = self._group.healings

    def place_if_due(self, of_checkpoint: InputPlace | None, steps_per_execution: int) -> InputPlace | None:
        """Each checkpoint brings one, since rank 0 cannot be healed from an older backup.

        It waits for a place from which a newcomer would go on as the others do: between two executions, and for a
        worker's own data, within an epoch.
        """
        feed, healings = self._feed, self._group.healings
        self._wanted = healings if of_checkpoint else self._wanted
        fits = feed.batch % steps_per_execution == 0 and (feed.source.same_on_all_ranks or feed.batch > 0)
        if self._wanted != healings or not fits:
            return None
        if of_checkpoint:
            return of_checkpoint
        with self._timed():
            iterator = feed.capture()
            return InputPlace(feed.position(), self._state.note(), iterator)

    def take(self, place: InputPlace, manifest: Manifest, next_shards: Shards | None) -> None:
        """Every rank must call this, aside. Where it cannot be taken, the last one stays while it can serve."""
        self._wanted, copied, size = None, 0, self._state.variables.shared_bytes
        with self._timed():
            own = (
                None if self._feed.source.same_on_all_ranks or not place.iterator else iterators.encode(place.iterator)
            )
            if not self._healer.agreed_obstacle(self._obstacle(own)):
                snapshot = self._state.snapshot(place, whole=True)
                self._healer.keep(Backup.gathered(self._group, manifest, snapshot, next_shards, own), size)
                # By the next step, as it updates each variable.
                copied = 0 if tf.config.get_visible_devices("GPU") else size
        self._pace.note(time.monotonic(), self._cost + copied / _COPIED_BYTES_A_SECOND)
        self._cost = 0.0

    def _obstacle(self, own_iterator: bytes | None) -> str | None:
        """Why this rank can have no backup now."""
        if own_iterator and len(own_iterator) * self._group.workers > _OWN_ITERATORS_LIMIT:
            return "the workers' own iterators are too large for each to hold all"
        if not self._session.folders.files_are_stored():
            return "the script's files were newer than their stored copies"
        return None

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        """In this thread's CPU time, which leaves out the wait for a slower rank."""
        started = time.thread_time()
        yield
        self._cost += time.thread_time() - started
