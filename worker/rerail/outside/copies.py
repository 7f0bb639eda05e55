"""Copies of the script's files in the run directory, for what a later session could not make or find again."""

import contextlib
import glob
import hashlib
import os
import shutil
import urllib.parse
import uuid
import zlib
from collections.abc import Callable, Container, Iterator
from pathlib import Path

from rerail.outside.disks import Disks
from rerail.outside.record import Record
from rerail.rundir import scratch, stores

_UNDOABLE_CHECKPOINTS = 4


def files_at(path: str) -> Iterator[Path]:
    """A file, those in a folder, or those of a TensorFlow checkpoint with this prefix."""
    if os.path.isdir(path):
        yield from (file for file in Path(path).rglob("*") if file.is_file())
    for pattern in ("", ".index", ".data-*"):
        yield from (Path(file) for file in glob.glob(glob.escape(path) + pattern) if os.path.isfile(file))


def stamp(path: str | Path) -> list[int] | None:
    with contextlib.suppress(OSError):
        facts = os.stat(path)
        return [facts.st_size, facts.st_mtime_ns]
    return None


def checksum(path: str) -> int:
    total = 0
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            total = zlib.crc32(piece, total)
    return total


def _folders_at(path: str | Path) -> list[str]:
    """A folder itself and those in it, relative to it, the innermost first."""
    return [os.path.relpath(folder, path) for folder, _, _ in os.walk(path, topdown=False)]


def _remove_all_but(folders: list[str], path: Path) -> None:
    """Clears a path that held no file, and at most these of `_folders_at`."""
    if path.is_symlink() and not folders:
        path.unlink()
    for file in list(files_at(str(path))):
        file.unlink()
    for folder in _folders_at(path):
        if folder not in folders:
            shutil.rmtree(path / folder)


