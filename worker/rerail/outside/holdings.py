"""Files that a library holds open during a stage. A script that is run again lacks what hooks have written to them."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass

from rerail.errors import RerailError
from rerail.outside.files import Files
from rerail.outside.handles import Handle
from rerail.outside.writing import Writing, Writings

NO_COPY = "callbacks may have written to {} while it was open, and there is no copy to continue it from"
_UNKEPT, _CLOSED = "", "closed"
Marks = Mapping[str, str | None]
"""For each file its copy, None if hooks have not written to it, `_UNKEPT`, or `_CLOSED` if a hook has closed it."""


@dataclass(eq=False)
class _Holding:
    writing: Writing
    handle: Handle
    key: str
    fingerprint: object = None
    """None while no hooks run."""
    is_filled: bool = False
    """Whether hooks have written to it, in this process or an earlier one."""


class Holdings:
    """One that hooks have filled is copied at each checkpoint, for each newcomer, and at the end of each stage."""

    def __init__(self, files: Files, writings: Writings) -> None:
        self._files, self._writings = files, writings
        self._all: list[_Holding] = []
        self._closed: set[str] = set()
        self._finished: tuple[str, int] | None = None
        """A file that was closed before the step at which this stage has resumed, and that step."""

    def add(self, writing: Writing, handle: Handle) -> None:
        if writing.is_led and not writing.place % 2:
            key = f"{self._files.disks.name(writing.path)}\0{writing.place} {handle.part}"
            self._all.append(_Holding(writing, handle, key))
            self._closed.discard(key)

    def _open(self) -> list[_Holding]:
        """A map outlasts the file object that it was made from."""
        before, self._all = self._all, []
        for held in before:
            if (held.writing.is_mapped or held.writing in self._writings.open) and held.handle.is_open():
                self._all.append(held)
            elif held.fingerprint is not None:
                self._closed.add(held.key)
        return self._all

    def note_left(self, *, is_held: bool) -> None:
        for held in self._open():
            if not held.writing.is_sunk:
                self._files.note_left(held.writing.path, is_held=is_held)

    def watch(self) -> None:
        """Before hooks run."""
        for held in self._open():
            if held.fingerprint is None:
                held.fingerprint = held.handle.fingerprint()
        self.note_left(is_held=True)

    def stop_watching(self, *, stage_has_ended: bool, leads: bool) -> None:
        """The rank that `leads` is rank 0, or stands in for it."""
        files = self._files
        for held in self._open():
            if files.place % 2 and not files.catching_up:
                self._look(held)
                if stage_has_ended and leads and held.is_filled and (copy := self._store(held, "ends")):
                    files.record.add("kept", held.key, [files.place], copy)
                    files.record.flush()
            elif stage_has_ended and (kept := files.record.kept.get((held.key, files.place))):
                self._load(held, kept)
            held.fingerprint = None
        self._finished = None if stage_has_ended else self._finished

    def _look(self, held: _Holding) -> None:
        if (before := held.fingerprint) is not None:
            held.fingerprint = held.handle.fingerprint()
            held.is_filled |= before != held.fingerprint

    def _store(self, held: _Holding, group: str = "") -> str:
        with contextlib.suppress(OSError):
            return self._files.copies.store_held(held.handle.save, group) if held.handle.can_continue else _UNKEPT
        return _UNKEPT

    def _load(self, held: _Holding, copy: str) -> bool:
        with self._files.copies.held(copy) as version:
            if version:
                held.handle.load(version)
                held.is_filled = True
            return bool(version)

    def marks(self, step: int | None) -> Marks:
        """Each rank stores copies of its own, since it resumes from its own marks."""
        if self._finished and step not in (None, self._finished[1]):
            raise _refusal(self._finished[0])
        for held in self._open():
            self._look(held)
        self.note_left(is_held=True)
        copies = {held.key: self._store(held) if held.is_filled else None for held in self._all}
        return copies | dict.fromkeys(self._closed, _CLOSED)

    def marks_in_doubt(self) -> Marks:
        """For a checkpoint that has none. What was made anew is known to be whole only if it has been closed since."""
        files, marks = self._files, {}
        for held in self._open():
            if held.writing.mode == "w" and not held.writing.is_mapped:
                places = files.record.changed.get(files.disks.name(held.writing.path), ())
                marks[held.key] = _CLOSED if any(at >= files.place for at in places) else _UNKEPT
        return marks

    def that_stop_a_resume(self, marks: Marks) -> list[str]:
        return [held.writing.path for held in self._all if marks.get(held.key) == _UNKEPT]

    def settle(self, marks: Marks, step: int, shadows: Mapping[str, str]) -> None:
        """Gives each what it held at the marks, and has it go on in the real file if that is this rank's to write."""
        files = self._files
        self._closed = {key for key, copy in marks.items() if copy == _CLOSED}
        for held in self._open():
            writing, copy = held.writing, marks.get(held.key)
            is_own = files.is_first() or not files.disks.is_shared(writing.path)
            held.fingerprint = None
            if copy == _CLOSED:
                self._finished = (writing.path, step) if writing.place == files.place - 1 else self._finished
            elif copy is not None and not (copy and self._load(held, copy)):
                if is_own or writing.is_mapped:
                    raise _refusal(writing.path)
            elif writing.is_sunk and is_own:
                self._move(held, shadows)
        if files.place % 2:
            self.watch()

    def _move(self, held: _Holding, shadows: Mapping[str, str]) -> None:
        writing, files = held.writing, self._files
        path: str | None = writing.path
        if writing.is_mapped and writing not in self._writings.open:  # the script may have moved or removed it since
            path = next((name for name, sink in shadows.items() if sink == writing.target), None)
        if not held.handle.can_continue:
            writing.is_due = writing.mode == "w"
        elif path and os.path.isdir(os.path.dirname(path)):
            files.note_left(path, is_known=False)
            held.handle.move(path)
            writing.path = writing.target = path
            files.own([path], is_anew=False)


def _refusal(path: str) -> RerailError:
    return RerailError(
        f"the run cannot go on, because {NO_COPY.format(path)}: open it for each write, or start again with "
        "`rerail run --fresh`"
    )
