"""Questions about files: whether a path exists, its facts, and what a folder holds."""

import contextlib
import functools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

import tensorflow as tf
from tensorflow.python.lib.io import file_io

from rerail.aliases import Json, Parsed
from rerail.frameworks.replacement import Replacement
from rerail.outside import outcomes
from rerail.outside.dealings import Dealings
from rerail.outside.outcomes import Outcome
from rerail.outside.patches import wrapping
from rerail.rundir.names import UNFINISHED_SAVE

_TIMES = "st_atime", "st_mtime", "st_ctime"
_FURTHER_FACTS = *_TIMES, *(f"{name}_ns" for name in _TIMES), "st_blksize", "st_blocks"
_OF_GFILE = "length", "mtime_nsec", "is_directory"


def replacements(dealings: Dealings) -> Iterator[Replacement]:
    def question(
        encode: Callable[[Any], Json], decode: Callable[[Any, Parsed], Any], *, lists: bool = False
    ) -> wrapping.Wrapper:
        def ask(usual: Callable[..., object], *positional: object, **named: object) -> object:
            if not dealings.scope.is_followed or named.get("dir_fd") is not None:
                return usual(*positional, **named)
            given = wrapping.argument(usual, 0, positional, named)
            given, site = "." if lists and given is None else given, dealings.site(usual.__name__)
            if isinstance(given, bytes) or not (site and (path := dealings.path(site, given))):
                return usual(*positional, **named)

            def find_out() -> Json:
                return encode(usual(*positional, **named))

            revise = functools.partial(_still_listed if lists else _still_there, dealings, path, find_out)
            return decode(given, dealings.ask(site, find_out, path, revise))

        return ask

    whether = question(bool, lambda _, answer: answer)
    which = question(_names, lambda _, names: list(names), lists=True)
    for name in ("stat", "lstat"):
        yield from wrapping.function(os, name, question(_encode_facts, _decode_facts))
    yield from wrapping.function(os, "access", whether)
    yield from wrapping.function(os, "listdir", which)
    yield from wrapping.function(os, "scandir", question(_encode_entries, _Entries, lists=True))

    of_gfile = {
        **dict.fromkeys(["file_exists_v2", "is_directory_v2"], whether),
        **dict.fromkeys(["list_directory_v2", "get_matching_files_v2"], which),
        "stat_v2": question(
            lambda facts: {name: getattr(facts, name) for name in _OF_GFILE},
            lambda _, facts: types.SimpleNamespace(**facts),
        ),
    }
    for name, wrapper in of_gfile.items():
        yield from wrapping.function(file_io, name, wrapper, tf.io.gfile)


def _still_there(dealings: Dealings, path: str, find_out: Callable[[], Json], told: Outcome) -> Outcome:
    if outcomes.is_error(told) or not told[1] or dealings.files.was_touched(path):
        return told
    now = outcomes.of(find_out)
    return now if outcomes.is_error(now) or not now[1] else told


def _still_listed(dealings: Dealings, path: str, find_out: Callable[[], Json], told: Outcome) -> Outcome:
    if outcomes.is_error(told):
        return told
    now, files = outcomes.of(find_out), dealings.files
    if outcomes.is_error(now):
        return told if files.was_touched(path) else now
    present = set(map(_name_of, now[1]))
    gone = {name for name in map(_name_of, told[1]) if name not in present}
    gone = {name for name in gone if not any(map(files.was_touched, (os.path.join(path, name), os.path.abspath(name))))}
    return ["value", [entry for entry in told[1] if _name_of(entry) not in gone]]


def _name_of(entry: Parsed) -> str:
    return entry if isinstance(entry, str) else str(entry[0])


def _names(names: list[str]) -> list[str]:
    return [name for name in names if UNFINISHED_SAVE not in name]


def _encode_facts(facts: os.stat_result) -> Json:
    return [*facts, *(getattr(facts, name) for name in _FURTHER_FACTS)]


def _decode_facts(_: object, facts: list[float]) -> os.stat_result:
    count = len(facts) - len(_FURTHER_FACTS)
    return os.stat_result(facts[:count], dict(zip(_FURTHER_FACTS, facts[count:], strict=True)))


def _encode_entries(entries: Any) -> Json:
    with entries:
        found = (entry for entry in entries if UNFINISHED_SAVE not in entry.name)
        return [[item.name, "d" * item.is_dir() + "f" * item.is_file() + "l" * item.is_symlink()] for item in found]


class _Entry(os.PathLike[str]):
    """What `os.scandir` gives."""

    def __init__(self, folder: str, name: str, kinds: str) -> None:
        self.name, self.path, self._kinds = name, os.path.join(folder, name), kinds

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return "d" in self._kinds and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return "f" in self._kinds and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return "l" in self._kinds

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    def __init__(self, folder: str | os.PathLike[str], entries: list[list[str]]) -> None:
        self._left = (_Entry(os.fspath(folder), *entry) for entry in entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._left)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._left.close()
