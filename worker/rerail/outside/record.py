"""What a run's script has been told, and which paths it has changed. Each process adds to a file of its own."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from rerail.aliases import Json, Parsed
from rerail.rundir import scratch, stores
from rerail.rundir.mounts import GrowingFile, RewrittenFiles
from rerail.rundir.names import session_order

_LONG_ANSWER = 1000
_SENT, _SIZE_OF_COUNTS = "sent", 128
FOLDER = "outside"


class Record:
    """Its entries belong to *places*. Place 2n is the script's code before stage n, with that stage's `on_train_begin`,
    and place 2n + 1 is that stage's other hooks."""

    def __init__(self, store: stores.Store, run_id: str, own_name: str, home: Path, job: str) -> None:
        """`home` is a folder on this machine that outlasts the session."""
        self.store, self.folder, self._job = store, f"{FOLDER}/{run_id}", job
        self.local = (store.local or scratch.made(home)) / self.folder
        """Where its files are written. Those for an object store are uploaded by `sync`."""
        self._name, self._lock = f"{own_name}.jsonl", threading.Lock()
        self._file = GrowingFile(self.local / self._name)
        self._lines, self._unsynced, self._begun = bytearray(), False, False
        self.answers: dict[str, Parsed] = {}
        self.changed: dict[str, set[int]] = {}
        """By name, the places at which earlier processes have changed a path."""
        self._folders: set[str] = set()
        self.kept: dict[tuple[str, int], str] = {}
        """By a file's name and a place, where the version that was read there is kept."""
        self.left: dict[str, Parsed] = {}
        """By name, the size and time with which the run has last left a file that it had read."""
        self.found: dict[str, dict[int, Parsed]] = {}
        """By name and place, the stamp and checksum of a file that was opened for updating, and too large to keep."""
        self.revived: set[str] = set()
        """What a process has made again on its way to the run's state, which it never reached."""
        self._long: dict[str, Parsed] = {}
        self._counts = RewrittenFiles(self.local, self.make_folder)

    def load(self, horizon: int) -> None:
        """From the place `horizon` on, no checkpoint rests on the answers. Those about files are dropped there if the
        script failed, and its user may have mended the files since."""
        for entries in self._files():
            job, failure = (next((line[1] for line in entries if line[0] == kind), None) for kind in ("job", "failed"))
            doubtful = failure is not None and (failure or job != self._job)
            for kind, *facts in entries:
                if kind == "left" and any(facts[2:]) and job == self._job:
                    facts[1] = None  # it was still open, so a later change is the run's own
                if not (kind == "answer" and doubtful and facts[0] >= horizon and facts[1]):
                    self._take(kind, facts)

    def _files(self) -> Iterator[list[list[Parsed]]]:
        local = {path.name: GrowingFile(path) for path in self.local.glob("*.jsonl")}
        names = {name for name in self.store.list(self.folder) if name.endswith(".jsonl")} | local.keys()
        for name in sorted(names - {self._name}, key=session_order):
            text = local[name].read() if name in local else stores.read(self.store, f"{self.folder}/{name}")
            entries = []
            for line in text.splitlines():
                with contextlib.suppress(ValueError):  # a kill can cut the last one short
                    entries.append(json.loads(line))
            yield entries

    def _take(self, kind: str, facts: list[Parsed]) -> None:
        if kind == "long":
            self._long[facts[0]] = facts[1]
        elif kind == "answer":
            self.answers[facts[2]] = self._long[facts[3]] if isinstance(facts[3], str) else facts[3]
        elif kind == "changed":
            self.note_earlier_change(*facts)
        elif kind == "kept":
            self.kept.update(((facts[0], place), facts[2]) for place in facts[1])
        elif kind == "revived":
            self.revived.add(facts[0])
        elif kind == "caught up":
            self.revived.difference_update(facts[0])
        elif kind == "found":
            self.found.setdefault(facts[0], {})[facts[1]] = facts[2:]
        elif kind == "left":
            self.left[facts[0]] = facts[1]

    def note_earlier_change(self, name: str, place: int) -> None:
        self.changed.setdefault(name, set()).add(place)
        while "/" in name and (name := name.rpartition("/")[0]) not in self._folders:
            self._folders.add(name)

    def has_touched(self, name: str) -> bool:
        """Whether an earlier process has changed this path, or one inside it."""
        return name in self.changed or name in self._folders

    def add_answer(self, place: int, key: str, answer: list[Json], *, about_files: bool) -> None:
        """A long one, such as a data set's listing, is stored once."""
        stored: Json = answer
        if len(text := json.dumps(answer)) > _LONG_ANSWER:
            stored = hashlib.sha256(text.encode()).hexdigest()[:20]
            if stored not in self._long:
                self._long[stored] = answer
                self.add("long", stored, answer)
        self.add("answer", place, about_files, key, stored)

    def add(self, *entry: Json) -> None:
        with self._lock:
            self._lines += json.dumps(entry).encode() + b"\n"

    def read_sent(self) -> dict[str, int]:
        """How much any session has sent to each tracker."""
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self._counts.read(_SENT).get(_SENT, b"{}")))
        return {}

    def note_sent(self, counts: Mapping[str, int]) -> None:
        with contextlib.suppress(OSError):  # then a recovery sends some twice
            self._counts.write(_SENT, json.dumps(counts).encode().ljust(_SIZE_OF_COUNTS))
            self._counts.close(_SENT)

    def make_folder(self) -> None:
        """But not a run directory that has been removed."""
        self.local.parent.mkdir(parents=not self.store.local, exist_ok=True)
        self.local.mkdir(exist_ok=True)

    def flush(self, *, to_disk: bool = False) -> None:
        """What it has written survives this process. A failure leaves the lines for the next time."""
        with self._lock, contextlib.suppress(OSError):
            if self._lines or (to_disk and self._unsynced):
                self.make_folder()
                opening = b"\n" if self._begun else json.dumps(["job", self._job]).encode() + b"\n"
                self._file.add(opening + self._lines, to_disk=to_disk)
                self._lines, self._unsynced, self._begun = bytearray(), True, True

    def sync(self) -> None:
        """What it has written survives this machine, and other machines see it."""
        self.flush(to_disk=True)
        if self._unsynced and not self.store.local:
            with self._lock:
                text, self._unsynced = (self.local / self._name).read_bytes(), False
            try:
                self.store.replace(f"{self.folder}/{self._name}", text)
            except OSError:
                self._unsynced = True
                raise
        elif not self._lines:
            self._unsynced = False
