"""A committed checkpoint's files, made readable for TensorFlow on this machine."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf

from rerail import typed
from rerail.checkpoint.bundle import Bundle
from rerail.errors import DamagedError
from rerail.objects import values
from rerail.rundir import scratch, stores
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName, shard_name
from rerail.state import upgrades
from rerail.state.snapshot import RankRecord


class StoredCheckpoint:
    """One checkpoint. Its files are linked into a scratch folder when first needed, after a download if need be.

    TensorFlow takes a checkpoint's path as a glob pattern, so it must never see the run directory's own name.
    """

    def __init__(self, directory: RunDirectory, name: CheckpointName, home: Path | None = None) -> None:
        self.name, self.manifest = name, upgrades.manifest(directory.manifest(name))
        self._directory, self._home = directory, home
        self._folder: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the scratch folder. A later read makes another."""
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None

    def prefix(self, part: str) -> Path:
        """The local path, without a suffix, of the files of `model` or of a `worker-N`."""
        folder = self._folder = scratch.made(self._folder or scratch.name_in(self._home, "rerail-"))
        files = [file for file in self.manifest.files if file.startswith(f"{part}.")]
        if not all((folder / file).exists() for file in files):
            try:
                source = stores.fetch(self._directory.store, str(self.name), files, folder / "downloads")
            except FileNotFoundError:
                raise DamagedError(f"a file of {self.name}/{part} is missing") from None
            _link(folder, source, zip(files, files, strict=True))
            if part == "model":
                self._match_shards_to_index(folder, source)
        return folder / part

    def _match_shards_to_index(self, folder: Path, source: Path) -> None:
        workers = self.manifest.workers
        order = upgrades.shard_order(workers, lambda: Bundle(folder / "model", f"{self.name}/model").read)
        _link(folder, source, ((shard_name(at, workers), shard_name(rank, workers)) for at, rank in enumerate(order)))

    def bundle(self, part: str = "model") -> Bundle:
        return Bundle(self.prefix(part), f"{self.name}/{part}")

    def record(self, rank: int = 0) -> RankRecord:
        try:
            stored = json.loads(self.prefix(f"worker-{rank}").with_suffix(".json").read_bytes())
            return upgrades.rank_record(typed.read(RankRecord, stored))
        except (FileNotFoundError, ValueError, RecursionError):
            raise DamagedError(f"{self.name}/worker-{rank}.json is not a worker's record") from None

    def arrays(self, rank: int = 0) -> dict[str, np.ndarray]:
        """The arrays that a rank's record refers to."""
        own = self.bundle(f"worker-{rank}")
        return {name: np.array(own.read(name)) for name in own.describe() if name.startswith(values.ARRAYS)}

    def iterator(self, rank: int) -> bytes | None:
        file = self.prefix(f"worker-{rank}").with_suffix(".iterator")
        return file.read_bytes() if file.name in self.manifest.files else None

    def verify(self, *, part: int = 0, parts: int = 1) -> None:
        """Checks files' checksums and reads tensors, or raises `DamagedError`. `parts` ranks can divide that work."""
        self._directory.verify(self.name, part=part, parts=parts)
        model = self.bundle()
        shared = model.describe()
        for name in list(shared)[part::parts]:
            model.read(name)
        for rank in range(part, self.manifest.workers, parts):
            record, worker = self.record(rank), self.bundle(f"worker-{rank}")
            own = worker.describe()
            for name in own:
                worker.read(name)
            for name, dtype, shape in record.variables:
                found = (own if name in record.own else shared).get(name)
                if not found or found[0] != dtype or not tf.TensorShape(shape).is_compatible_with(found[1]):
                    raise DamagedError(f"{self.name} lacks rank {rank}'s {name}")


def _link(folder: Path, source: Path, names: Iterable[tuple[str, str]]) -> None:
    for link, file in names:
        (folder / link).unlink(missing_ok=True)
        (folder / link).symlink_to(source / file)
