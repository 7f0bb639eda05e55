"""A stage's part in healings: knowing whether its ranks could take each other's state, and handing it over."""

import dataclasses
import time

import numpy as np

from rerail.aliases import Parsed
from rerail.exchange import parcels
from rerail.exchange.ballot import Tally
from rerail.exchange.group import Group
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch
from rerail.outside.course import Course
from rerail.protocol import OUTSIDE_A_FIT
from rerail.recovery import live_stage
from rerail.recovery.live_stage import LiveStage
from rerail.recovery.room import Room
from rerail.rundir.records import Manifest
from rerail.session.identity import Session
from rerail.state.callback_state import CallbackStates
from rerail.state.snapshot import InputState
from rerail.state.state import State

_MEASURE_SECONDS = 2.0
_BETWEEN_EPOCHS = "the loss came between two epochs' steps, whose callbacks the lost rank may not have finished"


class Handover:
    """A step keeps the variables alike. The rest is compared before each epoch and each checkpoint."""

    def __init__(self, session: Session, group: Group, course: Course, state: State, feed: Feed) -> None:
        assert state.callbacks
        assert group.healer
        self._session, self._group, self._course, self._healer = session, group, course, group.healer
        self._state, self._feed = state, feed
        self._callbacks: CallbackStates = state.callbacks
        self._room, self._measured = Room(), 0.0
        self._obstacle: str | None = None
        self._has_stepped = self._voted = False
        self._of_first = parcels.pack(None)
        """The states of the callbacks that only rank 0 runs, as it has last shared them, and when."""
        self._disks: list[Parsed] = []
        """Each member's rank, a name for its pod's disk, and whether that had files that were not stored."""
        self._disk_changes = 0

    def compare(self) -> None:
        """Every rank must call this, between two steps."""
        group, arrays = self._group, dict[str, np.ndarray]()
        first = group.leads and [self._callbacks.capture(arrays, self._callbacks.on_first_rank_only), arrays]
        only_at = self._session.cursor.step if self._callbacks.first_acts_in_steps else None
        own = {"checksums": self._state.checksums(), "first": first, "only at step": only_at}
        self._disk_changes, is_unstored = self._course.own_disk()
        packed = group.gather_packed(own | {"disk": [group.rank, self._disk(), is_unstored]})
        members = list(map(parcels.unpack, packed))
        self._disks = [member["disk"] for member in members]
        if members[0]["first"]:
            self._of_first = packed[0]
        if len(members) > 1:
            found = [member["checksums"] for member in members]
            odd = [name for each in found for name in found[0] | each if each.get(name) != found[0].get(name)]
            self._obstacle = f"the workers differ in the state of {odd[0]}" if odd else None
        self._require_rank_zeros_work()
        self._healer.set_obstacle_to_waiting(None)
        self._course.confirm()
        self._report()

    def _disk(self) -> str:
        return str(self._session.folders.home)

    def _report(self) -> None:
        if self._has_stepped:
            self._healer.set_obstacle(self._state.unrestorable or self._obstacle)

    def vote(self) -> bool:
        return self._healer.state.votes_to_regroup

    def note_tally(self, tally: Tally) -> None:
        """Of a training step."""
        self._voted, group = tally.regroup, self._group
        self._course.confirm()
        if not self._has_stepped or time.monotonic() > self._measured + _MEASURE_SECONDS:
            self._has_stepped, self._measured = True, time.monotonic()
            most = self._room.most_slices(
                len(group.portion.own), group.workers if self._session.settings.shared is None else 1
            )
            self._healer.report(slices=group.slices, most_slices=min(most, group.slices))
            self._report()
        self._healer.note_step()

    def is_due(self) -> bool:
        """At the start of a step: whether the members must first `give` their state to newcomers."""
        if self._voted:
            self._voted = False
            self._healer.regroup_as_voted()
        return self._group.awaits_newcomers()

    def give(self, manifest: Manifest, batch: Batch) -> None:
        """Every survivor calls this, with the batch of the step that the newcomers will join."""
        self._require_rank_zeros_work()
        with self._session.line.busy_with("restoring"):  # or the controller would take a long upload for a hang
            self._group.take_in(None if self._group.seat else self._parcel(manifest, batch))

    def end_steps(self) -> None:
        """An epoch's validation and callbacks follow."""
        self._healer.set_obstacle_to_waiting(_BETWEEN_EPOCHS)

    def _require_rank_zeros_work(self) -> None:
        """A new rank 0 goes on from a survivor's state, so the lost one must have left nothing undone."""
        state = self._healer.state
        if not (state.phase == "awaiting" and state.must_wait and state.session) or 0 in state.session.survivors:
            return
        if not self._course.is_confirmed:
            self._session.give_up("rank 0 was lost while it wrote the script's files")
        shared = parcels.unpack(self._of_first)
        if shared and shared["only at step"] not in (None, self._session.cursor.step):
            self._session.give_up("rank 0 has a callback of its own that acts in every step")

    def _parcel(self, manifest: Manifest, batch: Batch) -> dict[str, object]:
        if batch.shards and len(batch.shards.rows) < self._group.size:
            self._session.give_up(_BETWEEN_EPOCHS)
        inputs = InputState(self._feed.position(), self._state.note(), None if batch.shards else self._feed.capture())
        snapshot = self._state.snapshot(inputs, whole=True)
        record = dataclasses.replace(snapshot.record, next_batch=None, files=self._course.marks(None))
        manifest = manifest.but(workers=self._group.size)
        parcel = live_stage.parcel(manifest, dataclasses.replace(snapshot, record=record), batch)
        self._course.share_files()
        has_changed = self._course.own_disk()[0] != self._disk_changes  # as the lost rank's hooks have too
        disks = [[rank, disk, is_unstored or has_changed] for rank, disk, is_unstored in self._disks]
        return parcel | {"of first": self._of_first, "disks": disks}

    def take_over(self, live: LiveStage) -> None:
        """On a newcomer that has restored all else. Rank 0's own callbacks get the state that it last shared."""
        rank, self._of_first = self._group.rank, live.of_first
        self._healer.set_obstacle_to_waiting(None)
        is_lost = any(own == rank and disk != self._disk() and is_unstored for own, disk, is_unstored in live.disks)
        if is_lost and (rank == 0 or self._course.knows_rank):
            self._session.give_up("the lost worker's own disk had files that were not stored yet")
        self._disks = [disk for disk in live.disks if disk[0] != rank] + [[rank, self._disk(), True]]
        if rank == 0 and (shared := parcels.unpack(live.of_first)):
            self._callbacks.restore(*shared["first"], is_last=True)
        self._group.take_place()

    def close(self) -> None:
        """A checkpoint that training waits for cannot be made again without a lost rank."""
        self._has_stepped = False
        self._healer.set_obstacle(OUTSIDE_A_FIT)
