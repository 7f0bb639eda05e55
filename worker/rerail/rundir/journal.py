"""What happened in each session, for `rerail report`. Nothing that resumes a run reads it."""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from rerail.protocol import SESSION_PATTERN
from rerail.rundir import mounts, stores
from rerail.rundir.names import session_order
from rerail.typed import InvalidError, Typed


class Entry(Typed):
    """One line of a session's journal."""

    time: float
    event: Literal["start", "healing", "healed", "restart", "progress", "commit", "end"]
    step: int | None = None
    logs: dict[str, float] | None = None
    checkpoint_seconds: float | None = None
    step_seconds: dict[str, float] | None = None
    """The mean cost of a step so far, by use."""
    kind: str | None = None
    """At the end, how the trainer ended. At a healing, its `Way`."""
    message: str | None = None
    """At the end, why. At the start, why the session before was ended. At a restart, why it is no healing.
    At a healing, why the survivors waited."""


def log_path(session: str, rank: int, suffix: Literal["log", "jsonl"]) -> str:
    return f"logs/session-{session}_rank-{rank}.{suffix}"


@dataclass(frozen=True)
class StoredLog:
    """One rank's output or journal in one session, as a listing shows it."""

    session: str
    rank: int
    path: str
    parts: dict[int, int] = field(default_factory=dict)
    """Where each part starts and ends."""

    def read(self, store: stores.Store, offset: int = 0) -> bytes:
        """On a mount of an object store, it ends before a part that is being stored again."""
        text = bytearray()
        try:
            for start in (start for start, end in self.parts.items() if end > offset):
                text += stores.read(store, mounts.part_path(self.path, start), max(0, offset - start))
        except OSError as error:
            if not (store.local and mounts.is_being_written(error)):
                raise
        return bytes(text)


def stored_logs(store: stores.Store, *suffixes: Literal["log", "jsonl"]) -> list[StoredLog]:
    """By session and then by rank. A log is left out until the listing shows its first part."""
    pattern = rf"(session-({SESSION_PATTERN})_rank-([0-9]+)\.(?:{'|'.join(suffixes)}))(?:\.([0-9]{{9}}))?"
    found: dict[str, StoredLog] = {}
    for name, version in sorted(store.versions("logs").items()):
        if match := re.fullmatch(pattern, name):
            file, session, rank, start = match.groups("0")
            log = found.setdefault(file, StoredLog(session, int(rank), f"logs/{file}"))
            log.parts[int(start)] = int(start) + int(version.partition(" ")[0])
    begun = (log for log in found.values() if 0 in log.parts)
    return sorted(begun, key=lambda log: (session_order(log.session), log.rank))


def read(store: stores.Store) -> dict[str, list[tuple[int, Entry]]]:
    """Each session's entries with their ranks, by rank and then by time."""
    sessions = defaultdict(list)
    for log in stored_logs(store, "jsonl"):
        for line in log.read(store).splitlines():
            with contextlib.suppress(InvalidError):  # a kill can cut a line short
                sessions[log.session].append((log.rank, Entry.from_json(line)))
    return dict(sessions)
