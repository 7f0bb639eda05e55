"""Writing files on a file system that may be a mount of an object store, such as Mountpoint for S3.

There a file is written once, from its start. It cannot be appended to or renamed, nor be read until it is closed.
A folder lasts only as long as it holds a file.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rerail.errors import RerailError

_REFUSALS = (errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
"""A lack of rights is EACCES."""


def is_refusal(error: BaseException) -> bool:
    """Whether the file system does not do such a thing to a file."""
    return isinstance(error, OSError) and error.errno in _REFUSALS


@contextlib.contextmanager
def stopping_if_refused(path: str) -> Iterator[None]:
    """Around a resume's change to a file of the script's."""
    try:
        yield
    except OSError as error:
        if not is_refusal(error):
            raise
        raise RerailError(
            f"the run cannot go on writing {path} from its checkpoint, because the file system refuses to change a "
            "file: move it away, and have the script write to another volume"
        ) from None


def part_path(path: str, start: int) -> str:
    """Where a file cannot be appended to, it goes on in parts that are named by the place of their first byte."""
    return f"{path}.{start:09d}" if start else path


def create(file: Path) -> IO[bytes]:
    """Opens a file to write it anew. If it cannot be overwritten, it is removed first."""
    try:
        return file.open("wb")
    except OSError as error:
        if not (is_refusal(error) and file.is_file()):
            raise
    file.unlink()
    file.parent.mkdir(exist_ok=True)
    return file.open("wb")


def append(file: Path, data: bytes, *, to_disk: bool = False) -> bool:
    """Returns False if the file system refuses."""
    try:
        with file.open("ab") as opened:
            opened.write(data)
            opened.flush()
            if to_disk:
                os.fsync(opened.fileno())
    except OSError as error:
        if not is_refusal(error):
            raise
        return False
    return True


def open_to_lock(file: Path) -> IO[bytes]:
    """For writing if it can be, since NFS locks no other file exclusively."""
    try:
        return file.open("ab")
    except OSError as error:
        if not is_refusal(error):
            raise
        return file.open("rb")


def remove_tree(folder: Path) -> None:
    def raise_unless_implicit(action: object, _: str, failure: tuple[object, BaseException, object]) -> None:
        error = failure[1]
        if not (action is os.rmdir and (is_refusal(error) or isinstance(error, FileNotFoundError))):
            raise error

    shutil.rmtree(folder, onerror=raise_unless_implicit)


class GrowingFile:
    """A file with one writer, which must never lose what it holds. So each addition that is refused is a new part."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._end: int | None = None
        """Where the next part starts, once there are parts."""

    def add(self, data: bytes, *, to_disk: bool = False) -> None:
        if self._end is None:
            if append(self._file, data, to_disk=to_disk):
                return
            self._end = len(self.read())
        with create(self._part(self._end)) as part:  # closing it stores it
            part.write(data)
        self._end += len(data)

    def _part(self, start: int) -> Path:
        return Path(part_path(str(self._file), start))

    def read(self) -> bytes:
        """All its parts, up to any that is still being written."""
        whole = bytearray()
        while part := _read_if_stored(self._part(len(whole))):
            whole += part
        return bytes(whole)


class RewrittenFiles:
    """A folder's small files, whose one writer reads them first, and overwrites each in place with no fewer bytes.

    Where that is refused, each version is a new file with a number. The one before goes once that is stored.
    """

    def __init__(self, folder: Path, make_parent: Callable[[], None]) -> None:
        self._folder, self._make_parent = folder, make_parent
        self._descriptors: dict[str, int] = {}
        self._versions: dict[str, list[int]] = {}
        """Of each file that has several, oldest first."""

    def read(self, prefix: str = "") -> dict[str, bytes]:
        """The newest version of each whose name begins so."""
        found, self._versions = {}, {}
        for file in sorted(self._folder.glob(f"{prefix}*")):
            if file.suffix[1:].isdigit():
                self._versions.setdefault(file.stem, [0]).append(int(file.suffix[1:]))
            if data := _read_if_stored(file):
                found[file.stem] = data
        return found

    def write(self, name: str, data: bytes) -> None:
        if name not in self._versions:
            try:
                if name not in self._descriptors:
                    self._descriptors[name] = os.open(self._new(name, 0), os.O_WRONLY | os.O_CREAT, 0o666)
                os.pwrite(self._descriptors[name], data, 0)
                return
            except OSError as error:
                if not is_refusal(error):
                    raise
            self._versions[name] = [0]
            self.close(name)
        (versions := self._versions[name]).append(versions[-1] + 1)
        self._new(name, versions[-1]).write_bytes(data)
        while len(versions) > 1:
            self._path(name, versions.pop(0)).unlink(missing_ok=True)

    def close(self, name: str) -> None:
        if name in self._descriptors:
            with contextlib.suppress(OSError):  # a mount may report a refused write again
                os.close(self._descriptors.pop(name))

    def remove(self, name: str) -> None:
        self.close(name)
        for version in self._versions.pop(name, [0]):
            self._path(name, version).unlink(missing_ok=True)

    def _path(self, name: str, version: int) -> Path:
        return self._folder / part_path(name, version)

    def _new(self, name: str, version: int) -> Path:
        self._make_parent()
        self._folder.mkdir(exist_ok=True)
        return self._path(name, version)


def _read_if_stored(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        if not is_being_written(error):
            raise
        return b""


def is_being_written(error: OSError) -> bool:
    """Whether a read has failed only because the file is not there yet, or not closed yet."""
    return isinstance(error, FileNotFoundError) or error.errno == errno.EPERM
