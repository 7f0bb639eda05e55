"""Files that the script opens for writing. A rank that must not write one writes a *sink* in its place."""

import contextlib
import functools
import os
import shutil
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

from rerail.aliases import Json
from rerail.outside import whole_files
from rerail.outside.files import Files
from rerail.outside.members import Members
from rerail.rundir import mounts

Mode = Literal["w", "x", "a", "r+"]


@dataclass(eq=False)
class Writing:
    """One file that is open."""

    path: str
    mode: Mode
    target: str
    """The path itself, or its sink."""
    is_led: bool
    """Whether one rank writes it for all."""
    place: int
    is_follower: bool = False
    """Whether rank 0 writes the real file meanwhile."""
    file: Callable[[], IO[Any] | None] = field(default=lambda: None)
    is_native: bool = True
    """Whether a library such as HDF5 holds it, which tells of no write and cannot be moved to the real file."""
    is_due: bool = False
    """Whether its sink is to become the real file."""
    is_mapped: bool = False
    """Whether it is written through memory, which goes on after it is closed."""
    members: Members | None = None
    """Of the compressor that writes to it."""

    @property
    def is_sunk(self) -> bool:
        return self.target != self.path


class Writings:
    """Those of one process."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.open: list[Writing] = []
        self.has_sunk = False
        """Whether this rank has written something that only rank 0 can have stored, since this was last cleared."""

    def begin_as_follower(self, path: str, mode: Mode, sink: str) -> Writing:
        self._files.note_passed(path)
        return Writing(path, mode, sink, True, self._files.place, is_follower=True)

    def begin(
        self, path: str, mode: Mode, *, is_led: bool, was_done: bool, is_read_too: bool, is_database: bool
    ) -> Writing:
        files = self._files
        is_again = files.catching_up and (was_done or files.was_touched(path)) and (is_led or mode in "wx")
        if mode == "x" and not (was_done or files.forgives(path, even_if_touched=False)):
            is_again = False
        elif mode == "x":
            mode = "w"
        if mode == "r+" and is_again and files.is_new_here(path) and files.is_as_found(path):
            files.own([path])  # this disk has yet to get the update
        elif mode == "r+" and is_led and not files.catching_up and (version := files.to_update(path)):
            files.begin_anew(path, version)
        elif mode == "w" and is_read_too and is_again and os.path.isfile(path) and files.may_replace(path):
            files.begin_anew(path, os.devnull)  # no sink, since a map such as `np.memmap` is filled after it is closed
        is_there = os.path.exists(path) and not files.owns(path)  # with all that the earlier process added to it
        if is_there and (is_again or (mode == "w" and files.is_foreign(path))):
            sink = self.sink(path, mode, is_read_too)
            files.note_passed(path)
            return Writing(path, mode, sink, is_led, files.place)
        files.before_replacing(path, is_remade=mode in "wx", undoable=is_led and mode != "a")
        if mode == "r+" and is_led:
            files.before_updating(path, is_database=is_database)
        files.note(path)
        if mode in "wx":
            files.growth.forget(path)
        elif mode == "a" and is_led and not files.catching_up and os.path.isdir(os.path.dirname(path)):
            files.follow_growth(path)
        return Writing(path, mode, path, is_led, files.place)

    def sink(self, path: str, mode: Mode, is_read_too: bool) -> str:
        files = self._files
        if mode not in "wx" and path in files.shadows:
            return files.shadows[path]
        sink, version = files.new_sink(path), (mode == "r+" and files.to_update(path)) or path
        if mode not in "wx" and is_read_too and os.path.exists(version):
            shutil.copyfile(version, sink)
        return sink

    def opened(self, writing: Writing) -> None:
        self.open.append(writing)
        if not writing.is_sunk and (writing.mode != "a" or (writing.is_led and self._files.catching_up)):
            self._files.own([writing.path], is_anew=writing.mode in "wx")

    def follow(self, writing: Writing, file: IO[Any], on_close: Callable[[], None], unseen: Callable[[], Any]) -> None:
        """Has Python's own file object tell of its writes and of its end. `unseen` is entered around that."""
        writing.file, descriptor, own_pid = weakref.ref(file), file.fileno(), os.getpid()
        writing.is_native = False

        def write(data: bytes) -> int:
            if writing.is_sunk:
                self.has_sunk = True
            elif os.getpid() == own_pid:
                with unseen():
                    self._files.note(writing.path)
                    self._files.growth.before_adding(writing.path, descriptor, memoryview(data).nbytes)
            return os.write(descriptor, data)

        _raw(file).write = write
        after_closing(file, on_close)

    def end(self, writing: Writing) -> bool:
        """Returns whether the file stays other than the script has written it, so that its reads go to the sink."""
        files, path = self._files, writing.path
        self.open.remove(writing)
        if writing.is_due and files.place not in files.record.changed.get(files.disks.name(path), ()):
            whole_files.replace(writing.target, path)  # no earlier process has come to close it
            os.remove(writing.target)
            writing.target = path
        if not writing.is_sunk:
            files.growth.release(path)
            if writing.is_native and writing.place != files.place:
                files.note(path)
            if not files.place % 2 and writing.mode in ("w", "r+"):
                files.note_left(path, is_known=not writing.is_mapped)
            return False
        if writing.is_mapped and not writing.is_follower:
            files.shadows[path] = writing.target
            return True
        is_whole = writing.mode in "wx" and writing.place == files.place
        if is_whole and not writing.is_follower:
            return files.settle_sink(path, writing.target)
        if is_whole or (writing.mode == "r+" and writing.place == files.place and files.copies.has_kept(path)):
            files.shadows[path] = writing.target  # on a follower, until rank 0 has said that the real file is the same
        elif files.shadows.get(path) != writing.target:
            Path(writing.target).unlink(missing_ok=True)
        return files.shadows.get(path) == writing.target

    def drop_shadow(self, path: str) -> None:
        if sink := self._files.shadows.pop(path, None):
            Path(sink).unlink(missing_ok=True)

    def flush(self) -> None:
        for writing in list(self.open):
            if file := writing.file():
                with contextlib.suppress(ValueError, RuntimeError, OSError):  # it is being closed, or the disk is full
                    if writing.members:
                        writing.members.end(file)
                    file.flush()

    def marks(self) -> dict[str, Json]:
        """Where each growing file ends."""
        self.flush()
        for writing in self.open:
            if writing.is_led and not writing.is_sunk and writing.file():
                self._files.follow_growth(writing.path)
        return self._files.growth.marks()

    def outdated(self) -> set[str]:
        """What hooks have written on another pod, and this process has begun anew. HDF5's open files must stay."""
        files, held = self._files, {writing.path for writing in self.open if writing.is_native}
        return {path for path in files.copies.carried - held if files.lacks_carried(path, files.place | 1)}

    def move_to_ends(self, paths: set[str]) -> None:
        for writing in self.open:
            if writing.path in paths and (file := writing.file()) and file.seekable():
                file.seek(0, os.SEEK_END)

    def leave_to_rank_zero(self) -> None:
        """On a newcomer of another rank, which has opened its files alone."""
        for writing in self.open:
            writing.is_follower |= writing.is_led and writing.is_sunk and self._files.disks.is_shared(writing.path)

    def attach(self, *, followers_too: bool) -> None:
        """From now on the open files go on at the ends of the real ones. Their buffers must have been flushed."""
        for writing in self.open:
            if writing.is_sunk and (file := writing.file()) and (followers_too or not writing.is_follower):
                if writing.is_led and not writing.is_follower:
                    self._files.follow_growth(writing.path)
                access = os.O_RDWR if file.readable() else os.O_WRONLY
                appends = os.O_APPEND if writing.mode == "a" or writing.is_follower or not writing.is_led else 0
                with mounts.stopping_if_refused(writing.path):
                    real = os.open(writing.path, access | os.O_CREAT | appends, 0o666)
                os.dup2(real, file.fileno(), inheritable=False)
                os.close(real)
                file.seek(0, os.SEEK_END)
                writing.is_follower = False
                if not writing.is_mapped:  # or else its map is still of the sink, until its holding is settled
                    Path(writing.target).unlink(missing_ok=True)
                    writing.target = writing.path


def after_closing(file: IO[Any], action: Callable[[], None]) -> None:
    """Also if the file is only dropped. A forked child's closing does not count."""
    raw, own_pid = _raw(file), os.getpid()
    # The garbage collector clears weak references before it closes a file. A strong one would keep an unbuffered open.
    held = weakref.ref(raw) if raw is file else functools.partial(lambda held_file: held_file, raw)

    def close() -> None:
        if (alive := held()) is not None and not alive.closed:
            vars(alive).pop("write", None)
            del alive.close
            alive.close()
            if os.getpid() == own_pid:
                action()

    raw.close = close


def _raw(file: IO[Any]) -> Any:
    return getattr(buffer := getattr(file, "buffer", file), "raw", buffer)
