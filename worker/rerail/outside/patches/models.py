"""The functions that every way to save, export or load a model ends in."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.checkpoint import checkpoint
from tensorflow.python.saved_model import load as saved_model_load
from tensorflow.python.saved_model import save as saved_model_save

from rerail.frameworks.adapters.adapter import Adapter, Place
from rerail.frameworks.replacement import Replacement
from rerail.outside.dealings import Dealings
from rerail.outside.model_files import ModelFiles
from rerail.outside.patches import changes, wrapping
from rerail.rundir.directory import POINTER
from rerail.rundir.stores import is_url


@dataclass(frozen=True)
class Models:
    """A save is one change. Whichever rank makes it, it appears whole."""

    dealings: Dealings
    files: ModelFiles
    on_refused_overwrite: Callable[[object], object]

    def of_tensorflow(self) -> Iterator[Replacement]:
        yield from self._of([(saved_model_save, "save_and_return_nodes")], [(saved_model_load, "load_partial")])
        yield wrapping.method(checkpoint.TrackableSaver, "save", self._save_checkpoint)
        yield from wrapping.function(tf.io, "write_file", self._writing_eagerly(place=0))
        yield wrapping.method(tf.data.Dataset, "save", self._writing_eagerly(place=1))

    def of_keras(self, adapter: Adapter) -> Iterator[Replacement]:
        yield from self._of(adapter.writers(), adapter.readers())
        # With `overwrite=False` Keras asks at the terminal, and a trainer has none.
        yield Replacement(*adapter.overwrite_question(), self.on_refused_overwrite)

    def _of(self, writers: list[Place], readers: list[Place]) -> Iterator[Replacement]:
        yield from (wrapping.method(owner, name, self._save) for owner, name in writers)  # type: ignore[arg-type]
        yield from (wrapping.method(owner, name, self._load) for owner, name in readers)  # type: ignore[arg-type]

    def _writing_eagerly(self, place: int) -> wrapping.Wrapper:
        """For an op whose path is its argument at this place. In a graph it is no dealing."""
        change = changes.changing(self.dealings, "tree", changes.at(place))
        return lambda usual, *given, **named: (
            change(usual, *given, **named) if tf.executing_eagerly() else usual(*given, **named)
        )

    def _save(self, usual: Callable[..., object], *positional: object, **named: object) -> object:
        given = wrapping.argument(usual, 1, positional, named)
        if not isinstance(given, (str, os.PathLike)):
            return usual(*positional, **named)
        arguments = inspect.signature(usual).bind(*positional, **named).arguments
        if not arguments.get("overwrite", True) and any(map(os.path.exists, (given, f"{given}.index"))):
            return self.on_refused_overwrite(given)

        def save() -> object:
            if is_url(str(given)):
                return usual(*positional, **named)
            with self.dealings.unseen(), self.files.writing(Path(given)) as elsewhere:
                return wrapping.with_argument(usual, 1, str(elsewhere), positional, named)

        if not ((site := self.dealings.site("save")) and (path := self.dealings.path(site, given))):
            return save()
        nothing: object = ([], {}) if usual.__name__ == "save_and_return_nodes" else None
        # Keras 2's weights in TensorFlow's format come with the file that `tf.train.latest_checkpoint` reads.
        is_hdf5 = path.endswith((".h5", ".hdf5", ".keras")) or arguments.get("save_format") not in (None, "tf")
        beside = [os.path.join(os.path.dirname(path), POINTER)] * (usual.__name__ == "save_weights" and not is_hdf5)
        return self.dealings.save(site, path, save, lambda: nothing, beside)

    def _save_checkpoint(
        self, usual: Callable[..., object], saver: object, file_prefix: Any, *more: object, **named: object
    ) -> object:
        number = wrapping.argument(usual, 2, (saver, file_prefix, *more), named)
        site = self.dealings.site("checkpoint") if tf.executing_eagerly() else None
        save = functools.partial(usual, saver, file_prefix, *more, **named)
        if not (site and (path := self.dealings.path(site, file_prefix))):
            return save()
        suffix = "" if number is None else f"-{int(number)}"
        return self.dealings.save(site, path + suffix, save, lambda: tf.constant(os.fspath(file_prefix) + suffix))

    def _load(self, usual: Callable[..., object], *positional: object, **named: object) -> object:
        place = next(
            at for at, name in enumerate(inspect.signature(usual).parameters) if name in ("filepath", "export_dir")
        )
        given, site = wrapping.argument(usual, place, positional, named), self.dealings.site("load")
        path = self.dealings.path(site, given)

        def load(source: str | None) -> object:
            with self.dealings.unseen(), self.files.reading():
                return wrapping.with_argument(usual, place, given if source == path else source, positional, named)

        return self.dealings.read(site, path, load, is_model=True) if site and path and not is_url(path) else load(path)
