"""A run directory's files on stdout, for a command that cannot reach its storage."""

import contextlib
import json
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rerail.rundir import journal, stores
from rerail.text import last_drawn

_FOLLOW_SECONDS = 0.5


def send_tar(store: stores.Store, folders: list[str]) -> None:
    """A log that is stored in parts comes as one file."""
    split = {log.path: log for log in journal.stored_logs(store, "log", "jsonl") if len(log.parts) > 1}
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", dereference=True) as archive:
        for folder in folders or [""]:
            for name in filter(stores.stays_inside, sorted(store.versions(folder))):
                path = f"{folder}/{name}".lstrip("/")
                # A running job may prune a file after it has been listed.
                with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(FileNotFoundError):
                    if path in split:
                        (whole := Path(scratch, "log")).write_bytes(split[path].read(store))
                        archive.add(whole, path)
                    elif path.rpartition(".")[0] not in split:
                        archive.add(stores.fetch(store, folder, [name], Path(scratch)) / name, path)


def lines(store: stores.Store, offsets: dict[str, int], rank: int | None) -> Iterator[dict[str, object]]:
    """The whole lines that the logs have gained since `offsets`, which move on."""
    for log in journal.stored_logs(store, "log"):
        if rank in (None, log.rank):
            *whole, rest = log.read(store, offset := offsets.get(log.path, 0)).split(b"\n")
            redrawn = rest.rstrip(b"\r").rfind(b"\r") + 1  # or each pass would read a progress bar's past again
            offsets[log.path] = offset + sum(len(line) + 1 for line in whole) + redrawn
            for line in whole:
                yield {"session": log.session, "rank": log.rank, "line": last_drawn(line)}


def send_logs(store: stores.Store, rank: int | None, *, follow: bool) -> None:
    offsets: dict[str, int] = {}
    while True:
        sys.stdout.writelines(json.dumps(line) + "\n" for line in lines(store, offsets, rank))
        sys.stdout.flush()
        if not follow:
            return
        time.sleep(_FOLLOW_SECONDS)
