"""Exporting a trained model as NAME.keras and as the SavedModel NAME/."""

import contextlib
import io
import logging
import warnings
from pathlib import Path

from rerail.frameworks.interfaces import Model
from rerail.outside.course import Course
from rerail.rundir import exports, stage_exports
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import export_name
from rerail.session.identity import Session
from rerail.state.finite import Soundness


class Exporter:
    """Writes the models that the script asks for or, failing those, the last one that it has trained."""

    def __init__(self, session: Session, course: Course) -> None:
        self._session, self._course = session, course
        self.last_model: Model | None = None
        self._soundness: Soundness | None = None
        self._folder: str | None = None
        self._steps: dict[str, int] = {}
        """At which this process has last exported each name."""

    def note_trained(self, model: Model, soundness: Soundness | None) -> None:
        self.last_model, self._soundness = model, soundness

    def after_script(self) -> str | None:
        """Exports the last model, unless one was exported or its weights are not finite. Returns the folder."""
        session, folder = self._session, self._folder or export_name(self._session.id)
        if session.id and session.rank == 0:
            with self._course.unseen():
                if stage_exports.inherit(RunDirectory.at(session.settings.directory), folder, self._steps):
                    self._folder = folder
        if not self._folder and self.last_model is not None:
            if self._soundness is None or self._soundness.weights_are_sound():
                self.export(self.last_model, "model", strict=False)
            else:
                message = "the model is not exported, because its weights are NaN or infinite"
                session.announce("NotExported", message)
        return self._folder

    def export(self, model: Model, name: str, *, strict: bool, in_stage: bool = False) -> str:
        session = self._session
        session.wait_for_rank()
        directory = RunDirectory.at(session.settings.directory or ".")
        folder = self._folder or (export_name(session.id) if session.id else exports.PUBLISHED)
        publishing = session.id and not session.assignment  # under plain `python` no agent will
        if session.rank == 0:
            with self._course.unseen(), session.folders.temporary() as whole:
                _write_each_form(model, whole / name, session, strict=strict)
                if publishing:
                    exports.withdraw(directory.store)
                exports.store_export(directory.store, folder, whole)
                if session.id:
                    self._steps[name] = session.cursor.step
                    stage_exports.note(directory.store, folder, name, session.cursor.step if in_stage else None)
                    stage_exports.inherit(directory, folder, self._steps)
                if publishing and (problem := exports.publish(directory, folder)):
                    session.announce("ExportIncomplete", problem)
        elif in_stage:
            self._course.leave_to_rank_zero()
        self._folder = folder if session.id else None
        return f"{directory}/{folder}"


def _write_each_form(model: Model, path: Path, session: Session, *, strict: bool) -> None:
    """A form that fails leaves nothing at `path`. Unless `strict`, it only warns."""
    for write in (_write_keras, _write_saved_model):
        with session.folders.temporary() as partial:
            try:
                write(model, partial / path.name)
            except Exception as error:
                if strict:
                    raise
                session.announce("ExportFailed", f"could not export the model: {str(error).strip()[:500]}")
            else:
                for written in partial.iterdir():
                    written.rename(path.with_name(written.name))


def _write_keras(model: Model, path: Path) -> None:
    model.save(f"{path}.keras")


def _write_saved_model(model: Model, path: Path) -> None:
    """TensorFlow would say so in the script's own log."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            model.export(str(path))
    finally:
        logging.disable(disabled)
