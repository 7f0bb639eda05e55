"""A session's exported models, and `export/`, the copy of the newest."""

import json
from pathlib import Path

from rerail.rundir import stores

_INDEX = "export.json"


def store_export(store: stores.Store, folder: str, source: Path) -> None:
    """Adds the files under `source` to an export. The index, written last, lists what is whole."""
    added = [path.relative_to(source).as_posix() for path in sorted(source.rglob("*")) if path.is_file()]
    for name in added:
        stores.upload(store, source / name, f"{folder}/{name}")
    store.write(f"{folder}/{_INDEX}", [json.dumps(sorted({*exported(store, folder), *added})).encode()])


def exported(store: stores.Store, folder: str) -> list[str]:
    try:
        names: list[str] = json.loads(stores.read(store, f"{folder}/{_INDEX}"))
    except FileNotFoundError:
        return []
    return list(filter(stores.stays_inside, names))


def publish(store: stores.Store, folder: str) -> None:
    names = exported(store, folder)
    store.remove("export")
    for name in [*names, _INDEX]:
        with store.open(f"{folder}/{name}") as file:
            store.write(f"export/{name}", stores.chunks_of(file))
