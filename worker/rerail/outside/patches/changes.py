"""Making, copying, moving, unpacking and removing files and folders."""

import functools
import os
import pathlib
import shutil
import tarfile
import tempfile
import uuid
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.lib.io import file_io

from rerail.aliases import Json
from rerail.frameworks.replacement import Replacement
from rerail.outside.dealings import Dealings
from rerail.outside.files import Change, Kind
from rerail.outside.patches import wrapping
from rerail.rundir.stores import is_url

Targets = Callable[[Callable[[int], Any]], list[Any]]
"""From a call's arguments, by their places, to the paths that it changes."""

_OF_PYTHON: list[tuple[object, str, Kind, int]] = [
    (os, "mkdir makedirs", "folder", 0),
    (os, "remove unlink rmdir removedirs", "removal", 0),
    (os, "rename replace renames", "move", 1),
    (os, "symlink link", "entry", 1),
    (os, "chmod utime", "facts", 0),
    (shutil, "rmtree", "removal", 0),
    (shutil, "copytree", "tree", 1),
    (shutil, "copyfile", "file", 1),
    (shutil, "copymode copystat", "facts", 1),
]
_OF_GFILE: list[tuple[str, Kind, int]] = [
    ("create_dir_v2 recursive_create_dir_v2", "folder", 0),
    ("delete_file_v2 delete_recursively_v2", "removal", 0),
    ("rename_v2", "move", 1),
    ("copy_v2", "file", 1),
    ("atomic_write_string_to_file", "file", 0),
]


def changing(dealings: Dealings, kind: Kind, targets: Targets) -> wrapping.Wrapper:
    """A move's first argument is its source. A result that is a path is passed on, and any other is taken for None."""

    def change(usual: Callable[..., object], *positional: object, **named: object) -> object:
        site = dealings.site(usual.__name__)
        if not site or any(name.endswith("dir_fd") and value is not None for name, value in named.items()):
            return usual(*positional, **named)
        with dealings.unseen():
            given = targets(lambda place: wrapping.argument(usual, place, positional, named))
        if not (paths := [path for each in given if (path := dealings.path(site, each))]):
            with dealings.unseen():
                return usual(*positional, **named)
        source = os.fsdecode(wrapping.argument(usual, 0, positional, named)) if kind == "move" else None
        source = source and (source if is_url(source) else os.path.abspath(source))

        def perform() -> Json:
            result = usual(*positional, **named)
            return os.fsdecode(result) if isinstance(result, (str, os.PathLike)) else None

        result = dealings.change(site, Change(kind, paths, source), perform)
        return given[0] if result == os.fsdecode(given[0]) else result

    return change


def at(place: int) -> Targets:
    return lambda argument: [argument(place)]


def replacements(dealings: Dealings) -> Iterator[Replacement]:
    for module, names, kind, place in _OF_PYTHON:
        for name in names.split():
            yield from wrapping.function(module, name, changing(dealings, kind, at(place)))
    for names, kind, place in _OF_GFILE:
        for name in names.split():
            yield from wrapping.function(file_io, name, changing(dealings, kind, at(place)), tf.io.gfile)
    yield from wrapping.function(shutil, "move", _into_folder(changing(dealings, "move", at(1))))
    yield Replacement(shutil, "_UNPACK_FORMATS", _with_zip(changing(dealings, "tree", _of_zip_file)))
    yield wrapping.method(pathlib.Path, "touch", changing(dealings, "entry", at(0)))
    for archive, names_in in ((zipfile.ZipFile, zipfile.ZipFile.namelist), (tarfile.TarFile, tarfile.TarFile.getnames)):
        yield wrapping.method(archive, "extractall", changing(dealings, "tree", _of_archive(names_in)))
    yield from wrapping.function(tempfile, "mkdtemp", functools.partial(_make_temporary, dealings))
    yield from wrapping.function(tempfile, "_mkstemp_inner", functools.partial(_make_temporary_file, dealings))


def _make_temporary_file(
    dealings: Dealings, usual: Callable[..., tuple[int, str]], *positional: object
) -> tuple[int, str]:
    """Each rank has one of its own."""
    descriptor, name = usual(*positional)
    if path := dealings.path(dealings.site("mkstemp"), name):
        dealings.files.own([path])
    return descriptor, name


def _into_folder(move: wrapping.Wrapper) -> wrapping.Wrapper:
    """Whether the target is a folder is a question like any other."""

    def move_into(usual: Callable[..., object], src: str, dst: str, *more: object, **named: object) -> object:
        if os.path.isdir(dst) and not os.path.exists(
            inside := os.path.join(dst, os.path.basename(os.path.normpath(src)))
        ):
            dst = inside
        return move(usual, src, dst, *more, **named)

    return move_into


def _tops(folder: str | None, names: list[str]) -> list[str]:
    return [
        os.path.join(folder or ".", top) for top in sorted({os.path.normpath(name).split("/")[0] for name in names})
    ]


def _of_archive(names_in: Callable[[Any], list[str]]) -> Targets:
    return lambda argument: _tops(argument(1), names_in(argument(0)))


def _of_zip_file(argument: Callable[[int], Any]) -> list[Any]:
    if not zipfile.is_zipfile(argument(0)):
        return [argument(1)]
    with zipfile.ZipFile(argument(0)) as archive:
        return _tops(argument(1), archive.namelist())


def _with_zip(unpack: wrapping.Wrapper) -> dict[str, object]:
    formats = dict(vars(shutil)["_UNPACK_FORMATS"])
    suffixes, usual, *rest = formats["zip"]
    return formats | {"zip": (suffixes, lambda *given, **named: unpack(usual, *given, **named), *rest)}


def _make_temporary(dealings: Dealings, usual: Callable[..., object], *positional: object, **named: object) -> object:
    """The script's own has one name on all ranks and in all sessions, since it may keep its best weights there."""
    site = dealings.site("mkdtemp")
    suffix, prefix, parent = (wrapping.argument(usual, place, positional, named) for place in range(3))
    if not site or site.through_library or not dealings.is_led or bytes in map(type, (suffix, prefix, parent)):
        with dealings.unseen():
            return usual(*positional, **named)
    name = f"{'tmp' if prefix is None else prefix}{dealings.ask(site, lambda: uuid.uuid4().hex[:12])}{suffix or ''}"
    os.mkdir(path := os.path.abspath(os.path.join(parent or tempfile.gettempdir(), name)), 0o700)
    return path
