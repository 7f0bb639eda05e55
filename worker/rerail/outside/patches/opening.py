"""Opening files: Python's `open`, and the writers of TensorFlow and HDF5, which are given paths."""

import builtins
import bz2
import contextlib
import functools
import io
import mmap
import os
import sys
import tarfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
import tensorflow as tf
from tensorflow.python.lib.io import file_io
from tensorflow.python.ops import gen_logging_ops, summary_ops_v2

from rerail.frameworks.replacement import Replacement
from rerail.outside import whole_files
from rerail.outside.dealings import Dealings
from rerail.outside.files import Change
from rerail.outside.handles import Hdf5, Map, Records
from rerail.outside.patches import wrapping
from rerail.outside.writing import Mode, Writing, after_closing
from rerail.rundir.stores import is_url
from rerail.session import call_site

_HDF5_MODES: dict[str, Mode] = {"w": "w", "w-": "x", "x": "x", "a": "r+", "r+": "r+"}


def replacements(dealings: Dealings) -> Iterator[Replacement]:
    def given(wrapper: wrapping.Wrapper) -> wrapping.Wrapper:
        return functools.partial(wrapper, dealings)

    yield from wrapping.function(io, "open", given(_open), builtins, tarfile, bz2)
    yield wrapping.method(file_io.FileIO, "__init__", given(_make_gfile))
    yield wrapping.method(file_io.FileIO, "close", given(_close_gfile))
    yield wrapping.method(file_io.FileIO, "_prewrite_check", given(_open_gfile))
    yield wrapping.method(file_io.FileIO, "_preread_check", given(_read_gfile))
    yield from wrapping.function(gen_logging_ops, "print_v2", given(_print))
    yield wrapping.method(tf.io.TFRecordWriter, "__init__", given(_open_records))
    for name in ("write", "flush"):
        yield wrapping.method(tf.io.TFRecordWriter, name, _through_successor)
    yield Replacement(np.memmap, "__new__", staticmethod(functools.partial(_map, dealings, np.memmap.__new__)))
    yield Replacement(mmap, "mmap", _followed_maps(dealings))
    yield wrapping.method(h5py.File, "__init__", given(_open_hdf5))
    for kind in (tf.io.TFRecordWriter, h5py.File):
        yield wrapping.method(kind, "close", _close)
    yield wrapping.method(tf.io.TFRecordWriter, "__exit__", _close)
    yield from wrapping.function(summary_ops_v2, "create_file_writer_v2", given(_open_summaries))
    yield from wrapping.function(tf.summary, "create_file_writer", given(_open_summaries))


def _open(
    dealings: Dealings, usual: Callable[..., IO[Any]], file: object, mode: Any = "r", *more: object, **named: object
) -> object:
    kind = isinstance(mode, str) and next((letter for letter in "wxa" if letter in mode), "r+" if "+" in mode else "r")
    if not kind or len(more) > 5 or named.get("opener") or dealings.scope.is_own:
        return usual(file, mode, *more, **named)
    if kind == "w" and "b" in mode and not (dealings.scope.is_followed or dealings.knows_rank):
        return _open_whole(dealings, usual, file, mode, *more, **named)
    site = dealings.site("open")
    if not (site and (path := dealings.path(site, file))) or is_url(path):
        return usual(file, mode, *more, **named)

    def open_at(target: str, instead: str = "") -> IO[Any]:
        """The file keeps the name that it was given."""
        opener = None if target == path else lambda _, flags: os.open(target, flags, 0o666)
        return usual(file, mode.replace("x", instead or "x"), *more, **named | {"opener": opener})

    if kind == "r":
        return dealings.read(site, path, open_at)
    opened, writing, on_close = dealings.write(site, path, kind, open_at, is_read_too="+" in mode)  # type: ignore[arg-type]
    dealings.writings.follow(writing, opened, on_close, dealings.unseen)
    return opened


def _open_whole(
    dealings: Dealings, usual: Callable[..., IO[Any]], file: object, *more: object, **named: object
) -> object:
    """Every rank's threads and children write their files themselves. Each appears whole, when it is closed."""
    with dealings.unseen():
        site = call_site.innermost("open")
        path = dealings.path(site, file) if site and site.is_the_scripts else None
        if not path or is_url(path) or (os.path.lexists(path) and (os.path.islink(path) or not os.path.isfile(path))):
            return usual(file, *more, **named)
    unfinished = whole_files.unfinished_name(path)
    opened = usual(file, *more, **named | {"opener": lambda _, flags: os.open(unfinished, flags, 0o666)})

    def finish() -> None:
        with dealings.unseen():
            whole_files.put_in_place(unfinished, path)

    after_closing(opened, finish)
    return opened


