"""Files of gzip, bz2 and lzma, which may hold several members. One that ends with a whole member can be continued."""

import contextlib
import gc
import gzip
import io
import struct
import weakref
import zlib
from collections.abc import Callable
from typing import IO, Any

_MOST_PENDING_BYTES = 16 << 20


class Members:
    """From the first `end` on it stands in for a writer's compressor, and gives out only whole members."""

    def __init__(self, writer: io.BufferedIOBase, pack: Callable[[bytes], bytes]) -> None:
        """`pack` makes a member."""
        self._writer, self._pack = weakref.ref(writer), pack
        self._attributes, self._is_gzip = vars(writer), isinstance(writer, gzip.GzipFile)
        self._layers: list[weakref.ref[Any]] = []
        """The writer and what wraps it, such as a text file, from the outermost in."""
        self._pending = bytearray()

    def end(self, file: IO[bytes]) -> None:
        """Puts all that the script has written into the file under the writer."""
        if (writer := self._writer()) is None or writer.closed:
            return
        is_first = not self._layers
        self._layers = self._layers or _layers_around(writer)
        for held in self._layers:
            if (layer := held()) is not None:
                with contextlib.suppress(ValueError):  # it has been detached
                    layer.flush()
        file.write(self._take_over() if is_first else self._member())

    def _take_over(self) -> bytes:
        """Returns the end of the member that the writer has begun."""
        attributes, name = self._attributes, "compress" if self._is_gzip else "_compressor"
        usual, attributes[name] = attributes[name], self
        trailer = struct.pack("<II", attributes["crc"], attributes["size"] % 2**32) if self._is_gzip else b""
        return bytes(usual.flush()) + trailer

    def _taken(self) -> bytes:
        pending, self._pending = self._pending, bytearray()
        return bytes(pending)

    def _member(self) -> bytes:
        return self._pack(self._taken()) if self._pending else b""

    def compress(self, data: bytes) -> bytes:
        self._pending += memoryview(data).tobytes()
        return self._member() if len(self._pending) > _MOST_PENDING_BYTES else b""

    def flush(self, mode: int | None = None) -> bytes:
        """Without a mode the writer is being closed, and gzip's then adds the last eight bytes itself."""
        if mode is not None or not self._is_gzip:
            return self._member()
        data = self._taken()
        self._attributes.update(crc=zlib.crc32(data), size=len(data))
        return self._pack(data)[:-8]


def _layers_around(inner: object) -> list[weakref.ref[Any]]:
    outer = [each for each in gc.get_referrers(inner) if type(each) in (io.TextIOWrapper, io.BufferedWriter)]
    return [*(layer for each in outer for layer in _layers_around(each)), weakref.ref(inner)]
