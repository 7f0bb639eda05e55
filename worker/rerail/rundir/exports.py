"""A session's exported models, and `export/`, the copy of the one with which the job succeeded.

`export/` may hold the user's own files too. They are never removed or overwritten.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from rerail.errors import RerailError
from rerail.protocol import SESSION_PATTERN
from rerail.rundir import outages, spoilt, stores
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import export_name

PUBLISHED = "export"
_INDEX = "export.json"


def store_export(store: stores.Store, folder: str, source: Path) -> None:
    """Adds the files under `source` to an export. The index, written last, lists what is whole."""
    added = [path.relative_to(source).as_posix() for path in sorted(source.rglob("*")) if path.is_file()]
    listed = _listed_models(store) if folder == PUBLISHED else exported(store, folder)
    if folder == PUBLISHED and (taken := _in_the_way(store, [*added, _INDEX], [*listed, _INDEX] if listed else [])):
        raise RerailError(f"cannot export over {taken}, which rerail did not write: move that away")
    for name in added:
        stores.upload(store, source / name, f"{folder}/{name}")
    _write_index(store, folder, {*listed, *added})


def copy_model(store: stores.Store, model: str, source: str, target: str) -> None:
    """Adds both forms of a model in one session's export to another's."""
    names = [name for name in exported(store, source) if name.partition("/")[0] in (model, f"{model}.keras")]
    for name in names:
        stores.copy(store, f"{source}/{name}", f"{target}/{name}")
    _write_index(store, target, {*exported(store, target), *names})


def _write_index(store: stores.Store, folder: str, names: set[str]) -> None:
    stores.write(store, f"{folder}/{_INDEX}", json.dumps(sorted(names)).encode())


def exported(store: stores.Store, folder: str) -> list[str]:
    """The files of an export. None, if its index is missing or is not rerail's."""
    with contextlib.suppress(FileNotFoundError, ValueError, RecursionError):
        names = json.loads(stores.read_record(store, f"{folder}/{_INDEX}"))
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return list(filter(stores.stays_inside, names))
    return []


def publish(directory: RunDirectory, folder: str | None, job: str | None = None) -> str:
    """Copies a session's export to `export/`. Returns what keeps a whole, sound model from being there, if anything."""
    advice = spoilt.of_run(directory, job)
    if not (folder and (names := exported(directory.store, folder))):
        return _without_a_model(directory, advice)
    problem = _copy(directory, folder, names)
    return f"{problem or f'the script has exported to {directory}/{PUBLISHED}'}, but {advice}" if advice else problem


def _copy(directory: RunDirectory, folder: str, names: list[str]) -> str:
    store = directory.store
    copies = _copies(store, folder)
    if taken := _in_the_way(store, [*names, _INDEX], copies):
        return f"the model is in {directory}/{folder}, because rerail did not write {taken} and leaves it alone"
    _remove(store, copies)
    for name in [*names, _INDEX]:
        stores.copy(store, f"{folder}/{name}", f"{PUBLISHED}/{name}")

    forms = {name.partition("/")[0] for name in names}
    expected = {form.removesuffix(".keras") + ending for form in forms for ending in ("", ".keras")}
    if lacking := sorted(expected - forms):
        return f"{directory}/{PUBLISHED} has only {', '.join(sorted(forms))}, since {lacking[0]} could not be exported"
    return ""


def withdraw(store: stores.Store) -> None:
    """Removes rerail's files from `export/`. This must come before a session exports again over their originals."""
    _remove(store, _copies(store, None))


def _without_a_model(directory: RunDirectory, advice: str | None) -> str:
    stale = f" ({directory}/{PUBLISHED} is from an earlier session)" if exported(directory.store, PUBLISHED) else ""
    if advice:
        return f"no model was exported{stale}, because {advice}"
    if not (latest := directory.latest()):
        return f"no model was exported{stale}, and there is no checkpoint"
    return (
        f"no model was exported{stale}; its weights are in the checkpoint of step {latest.step}: "
        f"build the model and call rerail.load_weights(model, {str(directory)!r})"
    )


def session_folders(store: stores.Store) -> list[str]:
    """The folders that sessions have exported to."""
    return [name for name in store.list("") if re.fullmatch(export_name(SESSION_PATTERN), name)]


def _copies(store: stores.Store, newest: str | None) -> list[str]:
    """The files in `export/` that rerail put there: whole or cut-off copies of a session's files.

    Where the user has deleted the originals, the index is taken at its word.
    """
    folders = sorted({*session_folders(store), newest or ""} - {""}, reverse=True)
    contents = {folder: {*exported(store, folder), _INDEX} for folder in folders}
    listed = _listed_models(store)

    def is_copy(name: str) -> bool:
        originals = [folder for folder, names in contents.items() if name in names]
        if listed and name in (*listed, _INDEX) and set(originals) <= {newest}:
            return True
        return any(_begins_like(store, f"{PUBLISHED}/{name}", f"{folder}/{name}") for folder in originals)

    return list(filter(is_copy, store.versions(PUBLISHED)))


def _listed_models(store: stores.Store) -> list[str]:
    """The files that the index in `export/` names, unless it names anything but models, and so is the user's."""
    names = exported(store, PUBLISHED)
    models = all(name.endswith(".keras") or f"{name.partition('/')[0]}/saved_model.pb" in names for name in names)
    return names if models else []


@outages.waited_out
def _begins_like(store: stores.Store, copy: str, original: str) -> bool:
    with contextlib.suppress(FileNotFoundError), store.open(copy) as first, store.open(original) as second:
        pairs = zip(stores.chunks_of(first), itertools.chain(stores.chunks_of(second), [b""]), strict=False)
        return all(whole.startswith(part) for part, whole in pairs)
    return False


def _in_the_way(store: stores.Store, names: Collection[str], own: Collection[str]) -> str:
    """The user's files that writing `names` in `export/` would overwrite, or that stand where a folder must be.

    A link counts too, since a write would follow it.
    """
    if stores.is_file(store, PUBLISHED):
        return f"{store.location}/{PUBLISHED}"
    paths = {str(path) for name in names for path in (name, *PurePosixPath(name).parents[:-1])}
    links = {path for path in paths if store.local and (store.local / PUBLISHED / path).is_symlink()}
    taken = [
        f"{store.location}/{PUBLISHED}/{other}"
        for other in sorted(store.versions(PUBLISHED).keys() - set(own) | links)
        if any(f"{name}/".startswith(f"{other}/") or other.startswith(f"{name}/") for name in names)
    ]
    return ", ".join(taken[:5])


def _remove(store: stores.Store, copies: list[str]) -> None:
    """The index goes last, since it may be the only proof that the others are copies."""
    for name in sorted(copies, key=lambda name: name == _INDEX):
        store.remove(f"{PUBLISHED}/{name}")
    folders = {f"{PUBLISHED}/{parent}" for name in copies for parent in PurePosixPath(name).parents[:-1]}
    for folder in sorted(folders, reverse=True):
        if not store.list(folder):
            store.remove(folder)
