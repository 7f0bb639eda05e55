"""Storage in memory with the faults that no real disk makes on demand: power cuts and stale listings."""

import io


class PowerCut(BaseException):
    pass


class Disk:
    local, location = None, "memory"

    def __init__(self):
        self.files = {}
        self.fuse = None
        """After so many more writes and removals, the power goes."""
        self.torn_at = 0
        self.hidden = set()
        """Names that listings do not show yet."""

    def _tick(self):
        if self.fuse is not None:
            self.fuse -= 1
            if self.fuse < 0:
                self.fuse = None
                raise PowerCut

    def write(self, path, chunks):
        data = b"".join(chunks)
        self.files[path] = data[: self.torn_at]  # what an unsynced file can look like
        self._tick()
        self.files[path] = data

    def replace(self, path, data):
        self._tick()
        self.files[path] = data

    def open(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return io.BytesIO(self.files[path])

    def list(self, path):
        prefix = f"{path}/" if path else ""
        return sorted(
            {name.removeprefix(prefix).partition("/")[0] for name in self.files if name.startswith(prefix)}
            - self.hidden
        )

    def remove(self, path):
        for name in [file for file in self.files if file == path or file.startswith(f"{path}/")]:
            self._tick()
            del self.files[name]
