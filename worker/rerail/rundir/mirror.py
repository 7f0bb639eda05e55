"""The script's `files/` when the run directory is in an object store: a local folder, synced both ways."""

import contextlib
import json
import os
import threading
from pathlib import Path

from rerail.rundir import scratch, stores
from rerail.rundir.names import UNFINISHED_SAVE

_ARRIVING = ["", ""]
"""In place of the versions of a file whose download has begun, which must never be taken for the script's work."""


class Mirror:
    """The last writer of a file wins. What was synced is noted on disk, so that the next trainer moves only changes."""

    def __init__(self, store: stores.Store, home: Path) -> None:
        self._store, self._notes = store, home / "synced.json"
        self.folder = home / "files"
        self._oldest = home / "oldest"
        """A file that is older than any in the folder, so that a cleaner of temporary files takes it with them."""
        self._lock = threading.RLock()
        self._synced: dict[str, list[str]] = {}
        """Each file's local and remote version."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._synced = json.loads(self._notes.read_bytes())
        self._drop_unfinished()
        self._forget_cleaned()

    def _forget_cleaned(self) -> bool:
        """Files that a cleaner has removed must not be taken for ones that the script has. Returns whether one came."""
        if cleaned := not (self._oldest.exists() and self.folder.is_dir()):
            scratch.made(self.folder)
            self._forget_missing()
            self._note()
            self._oldest.touch()
            left = {path: path.stat() for path in self.folder.rglob("*") if path.is_file()}
            if left:  # cleaners go by the time of the last read, write or change of mode
                os.utime(self._oldest, (min(min(stat.st_atime, stat.st_mtime) for stat in left.values()),) * 2)
            for path, facts in left.items():
                path.chmod(facts.st_mode)
        return cleaned

    def _forget_missing(self) -> None:
        self._synced = {name: versions for name, versions in self._synced.items() if (self.folder / name).exists()}

    def mend_if_cleaned(self) -> None:
        with self._lock:
            if self._forget_cleaned():
                self.pull()

    def _note(self) -> None:
        stores.FolderStore(str(self._notes.parent)).replace(self._notes.name, json.dumps(self._synced).encode())

    def _drop_unfinished(self) -> None:
        for name in [name for name, versions in self._synced.items() if versions == _ARRIVING]:
            (self.folder / name).unlink(missing_ok=True)
            del self._synced[name]

    def _local(self) -> dict[str, str]:
        files = stores.FolderStore(str(self.folder)).versions("")
        return {name: version for name, version in files.items() if UNFINISHED_SAVE not in name}

    def _changed(self, local: dict[str, str]) -> list[str]:
        return [name for name, version in local.items() if version != self._synced.get(name, [None])[0]]

    def push(self) -> None:
        with self._lock:
            self.mend_if_cleaned()
            local = self._local()
            changed = self._changed(local)
            for name in changed:
                with contextlib.suppress(FileNotFoundError):  # the script has removed it since
                    stores.upload(self._store, self.folder / name, f"files/{name}")
            for name in self._synced.keys() - local.keys() if self._oldest.exists() else ():
                self._store.remove(f"files/{name}")
                del self._synced[name]
            remote = self._store.versions("files") if changed else {}
            self._synced |= {name: [local[name], remote[name]] for name in changed if name in remote}
            self._note()

    def reset(self) -> None:
        """Drops whatever has changed here, for a copy that only follows another's."""
        with self._lock:
            for name in self._changed(self._local()):
                (self.folder / name).unlink()
            self._forget_missing()
            self.pull()

    def pull(self, *, outdated: bool = False) -> None:
        """Leaves alone what has changed here since the last sync. For an `outdated` copy, a change there wins."""
        with self._lock:
            self._forget_cleaned()
            local, remote = self._local(), self._store.versions("files")
            wanted = []
            for name in filter(stores.stays_inside, remote.keys() | self._synced.keys()):
                own, theirs = self._synced.get(name, [None, None])
                if (local.get(name) == own or outdated) and remote.get(name) != theirs:
                    wanted.append(name)
            self._synced |= dict.fromkeys(wanted, _ARRIVING)
            self._note()
            fetched = []
            try:
                for name in remote.keys() & wanted:
                    with contextlib.suppress(FileNotFoundError):  # another rank has removed it since
                        stores.fetch(self._store, "files", [name], self.folder)
                        fetched.append(name)
            finally:
                local = self._local()
                self._synced |= {name: [local[name], remote[name]] for name in fetched}
                self._drop_unfinished()
                self._note()
