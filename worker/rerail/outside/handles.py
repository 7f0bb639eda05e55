"""The holds that libraries have on files which they change without a call of Python's `write`."""

import abc
import contextlib
import ctypes
import gc
import inspect
import mmap
import os
import shutil
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import tensorflow as tf

from rerail.outside import whole_files
from rerail.outside.copies import checksum, stamp

_MOST_SUMMED_BYTES, _PIECE = 64 << 20, 1 << 20
"""A larger file's changes are told by its time."""
_MAP_FIXED = 0x10
_OPTIONS_OF_ACCESS = "libver", "locking", "rdcc_", "alignment_"


class Handle(abc.ABC):
    part = ""
    """Tells it from other handles of the same file."""
    can_continue = True
    """Whether it can be saved, loaded and moved."""

    def __init__(self, owner: object, target: str) -> None:
        self._owner: weakref.ref[Any] = weakref.ref(owner)
        self.target = target

    def is_open(self) -> bool:
        return self._owner() is not None

    @abc.abstractmethod
    def fingerprint(self) -> object:
        """Changes when it is written to."""

    @abc.abstractmethod
    def save(self, copy: str) -> None: ...

    @abc.abstractmethod
    def load(self, copy: str) -> None: ...

    @abc.abstractmethod
    def move(self, path: str) -> None:
        """Gives that file its contents, and goes on there."""


class Records(Handle):
    """A `TFRecordWriter` cannot append, so a `successor` writes the records again and then acts for it."""

    def __init__(self, owner: tf.io.TFRecordWriter, target: str, options: object) -> None:
        super().__init__(owner, target)
        self._options, self.writes = options, 0
        self._compression = tf.io.TFRecordOptions.get_compression_type_string(options)
        self.successor: tf.io.TFRecordWriter | None = None

    @property
    def _writer(self) -> tf.io.TFRecordWriter:
        return self.successor or self._owner()

    def _close(self) -> None:
        tf.io.TFRecordWriter.__base__.close(self._writer)  # the script's own closing is yet to come

    def fingerprint(self) -> object:
        return self.writes

    def save(self, copy: str) -> None:
        if not self._compression:
            self._writer.flush()
            shutil.copyfile(self.target, copy)
            return
        self._close()  # a flush would change the compressed bytes
        shutil.copyfile(self.target, copy)
        self._write_again(copy)

    def load(self, copy: str) -> None:
        self._close()
        self._write_again(copy)

    def move(self, path: str) -> None:
        self._close()
        sink, self.target = self.target, path
        self._write_again(sink)
        os.remove(sink)

    def _write_again(self, source: str) -> None:
        self.successor = tf.io.TFRecordWriter(self.target, self._options)
        for record in inspect.unwrap(tf.compat.v1.io.tf_record_iterator)(source, self._options):  # without a warning
            self.successor.write(record)


class Map(Handle):
    def __init__(self, owner: mmap.mmap, target: str, offset: int) -> None:
        super().__init__(owner, target)
        self._offset, self.part = offset, f"{offset}+{len(owner)}"
        self._descriptor = os.open(target, os.O_RDONLY) if len(owner) > _MOST_SUMMED_BYTES else None
        """A sink may lose its name."""
        if self._descriptor is not None:
            weakref.finalize(owner, os.close, self._descriptor)

    def is_open(self) -> bool:
        return (memory := self._owner()) is not None and not memory.closed

    def _pieces(self) -> Iterator[tuple[Any, slice]]:
        memory: Any = self._owner()
        return ((memory, slice(at, min(at + _PIECE, len(memory)))) for at in range(0, len(memory), _PIECE))

    def fingerprint(self) -> object:
        memory: Any = self._owner()
        memory.flush()  # so that the next write sets the file's time
        return zlib.crc32(memory) if self._descriptor is None else os.fstat(self._descriptor).st_mtime_ns

    def save(self, copy: str) -> None:
        with open(copy, "wb") as file:
            file.writelines(memory[piece] for memory, piece in self._pieces())

    def load(self, copy: str) -> None:
        with open(copy, "rb") as file:
            for memory, piece in self._pieces():
                memory[piece] = file.read(_PIECE)

    def move(self, path: str) -> None:
        memory: Any = self._owner()
        if not os.path.exists(path):
            shutil.copyfile(self.target, path)
        with open(path, "r+b") as file:
            for _, piece in self._pieces():
                file.seek(self._offset + piece.start)
                if file.read(piece.stop - piece.start) != memory[piece]:
                    file.seek(self._offset + piece.start)
                    file.write(memory[piece])
            file.flush()
            # The script's arrays point into this memory, so the file has to be mapped at the same address.
            address, map_at = (
                ctypes.addressof(ctypes.c_char.from_buffer(memory)),
                ctypes.CDLL(None, use_errno=True).mmap,
            )
            map_at.restype = ctypes.c_void_p
            map_at.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
            if map_at(address, len(memory), access, flags, file.fileno(), self._offset) != address:
                raise OSError(code := ctypes.get_errno(), os.strerror(code), path)
            if self._descriptor is not None:
                os.dup2(file.fileno(), self._descriptor, inheritable=False)
        self.target = path


class Hdf5(Handle):
    """It is open while any of its groups or datasets is."""

    def __init__(self, owner: h5py.File, target: str, options: Mapping[str, object]) -> None:
        super().__init__(owner, target)
        self._number, self.can_continue = owner.id.fileno, owner.driver == "sec2"
        self._options = {name: value for name, value in options.items() if name.startswith(_OPTIONS_OF_ACCESS)}

    def _ids(self) -> list[Any]:
        kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
        return [each for each in h5py.h5f.get_obj_ids(types=kinds) if each.fileno == self._number]

    def is_open(self) -> bool:
        return bool(self._ids())

    def fingerprint(self) -> object:
        h5py.h5f.flush(self._ids()[0])
        facts = stamp(self.target)
        return checksum(self.target) if facts and facts[0] <= _MOST_SUMMED_BYTES else facts

    def save(self, copy: str) -> None:
        shutil.copyfile(self.target, copy)

    def load(self, copy: str) -> None:
        with self._closed():
            whole_files.replace(copy, self.target)

    def move(self, path: str) -> None:
        with self._closed():
            whole_files.replace(self.target, path)
            os.remove(self.target)
            self.target = path

    @contextlib.contextmanager
    def _closed(self) -> Iterator[None]:
        """Afterwards the script's objects stand for those of the same names in the file."""
        objects = [each for each in gc.get_objects() if issubclass(type(each), h5py.HLObject)]
        named = [(each, each.name) for each in objects if vars(each).get("_id") and each.id.fileno == self._number]
        for file in [h5py.h5i.get_file_id(each) for each in self._ids()]:
            if file.valid:
                h5py.File(file).close()
        yield
        anew = h5py.File(self.target, "r+", **self._options)
        self._number = anew.id.fileno
        for each, name in named:
            if name and name in anew:
                vars(each).update(vars(anew if isinstance(each, h5py.File) else anew[name]))
