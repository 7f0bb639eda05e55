"""Models that a script has exported during a stage, as in a callback, and that later sessions must inherit."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping

from rerail.errors import DamagedError
from rerail.protocol import session_number
from rerail.rundir import exports, stores
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import export_name, session_order

_STEPS = "steps.json"
"""In a session's export: the step of each such model, by its name."""


def note(store: stores.Store, folder: str, name: str, step: int | None) -> None:
    """After an export. `step` is None for one between the stages, which every session makes itself."""
    before = _steps(store, folder)
    steps = {other: at for other, at in (before | {name: step}).items() if at is not None}
    if steps != before:
        store.replace(f"{folder}/{_STEPS}", json.dumps(steps).encode())


def inherit(directory: RunDirectory, folder: str, own: Mapping[str, int]) -> bool:
    """Copies them into `folder`, unless this session has made a later one. `own` has the steps of its exports.

    Returns whether the folder now holds any.
    """
    store = directory.store
    held = set(_steps(store, folder))
    for earlier, name, step in _newest_first(directory):
        if name not in held and step > own.get(name, -1):
            exports.copy_model(store, name, earlier, folder)
            note(store, folder, name, step)
            held.add(name)
    return bool(held)


def _newest_first(directory: RunDirectory) -> Iterator[tuple[str, str, int]]:
    """The folder, name and step of each that no fresh start or rollback has left behind."""
    noted = {folder: _steps(directory.store, folder) for folder in exports.session_folders(directory.store)}
    if not (any(noted.values()) and (head := directory.head()[0])):
        return
    limit = math.inf
    for session in sorted(directory.sessions(), key=session_order, reverse=True):
        if session_number(session) < head.root:
            return
        with contextlib.suppress(DamagedError):
            if (record := directory.session(session)).workers is None and record.ancestors:
                limit = min(limit, record.ancestors[0].step)
        folder = export_name(session)
        yield from ((folder, name, step) for name, step in noted.get(folder, {}).items() if step <= limit)


def _steps(store: stores.Store, folder: str) -> dict[str, int]:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return dict(json.loads(stores.read_record(store, f"{folder}/{_STEPS}")))
    return {}
