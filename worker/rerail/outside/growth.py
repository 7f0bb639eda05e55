"""Cutting off what a lost session has added to a file after the checkpoint, and nothing that another program has."""

import contextlib
import dataclasses
import hashlib
import json
import os
import uuid

from rerail.aliases import Json, Parsed
from rerail.outside.disks import Disks
from rerail.outside.record import Record
from rerail.rundir import mounts

_ABSENT = -1
_SIZE_OF_ENTRY = 128


@dataclasses.dataclass
class _Extent:
    """The bytes that the run has added to a file since it was last made anew."""

    token: str
    start: int
    floor: int
    """Another program's bytes lie before this."""
    end: int


class Growth:
    """Each growing file's extent is written to a small file before each addition."""

    def __init__(self, record: Record, disks: Disks) -> None:
        self._entries, self._disks = mounts.RewrittenFiles(record.local / "growth", record.make_folder), disks
        self._extents: dict[str, _Extent] = {}

    def begin(self, path: str) -> None:
        if path not in self._extents:
            size = _size(path)
            self._extents[path] = _Extent(uuid.uuid4().hex[:8], size, 0, max(size, 0))
            self._write(path)

    def forget(self, path: str) -> None:
        """The file is replaced or removed."""
        if self._extents.pop(path, None):
            self._entries.remove(self._entry(path))

    def before_adding(self, path: str, descriptor: int, count: int) -> None:
        if extent := self._extents.get(path):
            size = os.fstat(descriptor).st_size
            extent.floor, extent.end = size if size > extent.end else extent.floor, size + count
            self._write(path)

    def release(self, path: str) -> None:
        self._entries.close(self._entry(path))

    def marks(self) -> dict[str, Json]:
        return {self._disks.name(path): [extent.token, extent.end] for path, extent in self._extents.items()}

    def return_to(self, marks: dict[str, Parsed] | None, *, is_complete: bool) -> None:
        """Without `marks` nothing is cut. Unless `is_complete`, the extents may have been lost with a pod."""
        for text in self._entries.read().values():
            with contextlib.suppress(ValueError, TypeError):
                path = self._disks.path_of(os.fsdecode(text[_SIZE_OF_ENTRY:]))
                self._extents[path] = _Extent(*json.loads(text[:_SIZE_OF_ENTRY]))
        for name, (token, end) in (marks or {}).items():
            if not (is_complete and token):
                path = self._disks.path_of(name)
                self._extents.setdefault(path, _Extent(token, end, 0, _size(path)))
        for path, extent in list(self._extents.items()) if marks is not None else ():
            token, end = (marks or {}).get(self._disks.name(path), (None, None))
            self._cut(path, extent, end if token == extent.token else extent.start)

    def _cut(self, path: str, extent: _Extent, keep: int) -> None:
        size, start = _size(path), max(keep, extent.floor, 0)
        if keep == _ABSENT and not extent.floor and 0 <= size <= extent.end:
            os.remove(path)
            self.forget(path)
        elif start < min(size, extent.end):
            with mounts.stopping_if_refused(path), open(path, "r+b") as file:
                file.seek(extent.end)
                others = file.read()
                file.seek(start)
                file.write(others)
                file.truncate()
            extent.end = start
            self._write(path)
            self.release(path)

    def _entry(self, path: str) -> str:
        return hashlib.sha256(os.fsencode(self._disks.name(path))).hexdigest()[:20]

    def _write(self, path: str) -> None:
        entry = json.dumps(dataclasses.astuple(self._extents[path])).encode().ljust(_SIZE_OF_ENTRY)
        with contextlib.suppress(OSError):  # then a recovery leaves some lines twice
            self._entries.write(self._entry(path), entry + os.fsencode(self._disks.name(path)))


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return _ABSENT
