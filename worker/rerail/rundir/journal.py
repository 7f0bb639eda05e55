"""What happened in each session, for `rerail report`. Nothing that resumes a run reads it."""

import contextlib
import re
from collections import defaultdict
from typing import Literal

from pydantic import ValidationError

from rerail.protocol import SESSION_PATTERN, Message, session_number
from rerail.rundir import stores


class Entry(Message):
    """One line of a session's journal."""

    time: float
    event: Literal["start", "progress", "commit", "end"]
    step: int | None = None
    logs: dict[str, float] | None = None
    checkpoint_seconds: float | None = None
    kind: str | None = None
    """How the trainer ended."""
    message: str | None = None
    """At the end, why. At the start, why the controller ended the session before."""


def log_path(session: str, rank: int, suffix: Literal["log", "jsonl"]) -> str:
    return f"logs/session-{session}_rank-{rank}.{suffix}"


def log_files(store: stores.Store, suffix: Literal["log", "jsonl"]) -> list[tuple[str, int]]:
    """(session, rank), in that order."""
    matches = (re.fullmatch(rf"session-({SESSION_PATTERN})_rank-([0-9]+)\.{suffix}", it) for it in store.list("logs"))
    return sorted(((it[1], int(it[2])) for it in matches if it), key=lambda it: (session_number(it[0]), it))


def read(store: stores.Store) -> dict[str, list[tuple[int, Entry]]]:
    """Each session's entries with their ranks, by rank and then by time."""
    sessions = defaultdict(list)
    for session, rank in log_files(store, "jsonl"):
        for line in stores.read(store, log_path(session, rank, "jsonl")).splitlines():
            with contextlib.suppress(ValidationError):  # a kill can cut a line short
                sessions[session].append((rank, Entry.model_validate_json(line)))
    return dict(sessions)
