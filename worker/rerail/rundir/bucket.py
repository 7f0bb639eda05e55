"""The only code that uses fsspec and its clients for S3 and GCS."""

import contextlib
import errno
import functools
import inspect
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rerail.errors import RerailError
from rerail.rundir import object_errors
from rerail.rundir.outages import DeniedError

if TYPE_CHECKING:
    from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

_TRIES = 2
"""Of one request. More would hide an outage for minutes. The second saves a large upload its other parts."""
_S3_OPTIONS = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
_GCS_OPTIONS = {"retry_timeout": 0, "block_size": 16 << 20, "cache_type": "readahead"}
"""`retry_timeout` is for the calls that gcsfs makes by gRPC: those about the kind of bucket, and about folders."""


class Bucket:
    """The objects under a URL, by their paths from there.

    No method waits an outage out, and any thread may call one. Arguments, results and errors can all be pickled, so a
    bucket can live in another process. The errors are `RerailError` and those of `object_errors.translate`.
    """

    def __init__(self, location: str) -> None:
        self._location, self._is_gcs = location, location.startswith(("gs://", "gcs://"))
        self._streams: dict[int, AbstractBufferedFile] = {}
        """The open downloads and uploads, by handle."""
        self._connect()

    def _connect(self) -> None:
        is_s3 = self._location.startswith("s3")
        options = _S3_OPTIONS if is_s3 else _GCS_OPTIONS if self._is_gcs else {}
        try:
            import fsspec

            files, self._root = fsspec.url_to_fs(self._location, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            raise RerailError(f"cannot open {self._location}: {error}") from None
        except Exception as error:
            raise object_errors.translate(error) from error
        if is_s3:
            files.retries = _TRIES
        elif self._is_gcs:
            _limit_gcs_tries(files)
        self._files = files

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            meaning = object_errors.translate(error)
            if isinstance(meaning, (object_errors.NoCredentialsError, DeniedError)):
                self._files.clear_instance_cache()  # a client looks for credentials only when it is made
                self._connect()
            raise meaning from error

    def _name(self, path: str) -> str:
        return f"{self._root}/{path.lstrip('/')}".rstrip("/")

    def _add(self, stream: "AbstractBufferedFile") -> int:
        """A handle is random, so that one from a bucket that has been lost means nothing to the next."""
        self._streams[handle := uuid.uuid4().int] = stream
        return handle

    def _stream(self, handle: int) -> "AbstractBufferedFile":
        if (stream := self._streams.get(handle)) is None:
            raise OSError(errno.ESTALE, "the transfer has been broken off")
        return stream

    def open(self, path: str) -> int:
        """Begins a download of the object's present version, and returns its handle."""
        with self._faults():
            try:
                file = self._files.open(self._name(path), "rb")
            except FileNotFoundError:  # a 404 to a HEAD has no body, and may be a load balancer's last in an outage
                file = self._files.open(self._name(path), "rb")
            if getattr(file, "details", {}).get("type") == "directory":
                file.close()
                raise FileNotFoundError(errno.ENOENT, "a folder, not a file", path)
            if self._is_gcs:  # s3fs asks for the same version by itself
                file.generation = file.details.get("generation")
        return self._add(file)

    def read(self, handle: int, start: int, count: int) -> bytes:
        """Fewer bytes only at the end, and all the rest for -1. Raises EBUSY if that version has been replaced."""
        file = self._stream(handle)
        with self._faults():
            file.seek(start)
            try:
                return bytes(file.read(count))
            except FileNotFoundError:  # GCS says so of a replaced version too
                self._files.info(file.path)
                raise OSError(errno.EBUSY, "the object has been replaced", file.path) from None

    def begin(self, path: str) -> int:
        """Begins an upload, and returns its handle. The object stays as it is until `finish`."""
        with self._faults():
            return self._add(self._files.open(self._name(path), "wb"))

    def append(self, handle: int, data: bytes) -> None:
        file = self._stream(handle)
        with self._faults():
            file.write(data)

    def finish(self, handle: int) -> None:
        """Stores what has been appended, and ends the handle."""
        file = self._stream(handle)
        with self._faults():
            file.close()
        del self._streams[handle]

    def discard(self, handle: int) -> None:
        """Ends a download, or an upload that is not to be stored. It never fails."""
        if (file := self._streams.pop(handle, None)) is not None:
            with contextlib.suppress(Exception):
                if file.writable():
                    file.closed = True  # or closing it would store the part so far as the whole
                    file.discard()
                else:
                    file.close()

    def versions(self, path: str) -> dict[str, str]:
        """As `Store.versions`."""
        folder = f"{self._name(path)}/"
        with self._faults():
            found = self._files.find(folder, detail=True)
        return {
            name.removeprefix(folder): f"{facts['size']} {_version(facts)}"
            for name, facts in found.items()
            if name.startswith(folder) and not name.endswith("/")
        }

    def list(self, path: str) -> list[str]:
        """The names in a folder. A missing folder is empty."""
        folder = self._name(path)
        try:
            with self._faults():
                found = [name.rstrip("/") for name in self._files.ls(folder, detail=False)]
        except FileNotFoundError:
            return []
        return [name.rpartition("/")[2] for name in found if name != folder]

    def remove(self, path: str) -> None:
        """Removes one object, if it is there."""
        with contextlib.suppress(FileNotFoundError), self._faults():
            self._files.rm_file(self._name(path))

    def remove_folder(self, path: str) -> None:
        """Removes a folder that holds no more objects. Only in GCS's hierarchical buckets does one outlive them."""
        if not self._is_gcs:
            return
        folder = self._name(path)
        with self._faults():
            inside = self._files.find(folder, withdirs=True, detail=True)
        folders = {name.rstrip("/") for name, facts in inside.items() if facts["type"] == "directory"}
        for name in sorted((name for name in folders if f"{name}/".startswith(f"{folder}/")), reverse=True):
            try:
                self._files.rmdir(name)
            except Exception as error:
                # Without the right to delete folders, they stay. That must not keep the next one's objects there too.
                if not isinstance(object_errors.translate(error), (FileNotFoundError, DeniedError)):
                    raise object_errors.translate(error) from error


def _version(facts: dict[str, object]) -> object:
    return facts.get("ETag") or facts.get("generation") or facts.get("created")


def _limit_gcs_tries(files: "AbstractFileSystem") -> None:
    """gcsfs tries each request six times, over half a minute. That is fixed in a decorator, which no option reaches."""
    import tenacity

    retry = tenacity.retry(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, Exception) and type(object_errors.translate(error)) is ConnectionError
        ),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=tenacity.wait_fixed(0.1),
        reraise=True,
    )
    files._request = functools.partial(retry(inspect.unwrap(type(files)._request)), files)
