"""Any TensorFlow checkpoint, with names that a person can read."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from rerail.errors import RerailError
from rerail.rundir import stores
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName

_BOOKKEEPING = re.compile(r"rerail/.*|_CHECKPOINTABLE_OBJECT_GRAPH")


class Bundle:
    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        try:
            self._reader = tf.train.load_checkpoint(str(prefix))
            keys = sorted(self._reader.get_variable_to_shape_map())
        except (tf.errors.OpError, ValueError, IndexError, RuntimeError):
            raise RerailError(f"{prefix} is neither a run directory nor a whole TensorFlow checkpoint") from None
        self._keys = {
            key.replace("/.ATTRIBUTES/VARIABLE_VALUE", ""): key for key in keys if not _BOOKKEEPING.fullmatch(key)
        }

    def describe(self) -> dict[str, tuple[str, list[int]]]:
        dtypes, shapes = self._reader.get_variable_to_dtype_map(), self._reader.get_variable_to_shape_map()
        return {name: (dtypes[key].name, shapes[key]) for name, key in self._keys.items()}

    def read(self, name: str) -> np.ndarray:
        if name not in self._keys:
            raise RerailError(f"{self.prefix} has no tensor named {name}")
        try:
            return np.asarray(self._reader.get_tensor(self._keys[name]))
        except (tf.errors.OpError, IndexError, RuntimeError) as error:
            raise RerailError(f"cannot read {name} from {self.prefix}: {error}") from None


@contextlib.contextmanager
def opened(directory: RunDirectory, name: CheckpointName | None) -> Iterator[Bundle]:
    """A run's checkpoint or, without a name, whatever plain one is at the directory's location."""
    if name is None:
        yield Bundle(_prefix(Path(str(directory))))
        return
    with tempfile.TemporaryDirectory(prefix="rerail-") as scratch:
        yield Bundle(stores.fetch(directory.store, str(name), directory.manifest(name).files, Path(scratch)) / "model")


def _prefix(path: Path) -> Path:
    if not path.is_dir():
        return Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path)))
    return next((path / it for it in ("model", "variables/variables") if (path / f"{it}.index").exists()), path)
