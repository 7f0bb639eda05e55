"""Reading and writing a run directory's records."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from rerail.errors import DamagedError, MissingError, NoSuchStepError, RerailError
from rerail.protocol import CHECKPOINT_PATTERN, SESSION_PATTERN, Retention, session_number
from rerail.rundir import lineage, mounts, outages, retention, stores
from rerail.rundir.names import CheckpointName, session_id, session_order, suffix
from rerail.rundir.records import Manifest, SessionRecord

MANIFEST = "manifest.json"
POINTER = "checkpoint"
"""The file that `tf.train.latest_checkpoint` reads."""
_POINTER_START = 'model_checkpoint_path: "step-'
_KEPT_FREE = 4
"""In checkpoints' sizes: for those that are written before the next pruning, and for the export."""
FOLDERS = ("files", "logs", "outside", "sessions")
"""A removal goes in this order."""
_CHECKPOINT_FILE = re.compile(r"manifest\.json|(model|worker-[0-9]+)\.(index|json|iterator|data-[0-9]+-of-[0-9]+)")


class RunDirectory:
    """A run's sessions and checkpoints, on any store."""

    def __init__(self, store: stores.Store) -> None:
        self.store = store
        self._manifests: dict[CheckpointName, Manifest] = {}

    @classmethod
    def at(cls, location: str) -> "RunDirectory":
        return cls(stores.open_store(location))

    def __str__(self) -> str:
        return self.store.location

    def prepare(self, *, mend: str = "choose another directory") -> None:
        """Makes the directory and proves that it can be written and read."""
        probe = f".probe-{uuid.uuid4().hex}"
        try:
            _make_folders(self.store)
            stores.write(self.store, probe, b"probe")
            stores.read(self.store, probe)
            _keep_folder(self.store, probe, self.lock_file())
            self.store.remove(probe)
        except OSError as error:
            cause = error.strerror or error
            if outages.is_outage(error):
                raise RerailError(f"cannot reach run directory {self} ({cause})") from None
            if outages.is_full(error):
                raise RerailError(f"there is no room in run directory {self} ({cause}): free some") from None
            if not self.store.local:
                raise RerailError(f"cannot write to {self} ({cause}): check the bucket and the credentials") from None
            raise RerailError(f"run directory {self} is not writable by uid {os.getuid()} ({cause}): {mend}") from None

    def lock_file(self, purpose: str = "") -> Path:
        """An object store has no locks, so for a run in one they hold on this machine alone."""
        name = f"{purpose and f'.{purpose}'}.lock"
        stand_in = Path(tempfile.gettempdir(), f"rerail-{os.getuid()}-{suffix(str(self), 16)}{name}")
        return self.store.local / name if self.store.local else stand_in

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Keeps a second command on this machine out. The kernel drops the lock with its holder."""
        with mounts.open_to_lock(self.lock_file()) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RerailError(f"run directory {self} is in use by another run: wait for it, or stop it") from None
            yield

    def sessions(self) -> list[str]:
        """Oldest first."""
        matches = (re.fullmatch(rf"({SESSION_PATTERN})\.json", name) for name in self.store.list("sessions"))
        return sorted((match[1] for match in matches if match), key=session_order)

    def newest_number(self) -> int:
        return max([0, *map(session_number, self.sessions()), *(name.number for name in self.found())])

    def found(self) -> list[CheckpointName]:
        """Every checkpoint folder, whole or not, oldest first."""
        return sorted(filter(None, map(CheckpointName.parse, self.store.list(""))))

    def _read(self, path: str) -> bytes:
        try:
            return stores.read_record(self.store, path)
        except FileNotFoundError:
            raise MissingError(f"{path} is missing") from None

    def session(self, session: str) -> SessionRecord:
        path = f"sessions/{session}.json"
        record = SessionRecord.decode(self._read(path), path)
        if record.session != session:
            raise DamagedError(f"{path} describes another session")
        return record

    def write_session(self, record: SessionRecord) -> None:
        stores.write(self.store, f"sessions/{record.session}.json", record.encode())

    def head(
        self, *, before: int | None = None, known: Iterable[CheckpointName] = ()
    ) -> tuple[SessionRecord | None, list[str]]:
        """The newest sound session record, and the damage that was passed over on the way to it."""
        trained = {name.session for name in (*self.found(), *known)}
        damage: list[str] = []
        for session in sorted({*self.sessions(), *trained}, key=session_order, reverse=True):
            if before is not None and session_number(session) >= before:
                continue
            try:
                return self.session(session), damage
            except DamagedError as error:
                # A record is synced before its session's first checkpoint, so without one it was only cut off.
                if session in trained:
                    damage.append(str(error))
        return None, damage

    def manifest(self, name: CheckpointName) -> Manifest:
        path = f"{name}/{MANIFEST}"
        manifest = Manifest.decode(self._read(path), path)
        if (manifest.step, manifest.session) != (name.step, name.session):
            raise DamagedError(f"{path} describes another checkpoint")
        return manifest

    def sound_manifest(self, name: CheckpointName) -> Manifest | None:
        if name not in self._manifests:
            with contextlib.suppress(DamagedError):
                self._manifests[name] = self.manifest(name)
        return self._manifests.get(name)

    def commit(self, manifest: Manifest) -> None:
        """The last write of a checkpoint. Every file that it lists must be synced already."""
        stores.write(self.store, f"{manifest.name}/{MANIFEST}", manifest.encode())

    def verify(self, name: CheckpointName, *, part: int = 0, parts: int = 1) -> Manifest:
        """Checks every `parts`-th of a checkpoint's files, from number `part` on, against its manifest."""
        manifest = self.manifest(name)
        for file in sorted(manifest.files)[part::parts]:
            try:
                actual = stores.measure(self.store, f"{name}/{file}")
            except FileNotFoundError:
                raise DamagedError(f"{name}/{file} is missing") from None
            if actual.size != (size := manifest.files[file].size):
                raise DamagedError(f"{name}/{file} has {actual.size} bytes, not {size}")
            if actual != manifest.files[file]:
                raise DamagedError(f"{name}/{file} does not match its checksum")
        return manifest

    def _line(self) -> list[CheckpointName]:
        head, _ = self.head()
        return lineage.line(head, self.found()) if head else []

    def checkpoints(self) -> dict[CheckpointName, Manifest]:
        """The committed checkpoints on the current line of descent, oldest first."""
        return {name: manifest for name in self._line() if (manifest := self.sound_manifest(name))}

    def latest(self) -> CheckpointName | None:
        """The last of `checkpoints`, without reading the others."""
        return next(filter(self.sound_manifest, reversed(self._line())), None)

    def pick(self, step: int | None) -> CheckpointName:
        """The checkpoint of that step, or for None the latest, once its files have been verified."""
        if not (names := list(self.checkpoints())):
            raise RerailError(f"{self} has no checkpoint")
        if not (matching := [name for name in names if step in (None, name.step)]):
            steps = ", ".join(str(name.step) for name in names[-20:])
            raise NoSuchStepError(f"{self} has no checkpoint of step {step}; it has {steps}")
        self.verify(matching[-1])
        return matching[-1]

    def roll_back(self, step: int) -> None:
        with self.exclusively():
            self.branch(self.pick(step))

    def branch(self, parent: CheckpointName | None) -> SessionRecord:
        """Makes the next session resume from `parent`, or from nothing."""
        head, _ = self.head()
        number = self.newest_number() + 1
        record = SessionRecord(
            session=session_id(number, uuid.uuid4().hex), run_id=uuid.uuid4().hex, created=time.time(), root=number
        )
        if head and parent:
            ancestors = lineage.descend(head, parent, self.found())
            record = head.but(session=record.session, created=record.created, ancestors=ancestors, workers=None)
        self.write_session(record)
        if parent:
            self.point_to(parent)
        elif self.owns_pointer():
            self.store.remove(POINTER)
        return record

    def owns_pointer(self) -> bool:
        """False if the user has a file or folder of that name. A crash may have cut rerail's own short."""
        try:
            text = stores.read_record(self.store, POINTER).rstrip(b"\0").decode(errors="replace")
        except FileNotFoundError:
            return POINTER not in self.store.list("")
        own = re.fullmatch(rf'{_POINTER_START}[0-9]*(_[-a-z0-9]*(/[a-z]*("\n?)?)?)?', text)
        return bool(own) or _POINTER_START.startswith(text)

    def point_to(self, name: CheckpointName) -> None:
        if self.owns_pointer():
            self.store.replace(POINTER, f'model_checkpoint_path: "{name}/model"\n'.encode())

    def pointed_at(self) -> CheckpointName | None:
        """A checkpoint that is known to have been committed, even if its manifest is gone now."""
        with contextlib.suppress(FileNotFoundError):
            if match := re.search(CHECKPOINT_PATTERN, stores.read_record(self.store, POINTER).decode("latin-1")):
                return CheckpointName.parse(match[0])
        return None

    def prune(self, acknowledged: CheckpointName, policy: Retention) -> None:
        if self.newest_number() > acknowledged.number:
            return  # a successor has taken over
        self.point_to(acknowledged)
        record = self.session(acknowledged.session)
        room = None
        if policy.history and self.store.local and (manifest := self.sound_manifest(acknowledged)):
            size = max(1, sum(file.size for file in manifest.files.values()))
            room = shutil.disk_usage(self.store.local).free // size - _KEPT_FREE
        for name in retention.expendable(
            self.found(),
            record=record,
            acknowledged=acknowledged,
            policy=policy,
            manifest=self.sound_manifest,
            room=room,
        ):
            self.remove(name)

    def remove(self, name: CheckpointName) -> None:
        """Leaves whatever the user has put into the checkpoint's folder."""
        # The manifest goes first, so that a clean-up that is cut off leaves a partial write, not damage.
        self.store.remove(f"{name}/{MANIFEST}")
        self._manifests.pop(name, None)
        files = self.store.list(str(name))
        own = [f"{name}/{file}" for file in files if _CHECKPOINT_FILE.fullmatch(file)]
        for path in [str(name)] if len(own) == len(files) else own:
            self.store.remove(path)


@outages.waited_out
def _make_folders(store: stores.Store) -> None:
    if store.local:
        if taken := [name for name in FOLDERS if (store.local / name).is_file()]:
            names = ", ".join(taken)
            raise RerailError(f"a run needs the folders {names} in {store.location}, where files have those names")
        (store.local / "files").mkdir(parents=True, exist_ok=True)


@outages.waited_out
def _keep_folder(store: stores.Store, probe: str, lock: Path) -> None:
    """On a mount of an object store, which refuses appends, a new run directory would vanish with its probe."""
    if store.local and not lock.exists() and not mounts.append(store.local / probe, b"more"):
        mounts.append(lock, b"\n")  # which is refused if another worker has made it meanwhile
