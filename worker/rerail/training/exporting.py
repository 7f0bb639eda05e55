"""`rerail.export`: the trained model as NAME.keras and as the SavedModel NAME/."""

import contextlib
import io
import re
import warnings
from pathlib import Path
from typing import Any

from rerail.errors import RerailError
from rerail.rundir import exports
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import export_name
from rerail.training import run as runs


def export(model: Any, name: str = "model") -> str:
    """Rank 0 writes the model into this session's export folder, whose location is returned. The others only return.

    When the job succeeds, that folder is copied to `export/`.
    """
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        raise RerailError(f"cannot export under the name {name!r}: use letters, digits, '_', '-' and '.'")
    return _export(model, name, strict=True)


def _export(model: Any, name: str, *, strict: bool) -> str:
    run = runs.current()
    run.session.wait_until_begun()
    directory = RunDirectory.at(run.settings.directory or ".")
    folder = export_name(run.identity) if run.identity else exports.PUBLISHED
    if run.group.rank == 0:
        with run.session.folders.temporary() as whole:
            for write in (_write_keras, _write_saved_model):
                with run.session.folders.temporary() as partial:
                    try:
                        write(model, partial / name)
                    except Exception as error:
                        if strict:
                            raise
                        run.session.announce("ExportFailed", f"could not export the model: {str(error).strip()[:500]}")
                    else:
                        for path in partial.iterdir():
                            path.rename(whole / path.name)
            exports.store_export(directory.store, folder, whole)
        # Under plain `python` no agent will publish it.
        if run.identity and not run.session.assignment and (problem := exports.publish(directory, run.identity)):
            run.session.announce("ExportIncomplete", problem)
    run.exported = True
    return f"{directory}/{folder}"


def _write_keras(model: Any, path: Path) -> None:
    model.save(f"{path}.keras")


def _write_saved_model(model: Any, path: Path) -> None:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        model.export(path, format="tf_saved_model", verbose=False)


def finish() -> str | None:
    """After the script's last line: exports the last model unless the script has. Returns the export's folder."""
    run = runs.current()
    if not run.directory:
        run.session.announce("NothingTrained", "the script never called rerail.fit, so nothing was checkpointed")
    if not run.exported and run.last_model is not None:
        _export(run.last_model, "model", strict=False)
    return export_name(run.identity) if run.exported else None
