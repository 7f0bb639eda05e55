"""Changing files in a process that may be repeating what an earlier one has done. It talks to no other rank."""

import filecmp
import itertools
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import h5py
import tensorflow as tf

from rerail.aliases import Json
from rerail.errors import RerailError
from rerail.outside import outcomes, whole_files
from rerail.outside.copies import Copies, checksum, stamp
from rerail.outside.disks import Disks, is_within
from rerail.outside.growth import Growth
from rerail.outside.record import Record
from rerail.rundir import scratch
from rerail.rundir.stores import is_url

Kind = Literal["folder", "entry", "file", "tree", "removal", "move", "facts"]
"""entry: an empty file, or a link. file: a copy, or a saved model. tree: many files. facts: a mode, or a time."""

_MOST_READS, _MOST_KEPT, _MOST_KEPT_BYTES = 10_000, 100, 64 << 20
_ROOM_FOR_UPDATED, _LEAST_COST = 256 << 20, 1 << 20
"""In bytes. A script may open every file of its data for updating, as `np.memmap` does by default."""


@dataclass(frozen=True)
class Change:
    kind: Kind
    targets: Sequence[str]
    source: str | None = None
    """What is moved."""


class Files:
    """What is done *again* was done by an earlier process of the run, and must not undo what that did later."""

    def __init__(self, record: Record, disks: Disks, folder: Path, is_first: Callable[[], bool] = lambda: True) -> None:
        """`folder` is for this process's scratch files. `is_first` tells whether this is rank 0, without waiting for a
        rank. A restart takes only rank 0's files back, and the other ranks' own disks follow those."""
        self.record, self.disks, self._folder, self.is_first = record, disks, folder, is_first
        self.copies, self.growth = Copies(record, disks, folder), Growth(record, disks)
        self.place = 0
        self.catching_up = True
        """Whether the script has yet to come to the checkpoint, or to the state of the other workers."""
        self.is_guest = False
        """Whether other workers are using the shared files, which this one must then leave as they are."""
        self.own_disk_changes = 0
        self.shadows: dict[str, str] = {}
        """For files that have since been replaced, what this process would have written to them."""
        self._own: dict[str, int] = {}
        """What this process has really made, with the place at which it last made it anew."""
        self._revived: set[str] = set()
        self._spared: set[str] = set()
        self._forgiven: set[str] = set()
        self._noted: dict[str, int] = {}
        self._passed: set[str] = set()
        self._remade: set[str] = set()
        """What the script has written outside the hooks, and so will write again in a later session."""
        self._reads: dict[str, tuple[set[int], bool]] = {}
        self._room_for_updated = _ROOM_FOR_UPDATED
        self._left: dict[str, tuple[Json, bool]] = {}
        self.foreign_on_rank_zero: dict[str, bool] = {}
        """What rank 0 has said of its own disk's file. The record has the times of no other disk."""

    def move_to(self, place: int) -> None:
        passed = range(self.place + 1, place + 1)
        self.place, changed = place, self.record.changed
        for path in list(self.shadows):
            if any(at % 2 and at in passed for at in changed.get(self.disks.name(path), ())):
                del self.shadows[path]

    def was_touched(self, path: str) -> bool:
        return self.record.has_touched(self.disks.name(path))

    def is_superseded(self, path: str) -> bool:
        """Whether an earlier process has changed it at a later place, or in hooks that are not run again."""
        return any(place >= self.place | 1 for place in self.record.changed.get(self.disks.name(path), ()))

    def may_replace(self, path: str) -> bool:
        return not (self.is_superseded(path) or (self.is_guest and self.disks.is_shared(path)) or self.is_foreign(path))

    def is_foreign(self, path: str) -> bool:
        """Whether another program has changed a file since the run has read and rewritten it."""
        name = self.disks.name(path)
        if (name, self.place) not in self.record.kept or self.record.left.get(name) in (None, stamp(path)):
            return False
        return self.foreign_on_rank_zero.get(path, True) and not self.is_as_found(path)

    def is_as_found(self, path: str) -> bool:
        """Whether this pod's own disk has a file as the run first found it here, as a new pod has its image's."""
        if self.disks.outlasts_the_pod(path) or self.owns(path) or not os.path.isfile(path):
            return False
        if version := self.copies.kept(path, self.place):
            return os.path.isfile(version) and _is_copy(version, path)
        found = self.record.found.get(self.disks.name(path), {}).get(self.place)
        return bool(found and found[1] == checksum(path))

    def new_sink(self, path: str) -> str:
        """A path for what must not reach `path`."""
        return str(scratch.made(self._folder) / f"{uuid.uuid4().hex[:12]}-{Path(path).name[-100:]}")

    def note(self, path: str) -> None:
        """Before a change, so that a kill cannot come between the two."""
        self.own_disk_changes += not self.disks.is_shared(path)
        if self._noted.get(path) != self.place:
            self._noted[path] = self.place
            if self.place not in self.record.changed.get(name := self.disks.name(path), ()):
                self.record.add("changed", name, self.place)
                self.record.flush()
            if self.place % 2 and not self.disks.outlasts_the_pod(path):
                self.copies.carried.add(path)

    def is_new_here(self, path: str) -> bool:
        return self._noted.get(path) != self.place

    def note_passed(self, path: str) -> None:
        """The script has changed it here, whether or not this process had to."""
        self._noted[path] = self.place
        self._passed.add(path)

    def is_left_to_others(self, path: str) -> bool:
        return path in self._passed and path not in self._own and self.disks.is_shared(path)

    def takes_from_others(self, change: Change) -> bool:
        """Whether it moves or removes something on shared storage that this process has not made."""
        taken = change.targets[0] if change.kind == "removal" else change.source
        return bool(taken and self.disks.is_shared(taken) and not is_within(taken, self._own))

    def to_read(self, path: str, *, is_model: bool = False) -> str:
        """The version of a file that the script first read here."""
        places, was_model = self._reads.pop(path, (set(), False))
        self._reads[path] = places | {self.place}, is_model or was_model
        if len(self._reads) > _MOST_READS:
            del self._reads[next(iter(self._reads))]
        kept = self.is_new_here(path) and self.copies.kept(path, self.place)
        return self.shadows.get(path) or kept or self._carried_version(path) or path

    def _carried_version(self, path: str) -> str | None:
        is_lacking = self.catching_up and self.lacks_carried(path, self.place)
        return version if is_lacking and _exists(version := self.copies.carried_version(path)) else None

    def lacks_carried(self, path: str, place: int) -> bool:
        """Whether this disk lacks what hooks, up to that place, have written there on another pod."""
        if self.disks.outlasts_the_pod(path):
            return False
        places = self.record.changed.get(self.disks.name(path), ())
        is_later = any(at % 2 and self._own.get(path, 0) < at <= place for at in places)
        return is_later and (path in self._own or not _exists(path))

    def to_update(self, path: str) -> str | None:
        """The version that an earlier process has found here and changed in place, if this one is to begin with it."""
        name = self.disks.name(path)
        if name not in self.record.left or not self.is_new_here(path) or self.owns(path):
            return None
        if self._has_lost_version(path):
            raise RerailError(
                f"the run cannot go on, because the script would update {path} in place a second time, and there "
                f"is no copy of it as it was (only files up to {_MOST_KEPT_BYTES >> 20} MB get one, and "
                f"{_ROOM_FOR_UPDATED >> 20} MB in all): put the file back, and write the result to a new one"
            )
        # A guest's record lacks what the running session's hooks have changed since it was read.
        hooks_follow = self.is_guest or any(at % 2 and at > self.place for at in self.record.changed.get(name, ()))
        is_mirrored = self.disks.mirrored and is_within(path, [self.disks.files])  # a download has another time
        is_as_left = is_mirrored or not self.is_foreign(path)
        is_wanted = (is_as_left or hooks_follow) if self.catching_up else (is_as_left and not self.is_superseded(path))
        return self.copies.kept(path, self.place) if is_wanted else None

    def _has_lost_version(self, path: str) -> bool:
        name, now = self.disks.name(path), stamp(path)
        if not (now and (found := self.record.found.get(name, {}).get(self.place))) or found[0] == now:
            return False
        left = self.record.left[name]
        is_as_left = left in (None, now) or (left != found[0] and not self.disks.is_shared(path))
        return is_as_left and (found[1] is None or found[1] != checksum(path))

    def note_left(self, path: str, *, is_known: bool = True, is_held: bool = False) -> None:
        """How the run leaves a file that it has updated, by which another program's change can be told."""
        name = self.disks.name(path)
        facts = stamp(path) if is_known else None, is_held
        is_updated = path in self._left or name in self.record.found or self.copies.has_kept(path)
        if is_updated and facts != self._left.get(path):
            self._left[path] = facts
            self._record_left(path)

    def _record_left(self, path: str) -> None:
        if self.is_first() or self.disks.is_shared(path):
            self.record.add("left", self.disks.name(path), *self._left[path])
            self.record.flush()

    def begin_anew(self, path: str, version: str) -> None:
        """Takes the real file back to a version, which may be no file. Whoever has it open keeps the present one."""
        self.before_replacing(path, is_remade=False)
        self.note_left(path, is_known=False)  # so that a kill cannot make it look foreign
        self.note(path)
        self.own([path])
        if not os.path.exists(version):
            Path(path).resolve().unlink(missing_ok=True)
        elif not _is_copy(version, path):
            whole_files.replace(version, path)

    def before_replacing(self, path: str, *, is_remade: bool, undoable: bool = True) -> None:
        """Keeps the version of a file, or of those in a folder, that the script has read."""
        inside = [read for read in self._reads if is_within(read, [path])] if os.path.isdir(path) else [path]
        for file in [read for read in inside if read in self._reads and not is_url(read)][-_MOST_KEPT:]:
            places, is_model = self._reads.pop(file)
            if not (is_model or (os.path.isfile(file) and os.path.getsize(file) <= _MOST_KEPT_BYTES)):
                continue
            if not self._is_remade(file):
                self.copies.keep(file, {at for at in places if not at % 2})
            if self.place % 2 and self.place in places and undoable and self.is_first():
                self.copies.keep_for_undoing(file)
        (self._remade.add if is_remade and not self.place % 2 else self._remade.discard)(path)

    def follow_growth(self, path: str) -> None:
        if self.is_first():
            self.growth.begin(path)

    def carried_paths(self) -> set[str]:
        """What hooks have changed on a pod's own disk, in any process of the run."""
        names = (name for name, places in self.record.changed.items() if any(place % 2 for place in places))
        return {path for path in map(self.disks.path_of, names) if not self.disks.outlasts_the_pod(path)}

    def before_updating(self, path: str, *, is_database: bool = False) -> None:
        """For a file that is changed in place, as an HDF5 file is. A database's updates are not taken back."""
        size = os.path.getsize(path) if os.path.exists(path) else 0
        if not self.is_first() or os.path.isdir(path) or (is_database and size > _MOST_KEPT_BYTES):
            return
        if self.place % 2:
            self.copies.keep_for_undoing(path)
        elif self.is_new_here(path) and (not size or (size <= _MOST_KEPT_BYTES and self._room_for_updated > 0)):
            self._room_for_updated -= max(size, _LEAST_COST)
            self.copies.keep(path, {self.place})
        elif self.is_new_here(path) and not is_database:
            self._left[path] = None, True
            # HDF5 sets a file's time even if it changes nothing, and each pod's copy of a file has a time of its own.
            total = checksum(path) if h5py.is_hdf5(path) or not self.disks.is_shared(path) else None
            self.record.add("found", self.disks.name(path), self.place, stamp(path), total)
        if not (is_database or self.place % 2):
            self.note_left(path, is_known=False)

    def _is_remade(self, path: str) -> bool:
        return any(str(each) in self._remade for each in (path, *Path(path).parents))

    def own(self, paths: Iterable[str], *, is_anew: bool = True) -> None:
        for path in paths:
            self._own[path] = self.place if is_anew else self._own.get(path, 0)
            self.shadows.pop(path, None)
            if self.catching_up and self.disks.is_shared(path) and self.was_touched(path):
                self._revived.add(name := self.disks.name(path))
                self.record.add("revived", name)
                self.record.flush()

    def note_caught_up(self) -> None:
        if names := self._revived | (set() if self.is_guest else self.record.revived):
            self.record.add("caught up", sorted(names))
            self.record.flush()
        for path in itertools.filterfalse(self.disks.is_shared, self._left):
            self._record_left(path)  # an understudy has not known that it would be rank 0
        self.catching_up = self.is_guest = False

    def _is_left_over(self, path: str) -> bool:
        """Whether a recovery that was cut short has made it again, and the run has not used it since."""
        name = self.disks.name(path)
        if self.is_guest or not self.catching_up or name not in self.record.revived:
            return False
        return all(max(at) <= self.place for each, at in self.record.changed.items() if is_within(each, [name]))

    def owns(self, path: str) -> bool:
        return path in self._own

    def forgives(self, path: str, *, even_if_touched: bool) -> bool:
        """Once for each path: whether an error only shows that an earlier process has made the same change."""
        if path in self._forgiven or path in self._own:
            return False
        self._forgiven.add(path)
        return is_within(path, self._spared) or (even_if_touched and self.was_touched(path))

    def make(self, change: Change, perform: Callable[[], Json], *, was_done: bool, is_lenient: bool) -> Json:
        """Returns None for a change that is left out. `was_done` is what the record says of this very call."""
        paths = [*change.targets, *filter(None, [change.source])]
        is_again = was_done or (self.catching_up and any(map(self.was_touched, paths)))
        if is_again and self._is_left_out(change, was_done):
            for path in paths:
                self.note_passed(path)
            return None
        missing = [path for path in change.targets if not _exists(path)]
        above = [folder for path in missing for folder in _missing_folders_above(path)]
        for path in paths if change.kind != "facts" else ():
            if change.kind in ("file", "removal", "move"):
                self.before_replacing(path, is_remade=False)
                self.growth.forget(path)
            self.note(path)
        try:
            result = perform()
        except outcomes.ERRORS:
            lenient = is_lenient and (change.kind != "entry" or is_again)
            if not (was_done or any([self.forgives(path, even_if_touched=lenient) for path in paths])):  # noqa: C419
                raise
            return None
        self.own(change.targets if change.kind in ("file", "move") else missing if change.kind != "removal" else ())
        self.own(filter(os.path.isdir, above))
        self._remade.update(missing if change.kind == "tree" and not self.place % 2 else ())
        return result

    def _is_left_out(self, change: Change, was_done: bool) -> bool:
        first = change.targets[0] if change.targets else ""
        if change.kind == "removal":
            self.shadows.pop(first, None)
            if is_spared := not (is_within(first, self._own) or self._is_left_over(first)):
                self._spared.add(first)
            return is_spared
        if change.kind == "move":
            return self._is_move_left_out(change.source or "", first, was_done)
        if not all(map(_exists, change.targets)):
            return change.kind == "facts"
        if change.kind == "file":
            return not self.may_replace(first)
        if change.kind == "tree":
            is_guest = self.is_guest and all(map(self.disks.is_shared, change.targets))
            return is_guest or (was_done and all(map(self.disks.is_shared, change.targets)))
        return change.kind == "facts" and first not in self._own

    def _is_move_left_out(self, source: str, target: str, was_done: bool) -> bool:
        is_own = is_within(source, self._own) or not (was_done or self.was_touched(source))
        if shadow := self.shadows.pop(source, None):
            self.shadows[target] = shadow
        elif is_own and (not _exists(target) or self.may_replace(target)):
            return False
        elif source in self._own and os.path.isfile(source):
            self.shadows[target] = shutil.move(source, self.new_sink(target))
        else:
            self._spared.add(source)
        return True

    def discard_own(self, path: str) -> None:
        """For what this rank has made under a name of its own, and rank 0 has moved into place under another."""
        if path in self._own and os.path.isfile(path):
            os.remove(path)

    def settle_sink(self, path: str, sink: str) -> bool:
        """For a whole file that was written again. Returns whether the real one differs and has to stay as it is."""
        if not _is_copy(sink, path):
            if not self.may_replace(path):
                self.shadows[path] = sink
                return True
            self.note(path)
            whole_files.replace(sink, path)
            self.own([path])
        self.shadows.pop(path, None)
        os.remove(sink)
        return False


def _is_copy(version: str, path: str) -> bool:
    return os.path.isfile(path) and filecmp.cmp(version, path, shallow=False)


def _missing_folders_above(path: str) -> list[str]:
    return [] if is_url(path) else list(itertools.takewhile(lambda up: not _exists(up), map(str, Path(path).parents)))


def _exists(path: str) -> bool:
    return any(map(tf.io.gfile.exists if is_url(path) else os.path.lexists, (path, f"{path}.index")))
