"""One process's dealings with the outside. Rank 0 makes them and is recorded; other ranks and later sessions follow."""

import collections
import contextlib
import functools
import os
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

from rerail.aliases import Json, Parsed
from rerail.outside import outcomes
from rerail.outside.files import Change, Files
from rerail.outside.holdings import Holdings
from rerail.outside.outcomes import NOT_SHARED, Outcome
from rerail.outside.relay import Relay
from rerail.outside.scope import Scope
from rerail.outside.writing import Mode, Writing, Writings
from rerail.rundir import nfs
from rerail.session import call_site
from rerail.session.call_site import Site

_MOST_ANSWERS = 10_000
"""For one site at one place. Beyond that, each process asks for itself."""
_LEFT_OUT: Outcome = ["value", None]
"""Of a change that only rank 0 may make, and has not: a log that rotates finds its sink full at another moment."""

T = TypeVar("T")
Revise = Callable[[Outcome], Outcome]
"""Takes out of an answer whatever it says is there, and is gone by now."""


class Dealing(NamedTuple):
    site: str
    subject: str
    key: str
    """Under which the record has it."""


class Dealings:
    """They are *led* until the script asks for its rank. From then on each rank makes its own, and asks for itself."""

    def __init__(self, files: Files, relay: Relay, scope: Scope, give_up: Callable[[str], NoReturn]) -> None:
        self.files, self.writings, self.scope, self._relay = files, Writings(files), scope, relay
        self.holdings = Holdings(files, self.writings)
        self._record, self._give_up = files.record, give_up
        self.is_first, self.unseen = files.is_first, scope.unseen
        self.knows_rank = False
        self.unopened = weakref.WeakKeyDictionary[object, Callable[[Any], None]]()
        """The script's handles that open their files only at the first write, each with what opens it at once."""
        self.hook = ""
        """Tells the call of a hook that is under way from the stage's other calls."""
        self._counts = collections.Counter[str]()
        self._unrecorded: list[tuple[str, Outcome]] = []
        """The times, names and absences that this call of a hook was told, to be recorded if it makes a file."""
        self._latest = self._latest_shared = 0.0

    @property
    def is_led(self) -> bool:
        return self.scope.alone or not (self.knows_rank or self.scope.by_rank)

    @property
    def _hears(self) -> bool:
        return self.is_led and not (self.scope.alone or self.is_first()) and self._relay.is_open

    @property
    def _tells(self) -> bool:
        return self.is_led and not self.scope.alone and self.is_first() and self._relay.is_open

    def move_to(self, place: int, hook: str = "") -> None:
        if place != self.files.place or place % 2:
            self._counts.clear()
            self._unrecorded.clear()
        self.hook = hook
        if place != self.files.place:
            self.files.move_to(place)

    def site(self, kind: str, *, keepers_too: bool = False) -> Site | None:
        """None for a dealing that is not followed."""
        if not self.scope.is_followed:
            return None
        with self.unseen():
            return call_site.innermost(kind, keepers_too=keepers_too)

    def path(self, site: Site | None, given: object) -> str | None:
        return site and self.files.disks.path(given, through_library=site.through_library)

    def _dealing(self, site: Site, *paths: str) -> Dealing:
        names = "\0".join(map(self.files.disks.name, paths))
        subject = f"{zlib.crc32(os.fsencode(names)):08x}"
        self._counts[site.name] += 1
        self._counts[same := f"{site.name} {subject}"] += 1
        return Dealing(site.name, subject, f"{self.files.place}{self.hook} {same} {self._counts[same]}")

    def ask(
        self, site: Site, find_out: Callable[[], Json], path: str | None = None, revise: Revise | None = None
    ) -> Parsed:
        """What rank 0 was told here, in whichever session it first asked."""
        with self.unseen():
            if not self._is_shared(site):
                return find_out()
            dealing = self._dealing(site, *filter(None, [path]))
            if self._hears and (heard := self._relay.hear(dealing.site, dealing.subject)):
                is_elsewhere = revise and path and not self.files.disks.is_shared(path)
                return outcomes.value(revise(heard) if revise and is_elsewhere else heard)
            with self._telling(dealing) as told:
                if recorded := self._record.answers.get(dealing.key):
                    told.append(revise(recorded) if revise else recorded)
                else:
                    told.append(outcomes.of(find_out))
                    self._note_answer(dealing, told[0], about_files=path is not None)
            return outcomes.value(told[0])

    def _is_shared(self, site: Site) -> bool:
        return self.is_led and self._counts[site.name] < _MOST_ANSWERS

    def now(self, site: Site | None) -> float:
        """The time, which never goes back. But what only this process has read must not move what all are told."""
        if site and self._is_shared(site):
            self._latest_shared = max(self._latest_shared, self.ask(site, time.time))
            return self._latest_shared
        self._latest = max(self._latest, self._latest_shared, time.time())
        return self._latest

    def _note_answer(self, dealing: Dealing, outcome: Outcome, *, about_files: bool) -> None:
        if self.is_first() and not self.files.place % 2:
            self._record.add_answer(self.files.place, dealing.key, outcome, about_files=about_files)
        elif self.is_first() and (not about_files or outcomes.is_error(outcome) or outcome[1] is False):
            self._unrecorded.append((dealing.key, outcome))

    def _record_hooks_answers(self) -> None:
        while self._unrecorded:
            self._record.add_answer(self.files.place, *self._unrecorded.pop(), about_files=False)

    @contextlib.contextmanager
    def _telling(self, dealing: Dealing) -> Iterator[list[Outcome]]:
        told: list[Outcome] = []
        try:
            yield told
        finally:
            if self._tells:
                self._relay.tell(dealing.site, dealing.subject, told[0] if told else NOT_SHARED)

    def _begin_change(self, dealing: Dealing, paths: list[str]) -> Outcome | None:
        """Returns rank 0's outcome, if this rank follows it in this change."""
        if self._unrecorded and any(map(self.files.is_new_here, paths)):
            self._record_hooks_answers()
        if self._tells:
            self._relay.wait_for_others()
        if self._relay.is_over and self.is_led and not self.is_first():
            return _LEFT_OUT
        heard = self._relay.hear(dealing.site, dealing.subject) if self._hears else None
        if self._hears and self._relay.has_lost_rank_zero:
            self._give_up("rank 0 was lost while it wrote the script's files")
        if self._hears and not heard and any(map(self.files.is_left_to_others, paths)):
            return _LEFT_OUT
        return heard

    def _end_change(self, dealing: Dealing, outcome: Outcome) -> None:
        if self.is_led and self.is_first() and not self.files.place % 2 and dealing.key not in self._record.answers:
            self._record.add_answer(self.files.place, dealing.key, outcome, about_files=outcomes.is_error(outcome))
            self._record.flush()

    def change(self, site: Site, change: Change, perform: Callable[[], Json]) -> Parsed:
        """Makes a change on each disk once. Returns None in place of a result that no process has told."""
        with self.unseen():
            files, paths = self.files, list(change.targets)
            dealing = self._dealing(site, *paths)
            heard = self._begin_change(dealing, paths)
            if self._hears and not heard and files.takes_from_others(change):
                heard = _LEFT_OUT
            if heard and (outcomes.is_error(heard) or all(map(files.disks.is_shared, paths))):
                for path in paths:
                    files.note_passed(path)
                    self.writings.drop_shadow(path) if change.kind != "facts" else None
                if change.source:
                    if shadow := files.shadows.pop(change.source, None):
                        files.shadows[paths[0]] = shadow
                    files.discard_own(change.source)
                return outcomes.value(heard)
            recorded = self._record.answers.get(dealing.key) if self.is_led else None
            is_lenient = self.is_led or not files.place % 2
            with self._telling(dealing) as told:
                if recorded and outcomes.is_error(recorded):
                    told.append(recorded)
                else:
                    made = outcomes.of(
                        lambda: files.make(change, perform, was_done=bool(recorded), is_lenient=is_lenient)
                    )
                    told.append(heard or (recorded if recorded and made[1] is None else made))
            self._end_change(dealing, told[0])
            return outcomes.value(told[0])

    def save(
        self, site: Site, path: str, make: Callable[[], T], instead: Callable[[], T], beside: Sequence[str] = ()
    ) -> T:
        """`change`, for a file that `make` writes. A process that leaves that out gets the result of `instead`."""
        results: list[T] = []
        self.change(site, Change("file", [path, *beside]), lambda: results.append(make()))
        return results[0] if results else instead()

    def write(
        self,
        site: Site,
        path: str,
        mode: Mode,
        open_at: Callable[[str, Mode], T],
        *,
        is_read_too: bool = False,
        is_database: bool = False,
    ) -> tuple[T, Writing, Callable[[], None]]:
        """Calls `open_at` with the path or with a sink. The function that it returns is for when that is closed."""
        with self.unseen():
            dealing, opened = self._dealing(site, path), list[tuple[T, Writing]]()
            if mode == "r+":  # rank 0 may still be filling it through a map
                self.in_turn(site._replace(name=f"before {site.name}"), lambda: None)
            # Rank 0 opens it only once the others have come here, and so after they have copied it.
            sink = self.writings.sink(path, mode, is_read_too) if self._hears else ""
            heard = self._begin_change(dealing, [path])
            recorded = self._record.answers.get(dealing.key) if self.is_led else None

            def begin() -> Json:
                """Returns whether the file is another program's, for the ranks that have a disk of their own."""
                is_foreign = None
                if mode != "a" and self.files.is_new_here(path) and not self.files.disks.is_shared(path):
                    if heard:
                        self.files.foreign_on_rank_zero[path] = bool(heard[1])
                    is_foreign = self._tells and self.files.is_foreign(path)
                if heard and self.files.disks.is_shared(path):
                    writing = self.writings.begin_as_follower(path, mode, sink or self.writings.sink(path, mode, False))
                else:
                    was_done = bool(recorded) or bool(heard and mode == "x")
                    writing = self.writings.begin(
                        path,
                        mode,
                        is_led=self.is_led,
                        was_done=was_done,
                        is_read_too=is_read_too,
                        is_database=is_database,
                    )
                opened.append((open_at(writing.target, writing.mode), writing))
                self.writings.opened(writing)
                return is_foreign

            with self._telling(dealing) as told:
                known = heard or recorded
                told.append(known if known and outcomes.is_error(known) else outcomes.of(begin))
            self._end_change(dealing, told[0])
            outcomes.value(told[0])
        file, writing = opened[0]  # nothing else may hold the file, which a script can leave to be closed by its end
        return file, writing, functools.partial(self._close, dealing, writing, is_heard=bool(heard))

    def _close(self, dealing: Dealing, writing: Writing, *, is_heard: bool) -> None:
        is_followed = self.scope.is_followed
        with self.unseen():
            is_shadowed, site = self.writings.end(writing), f"close {dealing.site}"
            if is_followed and self._tells:
                self._relay.tell(site, dealing.subject, ["value", is_shadowed])
            heard = self._relay.hear(site, dealing.subject) if is_followed and is_heard and self._hears else None
            if writing.is_follower and writing.mode != "a" and not (heard and heard[1]):
                self.writings.drop_shadow(writing.path)
            if writing.is_follower and heard:
                nfs.refresh_parent(writing.path)

    def read(self, site: Site, path: str, open_at: Callable[[str], T], *, is_model: bool = False) -> T:
        """Calls `open_at` with the version of the file that the script first found here."""
        if self.is_led and not is_model:

            def look() -> None:
                os.stat(path)

            self.ask(site, look, path)
        with self.unseen():
            return open_at(self.files.to_read(path, is_model=is_model) if self.is_led or is_model else path)

    def in_turn(self, site: Site, action: Callable[[], object]) -> bool:
        """Rank 0 calls `action` if other ranks follow it, and they wait for that. Returns whether it was called."""
        with self.unseen():
            dealing = self._dealing(site)
            if is_called := self._tells:
                with self._telling(dealing):
                    action()
            elif self._hears:
                self._relay.hear(dealing.site, dealing.subject)
            return is_called

    def once(self, site: Site | None, make: Callable[[], Json]) -> Parsed:
        """`ask`, for something that is made outside and must not be made again even if a kill comes at once."""
        if not site:
            return make()
        made = self.ask(site, make)
        with self.unseen():
            self._record_hooks_answers()
            self._record.sync()
        return made
