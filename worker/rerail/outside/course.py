"""What the training tells the script's dealings: where the script is, and what its checkpoints hold of its files."""

import collections
import contextlib
import os
from collections.abc import Container, Iterator, Mapping
from typing import NoReturn

from rerail.aliases import Gather, Json, Parsed
from rerail.exchange.group import Group
from rerail.exchange.peer_loss import PeerLost
from rerail.outside.dealings import Dealings
from rerail.outside.disks import Disks
from rerail.outside.files import Files
from rerail.outside.holdings import NO_COPY
from rerail.outside.record import Record
from rerail.outside.relay import Relay
from rerail.outside.scope import Scope
from rerail.protocol import Exit
from rerail.rundir import outages
from rerail.rundir.directory import RunDirectory
from rerail.session.call_site import Site
from rerail.session.identity import Session


class Course:
    """Without a run directory there are no dealings, and its methods do nothing."""

    def __init__(self, session: Session, group: Group) -> None:
        self._session, self._group = session, group
        self._relay = Relay(group, self.ending_if_a_peer_is_lost)
        self._scope = Scope()
        self.unseen = self._scope.unseen
        self.dealings: Dealings | None = None
        self._horizon = self._stored_changes = 0
        self._recalled = collections.Counter[str]()
        self._sent, self._sent_before = collections.Counter[str](), collections.Counter[str]()
        self._adopted: dict[str, Json] = {}

    def begin(self, directory: RunDirectory, private: list[str]) -> Dealings:
        """`private` are folders of this process alone."""
        session, folders = self._session, self._session.folders
        files_folder, latest = folders.script_files(str(directory)), directory.latest()
        private = [*private, str(folders.home), str(directory)]
        disks = Disks(str(files_folder), session.settings.shared, private, mirrored=not directory.store.local)
        job = session.assignment.run_id if session.assignment else session.id
        own_name = f"{session.id}_{os.urandom(4).hex()}"
        record = Record(directory.store, session.run_id, own_name, folders.home, job)
        self._horizon = 2 * directory.manifest(latest).stage + 1 if latest else 0
        record.load(self._horizon)
        files = Files(record, disks, folders.scratch() / "sinks", self._is_first)
        files.is_guest = session.is_understudy or (session.is_newcomer and session.rank > 0)
        self.dealings = Dealings(files, self._relay, self._scope, session.give_up)
        if not (latest or session.is_newcomer or session.is_understudy):
            self.settle({}, 0)
        os.register_at_fork(after_in_child=self._leave)
        return self.dealings

    def _is_first(self) -> bool:
        return not self._session.is_understudy and self._session.rank == 0

    def _leave(self) -> None:
        """In a child that the script has forked."""
        self._scope.is_followed = self._scope.is_own = False
        self._relay.is_over = True

    @contextlib.contextmanager
    def ending_if_a_peer_is_lost(self) -> Iterator[None]:
        """The script never sees `PeerLost`: its handlers would save or report a model that is half trained."""
        try:
            yield
        except PeerLost as lost:
            self.end_for_loss(lost)

    def end_for_loss(self, lost: PeerLost) -> NoReturn:
        self._session.line.end(Exit(kind="peer", message=str(lost)))

    @property
    def _only_follows(self) -> bool:
        """Whether this rank's mirror of the script's files is a copy of rank 0's, of which nothing is to be stored."""
        return bool(self.dealings and self.dealings.is_led and not self._is_first())

    def push_files(self) -> None:
        """Stores the script's files. An understudy's stay on its machine, since its session may never begin."""
        if self._session.is_understudy:
            return
        changes = self.own_disk()[0]
        if self.dealings:
            with self.unseen():
                if self._is_first():
                    self.dealings.files.copies.push_carried()
                self.dealings.files.record.sync()
        if not self._only_follows:
            self._session.folders.push_files()
        self._stored_changes = changes

    def pull_files(self) -> None:
        """Brings the script's files in the run directory up to date with what other ranks have stored."""
        self._session.folders.pull_files(outdated=self._only_follows)

    def own_disk(self) -> tuple[int, bool]:
        """How often the script has changed this worker's own disk, and whether that would be lost with it."""
        changes = self.dealings.files.own_disk_changes if self.dealings else 0
        return changes, changes != self._stored_changes

    def share_files(self) -> None:
        """On rank 0, before another rank takes over its files. Training does not wait for an outage."""
        if self._is_first() and self.own_disk()[1]:
            self.flush()
            with contextlib.suppress(OSError), outages.briefly():
                self.push_files()

    def followed(self, *, alone: bool = False, by_rank: bool = False) -> contextlib.AbstractContextManager[None]:
        """Around the script's code, or a hook."""
        if self._scope.is_own and not by_rank:
            self._watch_open_files()  # a stage that is skipped does not repeat its `on_train_begin`
        return self._scope.followed(alone=alone, by_rank=by_rank)

    def _watch_open_files(self) -> None:
        if self.dealings and not self.dealings.files.place % 2:
            with self.unseen():
                self.dealings.holdings.watch()

    def _open_held_files(self) -> None:
        """So that they are open at the same place in every session, and a resume continues them."""
        if self.dealings and (unopened := self.dealings.unopened):
            for handle, open_now in list(unopened.items()):
                unopened.pop(handle, None)
                open_now(handle)

    def before_stage(self, stage: int) -> None:
        if dealings := self.dealings:
            has_ended = dealings.files.place % 2 == 1 and dealings.files.place < 2 * stage
            with self.unseen():
                dealings.holdings.stop_watching(stage_has_ended=has_ended, leads=not self._group.seat)
            dealings.move_to(2 * stage)

    def in_stage(self, stage: int, hook: str = "") -> None:
        if self.dealings:
            self._open_held_files()
            self._watch_open_files()
            self.dealings.move_to(2 * stage + 1, hook)

    def note_rank_asked(self) -> None:
        """From now on the ranks may do different things. A callback that only rank 0 runs learns nothing by asking."""
        dealings = self.dealings
        if dealings and (self._scope.alone or self._scope.by_rank):
            return
        if dealings and not dealings.knows_rank:
            dealings.knows_rank, dealings.files.is_guest = True, False  # the others wait for such a script
            with self.unseen():
                if not dealings.files.catching_up:
                    dealings.writings.flush()
                    dealings.writings.attach(followers_too=True)
        self._group.require_all("the script asks for its rank")

    @property
    def knows_rank(self) -> bool:
        return bool(self.dealings and self.dealings.knows_rank)

    def flush(self) -> None:
        """Before each step, so that the end of the step shows every rank that rank 0's files are whole."""
        self._open_held_files()
        if self.dealings and self.dealings.writings.open:
            self.dealings.writings.flush()

    def leave_to_rank_zero(self) -> None:
        """Notes that rank 0 now stores something, which a healing would lose if it died before the next `confirm`."""
        if self.dealings:
            self.dealings.writings.has_sunk = True

    def confirm(self) -> None:
        if self.dealings:
            self.dealings.writings.has_sunk = False

    @property
    def is_confirmed(self) -> bool:
        """Whether rank 0 is known to have stored all that this rank has left to it."""
        return not (self.dealings and self.dealings.writings.has_sunk)

    def marks(self, step: int | None) -> Json:
        """For the checkpoint of this step, or with None for a newcomer."""
        if not self.dealings:
            return None
        if step is not None:
            self.dealings.files.copies.note_checkpoint(step)
        with self.unseen():
            held = self.dealings.holdings.marks(step)
        for path in self.dealings.holdings.that_stop_a_resume(held):
            self._session.announce("NotSaved", f"a resume will stop, because {NO_COPY.format(path)}")
        return {"ends": self.dealings.writings.marks(), "sent": dict(self._sent), "held": dict(held)}

    def adopt(self, sizes: Mapping[str, int], stage: int) -> None:
        """For a checkpoint without marks: the stage's hooks have written these files, which ended at these sizes."""
        for path, size in sizes.items():
            assert self.dealings
            name = self.dealings.files.disks.name(os.path.abspath(path))
            self.dealings.files.record.note_earlier_change(name, 2 * stage + 1)
            self._adopted[name] = ["", size]

    def reload(self) -> None:
        """For a process that has waited while others went on."""
        if self.dealings:
            self.dealings.files.record.load(self._horizon)

    @property
    def is_catching_up(self) -> bool:
        return bool(self.dealings and self.dealings.files.catching_up)

    def settle(self, marks: Parsed, step: int, *, goes_back: bool = True) -> None:
        """The script has come to where the run stands. `goes_back` says that later steps of a lost session are void."""
        assert self.dealings
        dealings, files, marks = self.dealings, self.dealings.files, marks or {}
        with self.unseen():
            dealings.writings.flush()
            files.note_caught_up()
            shadows, files.shadows = files.shadows, {}
            files.copies.carried |= files.carried_paths()
            self._sent = collections.Counter(marks.get("sent", {}))
            outdated = dealings.writings.outdated()
            if self._is_first():
                self.pull_carried(outdated)
                ends = marks.get("ends", self._adopted) if goes_back else None
                files.growth.return_to(ends, is_complete=bool(files.record.store.local))
                files.copies.undo_since(step, restore=ends is not None)
                self._sent_before = collections.Counter(files.record.read_sent())
            else:
                dealings.writings.leave_to_rank_zero()
            if step and (files.disks.mirrored or files.copies.carried):
                self._follow_rank_zeros_disk(dealings)
            dealings.writings.move_to_ends(outdated)
            dealings.writings.attach(followers_too=dealings.knows_rank)
            dealings.writings.has_sunk = False
            held = marks.get("held", {}) if "held" in marks or not step else dealings.holdings.marks_in_doubt()
            dealings.holdings.settle(held, step, shadows)

    def _follow_rank_zeros_disk(self, dealings: Dealings) -> None:
        dealings.in_turn(Site("settled", False, False), self.push_files)
        if not self._is_first():
            if self._only_follows:
                self._session.folders.reset_mirror()
            if dealings.is_led and not self._group.alone:  # only a restart takes files back
                dealings.files.copies.drop_unless_carried()
            self.pull_carried()

    def pull_carried(self, outdated: Container[str] = ()) -> None:
        """Brings this worker's own disk up to date with what rank 0's callbacks have written to theirs."""
        if self.dealings and self._session.settings.shared is not None:
            only_missing = self._is_first() or self.dealings.knows_rank
            self.dealings.files.copies.pull_carried(only_missing=only_missing, outdated=outdated)

    def sync(self) -> None:
        """Before a stage's first step, so that a newcomer finds all that has led there."""
        if self.dealings:
            with contextlib.suppress(OSError):  # a checkpoint tries again
                self.dealings.files.record.sync()

    def recalled(self, name: str, gather: Gather) -> Gather:
        """A `gather` whose results a newcomer gets from the record. It is for how a call is prepared."""

        def gather_or_recall(value: Parsed) -> list[Parsed]:
            if not self.dealings or self._group.size == 1:
                return gather(value)
            record, place = self.dealings.files.record, self.dealings.files.place
            self._recalled[subject := f"{place} {name}"] += 1
            key = f"{subject} {self._recalled[subject]}"
            if self._group.alone:
                return list(record.answers.get(key) or [value] * self._group.size)
            values = gather(value)
            if self._group.leads and not place % 2 and record.answers.get(key) != values:
                record.add_answer(place, key, values, about_files=False)
            return values

        return gather_or_recall

    @contextlib.contextmanager
    def sending(self, receiver: str) -> Iterator[bool]:
        """Around what cannot be taken back, such as a tracker's metrics. Yields whether this process is to send it."""
        assert self.dealings
        files = self.dealings.files
        if files.catching_up:
            yield False
            return
        self._sent[receiver] += 1
        yield (is_new := self._is_first() and self._sent[receiver] > self._sent_before[receiver])
        if is_new:
            with self.unseen():
                files.record.note_sent(self._sent_before | self._sent)

    def end(self, error: BaseException | None) -> None:
        """The script has ended."""
        if not (dealings := self.dealings):
            return
        with self.unseen():
            dealings.holdings.note_left(is_held=False)
            if error is not None:
                dealings.files.record.add("failed", isinstance(error, OSError))
                dealings.files.record.flush()
                return
            dealings.writings.flush()
            self._relay.end(wait=not dealings.knows_rank)

    def follow_exit_handlers(self) -> None:
        """They are the script's code too."""
        self._scope.is_followed, self._scope.is_own = True, False