class Copies:
    """Of four kinds. `kept`: a version that the script has read and then replaced, to be read again at the same place.
    `undo`: one that a hook has read and then replaced since a checkpoint. `carried`: what hooks write to a pod's disk.
    `held`: an open file that hooks have written to.
    """

    def __init__(self, record: Record, disks: Disks, home: Path) -> None:
        self._record, self._store, self._disks, self._home = record, record.store, disks, home
        self._steps = [0]
        """Those of the last checkpoints."""
        self._undoable: dict[int, set[str]] = {}
        self._kept: dict[str, set[int]] = {}
        self.carried: set[str] = set()
        self._pushed: dict[Path, list[int] | None] = {}
        self._gone: set[str] = set()
        self._pulled: dict[str, str] = {}

    def _store_as(self, folder: str, path: str) -> None:
        for file in files_at(path):
            stores.upload(self._store, file, f"{self._record.folder}/{folder}/{file.relative_to(Path(path).parent)}")

    def _fetch(self, folder: str, prefix: str = "") -> Path:
        whole = f"{self._record.folder}/{folder}"
        names = [name for name in self._store.versions(whole) if name.startswith(prefix) and stores.stays_inside(name)]
        return stores.fetch(self._store, whole, names, scratch.made(scratch.name_in(self._home)))

    def keep(self, path: str, places: set[int]) -> None:
        """For each place, only the first version, which may be that there is no file."""
        name, known = self._disks.name(path), self._kept.get(path, set())
        if wanted := {place for place in places - known if (name, place) not in self._record.kept}:
            self._store_as(folder := f"kept/{uuid.uuid4().hex[:12]}", path)
            self._kept[path] = known | wanted
            self._record.add("kept", name, sorted(wanted), folder)
            self._record.flush()

    def has_kept(self, path: str) -> bool:
        name = self._disks.name(path)
        return path in self._kept or any(kept == name for kept, _ in self._record.kept)

    def kept(self, path: str, place: int) -> str | None:
        folder = self._record.kept.get((self._disks.name(path), place))
        return folder and str(self._fetch(folder) / Path(path).name)

    def keep_for_undoing(self, path: str) -> None:
        if path not in (known := self._undoable.setdefault(self._steps[-1], set())):
            known.add(path)
            name = self._disks.name(path)
            folder = f"undo/{self._steps[-1]}/{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:20]}"
            self._store_as(f"{folder}/files", path)
            names = " ".join(map(urllib.parse.quote, [name, *_folders_at(path)]))  # a store holds no empty folder
            stores.write(self._store, f"{self._record.folder}/{folder}/name", names.encode())

    def store_held(self, save: Callable[[str], None], group: str) -> str:
        """Without a `group`, it goes a few checkpoints later."""
        held, name = f"{self._record.folder}/held", f"{group or self._steps[-1]}/{uuid.uuid4().hex[:12]}"
        with scratch.temporary(self._home) as folder:
            save(str(folder / "copy"))
            stores.upload(self._store, folder / "copy", f"{held}/{name}/copy")
        with contextlib.suppress(OSError):  # another rank removes them too
            for step in filter(str.isdigit, self._store.list(held)):
                if int(step) < self._steps[0]:
                    self._store.remove(f"{held}/{step}")
        return name

    @contextlib.contextmanager
    def held(self, name: str) -> Iterator[str | None]:
        """Where it can be read, unless it is gone."""
        whole = f"{self._record.folder}/held/{name}"
        with scratch.temporary(self._home) as folder:
            is_there = stores.stays_inside(name) and self._store.versions(whole)
            yield str(stores.fetch(self._store, whole, ["copy"], folder) / "copy") if is_there else None

    def note_checkpoint(self, step: int) -> None:
        self._steps.append(step)
        if len(self._steps) > _UNDOABLE_CHECKPOINTS and self._undoable.pop(old := self._steps.pop(0), set()):
            with contextlib.suppress(OSError):
                self._store.remove(f"{self._record.folder}/undo/{old}")

    def undo_since(self, step: int, *, restore: bool) -> None:
        """The oldest version is put back last."""
        self._steps, folder = [step], f"{self._record.folder}/undo"
        for since in sorted(map(int, filter(str.isdigit, self._store.list(folder))), reverse=True):
            for entry in self._store.list(f"{folder}/{since}") if restore and since >= step else ():
                with contextlib.suppress(FileNotFoundError):  # the copy was not finished, so nothing was replaced
                    names = stores.read(self._store, f"{folder}/{since}/{entry}/name")
                    name, *folders = map(urllib.parse.unquote, names.split())
                    path = Path(self._disks.path_of(name))
                    if self._store.versions(f"{folder}/{since}/{entry}/files"):
                        files = self._fetch(f"undo/{since}/{entry}/files")
                        shutil.copytree(files, path.parent, dirs_exist_ok=True, copy_function=shutil.copyfile)
                    else:
                        _remove_all_but(folders, path)
            self._store.remove(f"{folder}/{since}")

    def push_carried(self) -> None:
        for file in (file for path in list(self.carried) for file in files_at(path)):
            if (now := stamp(file)) != self._pushed.get(file):
                with contextlib.suppress(FileNotFoundError):  # the script has removed it since
                    stores.upload(self._store, file, f"{self._record.folder}/carried{file}")
                    self._pushed[file] = now
        gone = {path for path in list(self.carried) if not any(files_at(path))}
        for path in gone - self._gone:
            self._store.remove(f"{self._record.folder}/carried{path}")
        self._gone = gone

    def drop_unless_carried(self) -> None:
        """On another rank: removes its own files that rank 0 does not have."""
        stored = {f"/{name}" for name in self._store.versions(f"{self._record.folder}/carried")}
        for path in filter(os.path.isfile, self.carried - stored):
            os.remove(path)

    def carried_version(self, path: str) -> str:
        """Where it can be read."""
        return str(self._fetch("carried", name := path.lstrip("/")) / name)

    def pull_carried(self, *, only_missing: bool, outdated: Container[str] = ()) -> None:
        """What is `outdated` counts as missing."""
        versions = self._store.versions(folder := f"{self._record.folder}/carried")
        for name, version in versions.items():
            target = Path("/", name)
            if (
                stores.stays_inside(name)
                and self._pulled.get(name) != version
                and not (only_missing and target.exists() and str(target) not in outdated)
            ):
                with scratch.temporary(self._home) as downloads:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(stores.fetch(self._store, folder, [name], downloads) / name, target)
            self._pulled[name] = version
