"""Where a run directory's bytes live: a file system, or an object store behind fsspec."""

import contextlib
import errno
import functools
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NoReturn, Protocol, TypeVar

import tenacity

from rerail.errors import RerailError
from rerail.rundir import nfs, object_errors
from rerail.rundir.outages import DeniedError, is_full, waited_out
from rerail.rundir.records import FileRecord

T = TypeVar("T")

_CHUNK = 1 << 20
_REREADS = 10
_PARALLEL_REMOVALS = 16
_RECORD_LIMIT = 64 << 20


class Store(Protocol):
    """Paths are relative and use `/`. A missing file raises `FileNotFoundError`, any other fault an `OSError`.

    `write` and `open` are tried once, since they stream. This module's functions wait an outage out around them.
    """

    location: str
    local: Path | None
    """The same files as a folder, where they are one."""

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        """Returns once the file and its name would survive a power cut."""

    def replace(self, path: str, data: bytes) -> None:
        """Overwrites a small file, atomically where the storage can."""

    def open(self, path: str) -> AbstractContextManager[IO[bytes]]: ...

    def versions(self, path: str) -> dict[str, str]:
        """Every file under a folder, with its size, a space, and whatever else changes when it does."""

    def list(self, path: str) -> list[str]:
        """The names in a folder, which on a mount of an object store may be stale. A missing folder is empty."""

    def remove(self, path: str) -> None:
        """Removes a file or a whole folder, if it is there."""


class FolderStore:
    """A folder of a file system."""

    def __init__(self, location: str) -> None:
        self._root = Path(location).absolute()
        self.local: Path | None = self._root
        self.location = str(self._root)

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        target = self._root / path
        # Never the root itself: a run directory that was removed must be noticed, not made again.
        folders = [self._root / parent for parent in reversed(Path(path).parents)]
        for folder in folders[1:]:
            folder.mkdir(exist_ok=True)
        with target.open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        for folder in reversed(folders):
            _sync_folder(folder)

    @waited_out
    def replace(self, path: str, data: bytes) -> None:
        target = self._root / path
        partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            partial.write_bytes(data)
            partial.replace(target)
        except OSError as error:  # mounts of object stores have no rename
            partial.unlink(missing_ok=True)
            if is_full(error):
                raise
            target.write_bytes(data)

    def open(self, path: str) -> IO[bytes]:
        target = self._root / path
        try:
            with contextlib.suppress(FileNotFoundError):
                return target.open("rb")
            nfs.refresh(target.parent)
            return target.open("rb")
        except (NotADirectoryError, IsADirectoryError) as error:
            raise FileNotFoundError(error.errno, error.strerror, error.filename) from None

    @waited_out
    def versions(self, path: str) -> dict[str, str]:
        nfs.refresh(self._root / path)
        found = {}
        for file in (self._root / path).rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_ISREG((facts := file.stat()).st_mode):
                    found[file.relative_to(self._root / path).as_posix()] = f"{facts.st_size} {facts.st_mtime_ns}"
        return found

    @waited_out
    def list(self, path: str) -> list[str]:
        nfs.refresh(self._root / path)
        try:
            return os.listdir(self._root / path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    @waited_out
    def remove(self, path: str) -> None:
        target = self._root / path
        nfs.refresh(target)
        with contextlib.suppress(FileNotFoundError):
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            else:
                target.unlink()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot, and need not
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


class ObjectStore:
    """A prefix in S3 or GCS."""

    def __init__(self, location: str) -> None:
        self.local: Path | None = None
        self.location = location.rstrip("/")
        self._connect()

    def _connect(self) -> None:
        import fsspec

        # Three layers of retries would hide an outage for minutes. One more try saves a large upload its other parts.
        s3 = self.location.startswith("s3")
        options = {"config_kwargs": {"retries": {"total_max_attempts": 1}}} if s3 else {}
        try:
            self._files, self._root = fsspec.url_to_fs(self.location, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            raise RerailError(f"cannot open {self.location}: {error}") from None
        if s3:
            self._files.retries = 2

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            meaning = object_errors.translate(error)
            if meaning is error:
                raise
            if isinstance(meaning, (object_errors.NoCredentialsError, DeniedError)):
                self._files.clear_instance_cache()  # a client looks for credentials only when it is made
                self._connect()
            raise meaning from error

    def write(self, path: str, chunks: Iterable[bytes]) -> None:
        with self._faults(), self._files.open(f"{self._root}/{path}", "wb") as file:
            try:
                for chunk in chunks:
                    file.write(chunk)
            except BaseException:
                file.closed = True  # or closing it would store the part so far as the whole
                with contextlib.suppress(Exception):
                    file.discard()
                raise

    def replace(self, path: str, data: bytes) -> None:
        write(self, path, data)

    def _open(self, name: str) -> Any:
        """Asks twice, since a 404 to a HEAD has no body, and may be a load balancer's last in an outage."""
        with contextlib.suppress(FileNotFoundError):
            return self._files.open(name, "rb")
        return self._files.open(name, "rb")

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[IO[bytes]]:
        with self._faults(), self._open(f"{self._root}/{path}".replace("//", "/")) as file:
            if getattr(file, "details", {}).get("type") == "directory":
                raise FileNotFoundError(errno.ENOENT, "a folder, not a file", path)
            yield file

    @waited_out
    def versions(self, path: str) -> dict[str, str]:
        folder = f"{self._root}/{path}".rstrip("/") + "/"
        with self._faults():
            found = self._files.find(folder, detail=True)
        return {
            name.removeprefix(folder): f"{it['size']} {it.get('ETag') or it.get('etag') or it.get('created')}"
            for name, it in found.items()
            if name.startswith(folder) and not name.endswith("/")
        }

    @waited_out
    def list(self, path: str) -> list[str]:
        try:
            with self._faults():
                found = self._files.ls(f"{self._root}/{path}".rstrip("/"), detail=False)
        except FileNotFoundError:
            return []
        return [name.rstrip("/").rpartition("/")[2] for name in found]

    @waited_out
    def remove(self, path: str) -> None:
        """One object at a time, because fsspec's `rm` takes a glob pattern and ignores the errors in a bulk delete."""

        def remove_object(name: str) -> None:
            with contextlib.suppress(FileNotFoundError), self._faults():
                self._files.rm_file(f"{self._root}/{name}")

        if is_file(self, path):
            remove_object(path)
            return
        with ThreadPoolExecutor(_PARALLEL_REMOVALS) as pool:
            list(pool.map(remove_object, [f"{path}/{name}" for name in self.versions(path)]))


def is_url(location: str) -> bool:
    return "://" in location


def stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def open_store(location: str) -> Store:
    return ObjectStore(location) if is_url(location) else FolderStore(location)


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_CHUNK), b"")


