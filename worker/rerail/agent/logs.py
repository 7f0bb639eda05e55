"""Keeping each trainer's output and journal in the run directory, where they outlive the pod."""

import contextlib
import threading
import time
from typing import Literal

from rerail.protocol import Assignment, Commit, Exit, Progress
from rerail.rundir import mounts, outages
from rerail.rundir.journal import Entry, log_path
from rerail.rundir.stores import Store
from rerail.text import warn

_LIMIT = 16 << 20
_PART = 32 << 10
"""Where a log cannot be appended to, its last part is stored again until it has this many bytes."""
_SAMPLE_SECONDS = 0.1
_THINNING = 500
"""Progress is sampled once in this fraction of the session's age, so a month's journal has some thousand lines."""


class _File:
    """Collects text in memory. `flush` does the I/O, so that slow storage never holds the agent up."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path
        self._text = bytearray()
        self._flushed = self._part_start = 0
        self._appends, self._has_warned = True, False
        self._is_in_doubt = False
        """Whether the last append failed, and so may have stored a part of its text."""
        self._flushing = threading.Lock()

    def add(self, chunk: bytes) -> None:
        if len(self._text) < _LIMIT:
            self._text += chunk
            if len(self._text) >= _LIMIT:
                self._text += b"\nrerail: this log is full; the rest is only in the pod's own log\n"

    def flush(self) -> None:
        with self._flushing:
            try:
                if (size := len(self._text)) > self._flushed:
                    self._store_up_to(size)
                    self._flushed = size
            except OSError as error:  # tried again next time; a log is not worth a failed job
                self._warn(error)

    def _store_up_to(self, size: int) -> None:
        if (folder := self._store.local) and self._appends:
            (folder / "logs").mkdir(exist_ok=True)
            file = folder / self._path
            if self._is_in_doubt and file.is_file():
                self._flushed = max(self._flushed, file.stat().st_size)
            self._is_in_doubt = True
            self._appends = mounts.append(file, bytes(self._text[self._flushed : size]))
            self._is_in_doubt = False
            if self._appends:
                return
        start = self._part_start
        self._store.replace(mounts.part_path(self._path, start), bytes(self._text[start:size]))
        self._part_start = size if size - start >= _PART else start

    def _warn(self, error: OSError) -> None:
        """An outage, a full disk and a run directory that is gone are reported by whatever else meets them."""
        is_known = outages.is_outage(error) or outages.is_full(error) or isinstance(error, FileNotFoundError)
        if not (is_known or self._has_warned):
            self._has_warned, cause = True, error.strerror or error
            warn(f"cannot store {self._store.location}/{self._path} ({cause}), so that log is incomplete")


class Log:
    """One rank's output and journal. Rank 0 keeps the session's journal, and the others add only their own failures."""

    def __init__(self, store: Store, assignment: Assignment) -> None:
        self._output, self._journal = (
            _File(store, log_path(assignment.session, assignment.rank, suffix)) for suffix in ("log", "jsonl")
        )
        self._leads = assignment.rank == 0
        self._started = time.time()
        self._sampled, self._ended, self._healing = 0.0, False, False
        self._waiting: Entry | None = None

    def begin(self, assignment: Assignment) -> None:
        self._started = time.time()
        if self._leads:
            self._write(Entry(time=self._started, event="start", message=assignment.after))
            self._healing = bool(assignment.survivors)
            if self._healing or assignment.not_healed:
                event: Literal["healing", "restart"] = "healing" if self._healing else "restart"
                why = assignment.not_healed or assignment.waits_because
                self._write(Entry(time=self._started, event=event, kind=assignment.way, message=why))

    def _write(self, entry: Entry) -> None:
        self._journal.add(entry.to_json(without_none=True).encode() + b"\n")

    def add(self, chunk: bytes) -> None:
        self._output.add(chunk)

    def note_commit(self, commit: Commit) -> None:
        if self._leads:
            self._write(Entry(time=time.time(), event="commit", step=commit.step))

    def note_progress(self, progress: Progress) -> None:
        if self._healing and progress.resumed_step is not None:
            self._healing = False
            self._write(Entry(time=time.time(), event="healed", step=progress.resumed_step))
        if self._leads and progress.steps_done:
            now = time.time()
            self._waiting = Entry(
                time=now,
                event="progress",
                step_seconds=progress.seconds_by_step(),
                step=progress.step,
                logs=progress.logs,
                checkpoint_seconds=progress.checkpoint_seconds,
            )
            if now - self._sampled >= max(_SAMPLE_SECONDS, (now - self._started) / _THINNING):
                self._sample()

    def _sample(self) -> None:
        if self._waiting:
            self._write(self._waiting)
            self._sampled, self._waiting = self._waiting.time, None

    def end(self, how: Exit) -> None:
        self._ended = True
        self._sample()
        if self._leads or how.kind not in ("peer", "paused", "finished", "stopped"):
            self._write(Entry(time=time.time(), event="end", kind=how.kind, message=how.message or None))

    def flush(self) -> None:
        """Stores what is new. Only the flush after the trainer's end waits out an outage, since no other follows it."""
        with contextlib.nullcontext() if self._ended else outages.briefly():
            self._output.flush()
            self._journal.flush()