class _Appender:
    """What a `GFile` writes through."""

    def __init__(self, file: IO[bytes]) -> None:
        self.append, self.flush, self.tell, self.close = file.write, file.flush, file.tell, file.close


@contextlib.contextmanager
def _failing_as_gfile(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise tf.errors.NotFoundError(None, None, f"{name}; {error.strerror}") from None


def _make_gfile(
    dealings: Dealings, usual: Callable[..., None], gfile: file_io.FileIO, *more: object, **named: object
) -> None:
    """Only its first write empties the file. After a resume, that would take away what the earlier sessions wrote."""
    usual(gfile, *more, **named)
    site = dealings.site("GFile") if "w" in gfile.mode else None
    if site and (path := dealings.path(site, gfile.name)) and not is_url(path):
        alone, by_rank = dealings.scope.alone, dealings.scope.by_rank

        def open_now(unopened: file_io.FileIO) -> None:
            with dealings.scope.followed(alone=alone, by_rank=by_rank), contextlib.suppress(OSError, tf.errors.OpError):
                unopened._prewrite_check()  # if it fails, the script's first write tries again

        dealings.unopened[gfile] = open_now


def _close_gfile(dealings: Dealings, usual: Callable[..., None], gfile: file_io.FileIO) -> None:
    dealings.unopened.pop(gfile, None)
    usual(gfile)


def _open_gfile(dealings: Dealings, usual: Callable[..., None], gfile: file_io.FileIO) -> None:
    site = None if gfile._writable_file or not gfile._write_check_passed else dealings.site("GFile")
    if not (site and (path := dealings.path(site, gfile.name))):
        usual(gfile)
    elif is_url(path):
        dealings.change(site, Change("file", [path]), lambda: usual(gfile))
        gfile._writable_file = gfile._writable_file or _Appender(io.BytesIO())
    else:
        with _failing_as_gfile(gfile.name):
            gfile._writable_file = _Appender(open(path, "ab" if "a" in gfile.mode else "wb"))  # noqa: SIM115


def _read_gfile(dealings: Dealings, usual: Callable[..., None], gfile: file_io.FileIO) -> None:
    site = None if gfile._read_buf or not gfile._read_check_passed else dealings.site("GFile")
    if not (site and (path := dealings.path(site, gfile.name))) or is_url(path):
        return usual(gfile)

    def open_at(target: str) -> None:
        if target != path:
            gfile._FileIO__name = target
        usual(gfile)

    with _failing_as_gfile(gfile.name):
        return dealings.read(site, path, open_at)


def _print(
    dealings: Dealings,
    usual: Callable[..., object],
    text: object,
    output_stream: str = "stderr",
    end: str = "\n",
    name: str | None = None,
) -> object:
    """The op of `tf.print`. In a graph it is no dealing."""
    if not (dealings.scope.is_followed and tf.executing_eagerly() and str(output_stream).startswith("file://")):
        return usual(text, output_stream, end, name)
    with tf.io.gfile.GFile(output_stream.removeprefix("file://"), "ab") as file:
        file.write(tf.convert_to_tensor(text).numpy() + tf.compat.as_bytes("\n" if end is None else end))
    return None


def _open_records(
    dealings: Dealings, usual: Callable[..., None], writer: tf.io.TFRecordWriter, path: object, options: object = None
) -> None:
    def open_at(target: object, _: Mode = "w") -> None:
        usual(writer, target, options)

    site = dealings.site("TFRecordWriter")
    if not (site and (full := dealings.path(site, path))):
        open_at(path)
    elif is_url(full):
        dealings.save(site, full, lambda: open_at(path), instead=lambda: open_at(os.devnull))
    else:
        _, writing, writer.rerail_on_close = dealings.write(site, full, "w", open_at)
        writer.rerail_handle = Records(writer, writing.target, options)
        dealings.holdings.add(writing, writer.rerail_handle)


def _through_successor(usual: Callable[..., object], writer: object, *more: object, **named: object) -> object:
    if handle := vars(writer).get("rerail_handle"):
        handle.writes += usual.__name__ == "write"
        writer = handle.successor or writer
    return usual(writer, *more, **named)


def _map(
    dealings: Dealings,
    usual: Callable[..., Any],
    kind: type,
    filename: Any,
    dtype: object = np.uint8,
    mode: str = "r+",
    offset: int = 0,
    shape: object = None,
    order: str = "C",
) -> object:
    """Opens the file for NumPy, so that it counts as the script's own and not as a library's cache."""
    letters = {"r+": "r+b", "readwrite": "r+b", "w+": "w+b", "write": "w+b"}.get(mode)
    is_valid = letters == "r+b" or shape is not None
    if not (letters and is_valid and dealings.scope.is_followed and isinstance(filename, (str, os.PathLike))):
        return usual(kind, filename, dtype, mode, offset, shape, order)
    with open(filename, letters) as file:
        array = usual(kind, file, dtype, mode, offset, shape, order)
        if isinstance(filename, Path):
            array.filename = filename.resolve()
    return array


def _followed_maps(dealings: Dealings) -> type[mmap.mmap]:
    """Stands in for `mmap.mmap`, which `np.memmap` calls too."""
    usual = mmap.mmap

    class Kind(type):
        def __instancecheck__(cls, thing: object) -> bool:
            return isinstance(thing, usual) if cls is Followed else super().__instancecheck__(thing)

    class Followed(usual, metaclass=Kind):  # type: ignore[misc, valid-type]
        def __new__(cls, *positional: Any, **named: Any) -> "Followed":
            memory: Followed = super().__new__(cls, *positional, **named)
            if dealings.scope.is_followed:
                _follow_map(dealings, memory, *positional, **named)
            return memory

    return Followed


def _follow_map(
    dealings: Dealings,
    memory: mmap.mmap,
    fileno: int,
    length: int,
    flags: int = mmap.MAP_SHARED,
    prot: int = mmap.PROT_WRITE,
    access: int = mmap.ACCESS_DEFAULT,
    offset: int = 0,
    **_: object,
) -> None:
    if access not in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE) or not (
        flags & mmap.MAP_SHARED and prot & mmap.PROT_WRITE
    ):
        return
    for writing in dealings.writings.open:
        if (file := writing.file()) and not file.closed and file.fileno() == fileno:
            writing.is_mapped = True
            dealings.holdings.add(writing, Map(memory, writing.target, offset))
            weakref.finalize(memory, _unmapped, dealings, writing, os.getpid()).atexit = False


