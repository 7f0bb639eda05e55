"""Opening a compressed file for writing."""

import bz2
import contextlib
import functools
import gzip
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from rerail.frameworks.replacement import Replacement
from rerail.outside.dealings import Dealings
from rerail.outside.members import Members
from rerail.outside.patches import wrapping

_PACKERS: dict[type, Callable[..., bytes]] = {
    gzip.GzipFile: functools.partial(gzip.compress, mtime=0),
    bz2.BZ2File: bz2.compress,
}
_OPTIONS = "compresslevel", "format", "check", "preset", "filters"

with contextlib.suppress(ImportError):  # Python may be built without it
    import lzma

    _PACKERS[lzma.LZMAFile] = lzma.compress


def replacements(dealings: Dealings) -> Iterator[Replacement]:
    for kind, pack in _PACKERS.items():
        yield wrapping.method(kind, "__init__", functools.partial(_open, dealings, pack))


def _open(
    dealings: Dealings,
    pack: Callable[..., bytes],
    usual: Callable[..., None],
    writer: Any,
    *more: object,
    **named: object,
) -> None:
    usual(writer, *more, **named)
    file = vars(writer).get("fileobj", vars(writer).get("_fp"))
    writing = next((each for each in list(dealings.writings.open) if each.file() is file), None)
    if writing and writer.writable():
        given = inspect.signature(usual).bind(writer, *more, **named).arguments
        options = {name: given[name] for name in _OPTIONS if given.get(name) is not None}
        writing.members = Members(writer, functools.partial(pack, **options))
