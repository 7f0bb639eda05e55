"""`caching_mount.py FOLDER MOUNTPOINT`: one NFS client's view of a folder, as a FUSE file system. It needs root.

Like Linux's client under `nocto`, it keeps each folder's listing and missing names until it next fetches that folder's
attributes: after 60 s, when a program forces that, or when it changes the folder itself. It caches no file's contents.
It speaks the kernel's protocol (linux/fuse.h), because libfuse's simple interface hides a lookup from such a fetch.
"""

import contextlib
import ctypes
import errno
import os
import stat
import struct
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

TRUSTED_SECONDS = 60
WRITE_LIMIT = 1 << 17
REQUEST = struct.Struct("IIQQ16x")
OPERATIONS = {1: "lookup", 3: "getattr", 4: "setattr", 9: "mkdir", 10: "unlink", 11: "rmdir", 12: "rename", 14: "open"}
OPERATIONS |= {15: "read", 16: "write", 18: "release", 26: "init", 27: "opendir", 28: "readdir", 35: "create"}
OPERATIONS |= {20: "fsync", 25: "flush"}
UNANSWERED = (2, 36, 42)
SETS_SIZE, DIRECT_IO = 8, 1


@dataclass
class Cached:
    since: float = field(default_factory=time.monotonic)
    missing: set = field(default_factory=set)
    listing: list | None = None


def names(data):
    return [os.fsdecode(part) for part in data.split(b"\0")]


class Client:
    def __init__(self, root):
        self.paths, self.cache, self.listings = [None, root], {}, []

    def cached(self, folder):
        if folder not in self.cache or time.monotonic() - self.cache[folder].since > TRUSTED_SECONDS:
            self.cache[folder] = Cached()
        return self.cache[folder]

    def changed(self, folder, data):
        self.cache.pop(folder, None)
        return folder / names(data)[0]

    def attributes(self, path):
        """How long the kernel may keep them, and they."""
        status = path.stat()
        times = map(int, (status.st_atime, status.st_mtime, status.st_ctime))
        packed = struct.pack(
            "6Q12x4I12x", status.st_ino, status.st_size, status.st_blocks, *times, status.st_mode, status.st_nlink, 0, 0
        )
        return TRUSTED_SECONDS if stat.S_ISDIR(status.st_mode) else 0, packed

    def entry(self, path):
        """The kernel may not keep the name, so that every lookup comes here."""
        seconds, attributes = self.attributes(path)
        if path not in self.paths:
            self.paths.append(path)
        return struct.pack("4Q8x", self.paths.index(path), 0, 0, seconds) + attributes

    def init(self, _, data):
        return struct.pack("4I4xI40x", 7, 23, 0, 0, WRITE_LIMIT)

    def lookup(self, folder, data):
        path, missing = folder / names(data)[0], self.cached(folder).missing
        if path in missing or not path.exists():
            missing.add(path)
            raise OSError(errno.ENOENT, "")
        return self.entry(path)

    def getattr(self, path, _):
        self.cache.pop(path, None)
        seconds, attributes = self.attributes(path)
        return struct.pack("Q8x", seconds) + attributes

    def setattr(self, path, data):
        valid, size = struct.unpack_from("I12xQ", data)
        if valid & SETS_SIZE:
            os.truncate(path, size)
        return self.getattr(path, data)

    def mkdir(self, folder, data):
        (path := self.changed(folder, data[8:])).mkdir()
        return self.entry(path)

    def unlink(self, folder, data):
        self.changed(folder, data).unlink()

    def rmdir(self, folder, data):
        self.changed(folder, data).rmdir()

    def rename(self, folder, data):
        source = self.changed(folder, data[8:])
        target = self.changed(self.paths[struct.unpack_from("Q", data)[0]], data[8:].partition(b"\0")[2])
        source.rename(target)
        self.paths = [target if path == source else path for path in self.paths]

    def open(self, path, data):
        return struct.pack("QI4x", os.open(path, struct.unpack_from("I", data)[0]), DIRECT_IO)

    def create(self, folder, data):
        opened = self.open(path := self.changed(folder, data[16:]), data)
        return self.entry(path) + opened

    def read(self, _, data):
        descriptor, offset, size = struct.unpack_from("QQI", data)
        return os.pread(descriptor, size, offset)

    def write(self, _, data):
        descriptor, offset = struct.unpack_from("QQ", data)
        return struct.pack("I4x", os.pwrite(descriptor, data[40:], offset))

    def release(self, _, data):
        os.close(struct.unpack_from("Q", data)[0])

    def opendir(self, folder, _):
        cached = self.cached(folder)
        if cached.listing is None:
            cached.listing = os.listdir(os.fsencode(folder))
        self.listings.append(cached.listing)
        return struct.pack("Q8x", len(self.listings) - 1)

    def readdir(self, _, data):
        """One name at a time."""
        handle, offset = struct.unpack_from("QQ", data)
        for name in self.listings[handle][offset : offset + 1]:
            return struct.pack("QQI4x", 1, offset + 1, len(name)) + name + bytes(-len(name) % 8)
        return None


def serve(client, mountpoint):
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
    if ctypes.CDLL(None, use_errno=True).mount(b"caching", os.fsencode(mountpoint), b"fuse", 0, options):
        sys.exit(f"cannot mount {mountpoint}: {os.strerror(ctypes.get_errno())}")
    print("mounted", flush=True)
    while True:
        request = os.read(device, 2 * WRITE_LIMIT)
        _, code, unique, node = REQUEST.unpack_from(request)
        try:
            if not (operation := getattr(client, OPERATIONS.get(code, ""), None)):
                raise OSError(errno.ENOSYS, "")
            error, answer = 0, operation(client.paths[node], request[REQUEST.size :]) or b""
        except OSError as failure:
            error, answer = -failure.errno, b""
        if code not in UNANSWERED:
            with contextlib.suppress(FileNotFoundError):  # its caller was killed
                os.write(device, struct.pack("IiQ", 16 + len(answer), error, unique) + answer)


if __name__ == "__main__":
    serve(Client(Path(sys.argv[1])), sys.argv[2])