def _unmapped(dealings: Dealings, writing: Writing, own_pid: int) -> None:
    if os.getpid() == own_pid and dealings.scope.is_followed and not writing.is_sunk:
        with dealings.unseen():
            dealings.files.note_left(writing.path, is_held=True)  # another map of it may be left


def _open_hdf5(
    dealings: Dealings,
    usual: Callable[..., None],
    file: h5py.File,
    name: object,
    mode: str = "r",
    *more: object,
    **named: object,
) -> None:
    site = dealings.site("h5py")
    if not (site and (path := dealings.path(site, name))):
        return usual(file, name, mode, *more, **named)

    def open_at(target: str, instead: str = "") -> None:
        usual(file, name if target == path else target, "w" if instead == "w" else mode, *more, **named)

    if mode not in _HDF5_MODES:
        return dealings.read(site, path, open_at)
    kind = _HDF5_MODES[mode]
    _, writing, file.rerail_on_close = dealings.write(site, path, kind, open_at, is_read_too=kind == "r+")
    dealings.holdings.add(writing, Hdf5(file, writing.target, named))
    return None


def _close(usual: Callable[..., object], writer: object, *more: object) -> object:
    result = usual(writer, *more)
    if (handle := vars(writer).get("rerail_handle")) and handle.successor:
        handle.successor.close()
    vars(writer).pop("rerail_on_close", lambda: None)()
    return result


def _open_summaries(
    dealings: Dealings, usual: Callable[..., object], logdir: object, *more: object, **named: object
) -> object:
    """Each session of rank 0's adds a file of events to the folder."""
    if (site := dealings.site("summaries")) and (path := dealings.path(site, logdir)):
        with dealings.unseen(), contextlib.suppress(OSError):
            if dealings.is_led and not dealings.is_first():
                logdir = dealings.files.new_sink(path)
            else:
                dealings.files.note(path)
    with dealings.unseen():
        return usual(logdir, *more, **named)


def of_sqlite(dealings: Dealings, wait_for_rank: Callable[[], None]) -> Iterator[Replacement]:
    """The other ranks work on copies of the database."""

    def connect(usual: Callable[..., object], database: object, *more: object, **named: object) -> object:
        site = None if str(database).startswith((":memory:", "file:")) else dealings.site("sqlite")
        if not (site and dealings.is_led and (path := dealings.path(site, database))):
            return usual(database, *more, **named)
        wait_for_rank()

        def open_at(target: str, _: Mode) -> object:
            return usual(path if dealings.is_first() else target, *more, **named)

        return dealings.write(site, path, "r+", open_at, is_read_too=True, is_database=True)[0]

    yield from wrapping.function(sys.modules["sqlite3"], "connect", connect, sys.modules["sqlite3.dbapi2"])