def _give_up(attempts: tenacity.RetryCallState) -> NoReturn:
    store, path, _ = attempts.args
    raise OSError(errno.EBUSY, f"{store.location}/{path} changes faster than it can be read")


@waited_out
@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: isinstance(error, OSError) and error.errno == errno.EBUSY),
    stop=tenacity.stop_after_attempt(_REREADS),
    retry_error_callback=_give_up,
)
def _consume(store: Store, path: str, reader: Callable[[IO[bytes]], T]) -> T:
    """Begins again where an object is replaced under the reader, which S3's client reports as EBUSY."""
    with store.open(path) as file:
        return reader(file)


def read(store: Store, path: str, start: int = 0) -> bytes:
    def rest(file: IO[bytes]) -> bytes:
        file.seek(start)
        return file.read()

    return _consume(store, path, rest)


def read_record(store: Store, path: str) -> bytes:
    """One of the run's small files. A file of any size could have its name, so only so much is read."""
    return _consume(store, path, lambda file: file.read(_RECORD_LIMIT))


@waited_out
def is_file(store: Store, path: str) -> bool:
    with contextlib.suppress(FileNotFoundError), store.open(path):
        return True
    return False


@waited_out
def write(store: Store, path: str, data: bytes) -> None:
    store.write(path, [data])


@waited_out
def copy(store: Store, source: str, target: str) -> None:
    with store.open(source) as file:
        store.write(target, chunks_of(file))


@waited_out
def upload(store: Store, source: Path, path: str) -> FileRecord:
    digest = hashlib.sha256()

    def hashed(file: IO[bytes]) -> Iterator[bytes]:
        for chunk in chunks_of(file):
            digest.update(chunk)
            yield chunk

    with source.open("rb") as file:
        store.write(path, hashed(file))
        return FileRecord(size=file.tell(), sha256=digest.hexdigest())


@waited_out
def measure(store: Store, path: str) -> FileRecord:
    digest, size = hashlib.sha256(), 0
    with store.open(path) as file:
        for chunk in chunks_of(file):
            digest.update(chunk)
            size += len(chunk)
    return FileRecord(size=size, sha256=digest.hexdigest())


def fetch(store: Store, folder: str, names: Iterable[str], scratch: Path) -> Path:
    """A folder on this machine that holds these files: their own, or `scratch` with copies."""
    if store.local:
        return store.local / folder
    for name in names:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        _consume(store, f"{folder}/{name}", functools.partial(_copy, scratch / name))
    return scratch


def _copy(target: Path, source: IO[bytes]) -> None:
    with target.open("wb") as file:  # in place, since a script may hold it open
        file.writelines(chunks_of(source))
