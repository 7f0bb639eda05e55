"""A committed checkpoint's files, made readable for TensorFlow on this machine."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf

from rerail.errors import DamagedError
from rerail.rundir import stores
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName, shard_name

_BOOKKEEPING = re.compile(r"rerail/.*|_CHECKPOINTABLE_OBJECT_GRAPH")
_READ_ERRORS = (tf.errors.OpError, ValueError, IndexError, RuntimeError)


class Bundle:
    """The tensors under one TensorFlow checkpoint prefix, by names that a person can read."""

    def __init__(self, prefix: Path, label: str) -> None:
        """`label` names the checkpoint in errors."""
        self._label = label
        try:
            self._reader = tf.train.load_checkpoint(str(prefix))
            keys = sorted(self._reader.get_variable_to_shape_map())
        except _READ_ERRORS:
            raise DamagedError(f"{label} is not a whole TensorFlow checkpoint") from None
        self._keys = {key.replace("/.ATTRIBUTES/VARIABLE_VALUE", ""): key for key in keys}

    def describe(self) -> dict[str, tuple[str, list[int]]]:
        """The dtype and shape of each tensor, without TensorFlow's and rerail's own bookkeeping."""
        dtypes, shapes = self._reader.get_variable_to_dtype_map(), self._reader.get_variable_to_shape_map()
        return {
            name: (dtypes[key].name, shapes[key]) for name, key in self._keys.items() if not _BOOKKEEPING.fullmatch(key)
        }

    def read(self, name: str) -> np.ndarray:
        if name not in self._keys:
            raise DamagedError(f"{self._label} has no tensor named {name}")
        try:
            return np.asarray(self._reader.get_tensor(self._keys[name]))
        except _READ_ERRORS as error:
            raise DamagedError(f"cannot read {name} from {self._label} ({type(error).__name__})") from None


class StoredCheckpoint:
    """Files are linked into a scratch folder when first needed, after a download if they are in an object store.

    TensorFlow takes a checkpoint's path as a glob pattern, so it must never see the run directory's own name.
    """

    def __init__(self, directory: RunDirectory, name: CheckpointName, scratch: Path | None = None) -> None:
        self.name, self.manifest = name, directory.manifest(name)
        self._store, self._scratch = directory.store, scratch
        self._folder: Path | None = None
        self._linked: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the scratch folder. A later read makes another."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder, self._linked = None, set()

    def prefix(self, part: str) -> Path:
        """The local path, without a suffix, of the files of `model` or of a `worker-N`."""
        folder = self._folder = self._folder or Path(tempfile.mkdtemp(prefix="rerail-", dir=self._scratch))
        if part not in self._linked:
            files = [file for file in self.manifest.files if file.startswith(f"{part}.")]
            try:
                source = stores.fetch(self._store, str(self.name), files, folder / "downloads")
            except FileNotFoundError:
                raise DamagedError(f"a file of {self.name}/{part} is missing") from None
            _link(folder, source, zip(files, files, strict=True))
            if part == "model":
                self._match_shards_to_index(folder, source)
            self._linked.add(part)
        return folder / part

    def _match_shards_to_index(self, folder: Path, source: Path) -> None:
        """The first release numbered the shards in the index by rank as text (0, 1, 10, 11, 2), unlike their files.

        Each shard holds its rank as a tensor, which fails its checksum when it is read from another shard.
        """
        ranks = range(self.manifest.workers)
        if (as_text := sorted(ranks, key=str)) == list(ranks):
            return
        bundle = Bundle(folder / "model", f"{self.name}/model")
        try:
            for rank in ranks:
                bundle.read(f"rerail/rank-{rank}")
        except DamagedError:
            shards = [shard_name(rank, len(ranks)) for rank in ranks]
            _link(folder, source, ((shards[number], shards[rank]) for number, rank in enumerate(as_text)))

    def bundle(self, part: str = "model") -> Bundle:
        return Bundle(self.prefix(part), f"{self.name}/{part}")

    def record(self, rank: int = 0) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.prefix(f"worker-{rank}").with_suffix(".json").read_bytes())
        except (FileNotFoundError, ValueError, RecursionError):
            raise DamagedError(f"{self.name}/worker-{rank}.json is not a worker's record") from None
        return record

    def iterator(self, rank: int) -> bytes | None:
        file = self.prefix(f"worker-{rank}").with_suffix(".iterator")
        return file.read_bytes() if file.name in self.manifest.files else None

    def read_every_tensor(self, *, part: int = 0, parts: int = 1) -> None:
        """Raises `DamagedError` unless one of `parts` shares of the checkpoint can be restored."""
        model = self.bundle()
        shared = model.describe()
        for name in list(shared)[part::parts]:
            model.read(name)
        for rank in range(part, self.manifest.workers, parts):
            record, worker = self.record(rank), self.bundle(f"worker-{rank}")
            own = worker.describe()
            for name in own:
                worker.read(name)
            for name, dtype, shape in record["variables"]:
                if (own if name in record["own"] else shared).get(name) != (dtype, shape):
                    raise DamagedError(f"{self.name} lacks rank {rank}'s {name}")


def _link(folder: Path, source: Path, names: Iterable[tuple[str, str]]) -> None:
    for link, file in names:
        (folder / link).unlink(missing_ok=True)
        (folder / link).symlink_to(source / file)
