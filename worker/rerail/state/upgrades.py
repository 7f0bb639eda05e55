"""What earlier releases have stored, in today's form. Each function leaves what today's rerail has stored as it is."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rerail.aliases import Json
from rerail.errors import DamagedError
from rerail.objects import values
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import Manifest
from rerail.state.discovery import Entry, having
from rerail.state.snapshot import RankRecord

_NO_DESIGN: Json = {"settings": {}, "traced": {}, "compiled": None}


def manifest(stored: Manifest) -> Manifest:
    """The first release recorded no calls. Nor a stage's first step, since each earlier stage had a checkpoint."""
    if stored.first_step is None:
        before = CheckpointName.parse(stored.earlier[-1] if stored.earlier else None)
        stored = stored.but(first_step=before.step if before else 0)
    return stored if stored.calls else stored.but(calls=(None,) * (stored.stage + 1))


def rank_record(stored: RankRecord) -> RankRecord:
    """No change that a callback had made to the model's settings was recorded."""
    return stored if stored.design else dataclasses.replace(stored, design=_NO_DESIGN)


def shard_order(workers: int, open_model: Callable[[], Callable[[str], object]]) -> list[int]:
    """The rank of each shard in the model's index, if that numbers them as text (0, 1, 10, 11, 2), or else nothing.

    Each shard holds its rank as a tensor, which fails its checksum when it is read from another shard.
    """
    if (as_text := sorted(range(workers), key=str)) != list(range(workers)):
        read = open_model()
        try:
            for rank in range(workers):
                read(f"rerail/rank-{rank}")
        except DamagedError:
            return as_text
    return []


def variables_of_fit(
    record: RankRecord,
    own: dict[str, Entry],
    workers: int,
    of_rank_zero: Callable[[dict[str, Entry]], dict[str, tf.Tensor]],
    summed: Callable[[dict[str, Entry], float], dict[str, tf.Tensor]],
) -> dict[str, tf.Tensor]:
    """The values that replace some of a rank's `own`, where each rank made the step on its own rows.

    All ranks get rank 0's seeds, the mean of BatchNorm's statistics, and the sum of the metrics' totals.
    """
    found = {} if record.whole_metrics else summed(having(own, "total"), 1)
    if record.design is not _NO_DESIGN:
        return found
    weights = {name: entry for name, entry in having(own, "shared").items() if entry.is_weight}
    statistics = {name: entry for name, entry in weights.items() if entry.variable.dtype.is_floating}
    return of_rank_zero(having(own, "shared", "seed", "total")) | summed(statistics, 1 / workers) | found


def callback_state(stored: Any) -> dict[str, Any]:
    """The changes to a callback's attributes were a tuple, whose third item the first release lacked.

    They were found in fewer kinds of object.
    """
    if isinstance(stored, dict):
        return stored
    changed, made, facts = stored if len(stored) == 3 else (*stored, {})
    saved = {
        path: (value, path in facts.get("in_place", ()) or not isinstance(value, (np.ndarray, tf.Tensor)))
        for path, value in changed.items()
    }
    unsaved = dict.fromkeys(made, 0) | facts.get("checksums", {})
    variables = facts.get("variables", {})
    return {"saved": saved, "unsaved": unsaved, "variables": variables, "parts": {}, "is_complete": False}


def tensor(stored: tf.Tensor | np.ndarray, dtype: tf.DType) -> tf.Tensor:
    """A table's contents and a callback's variables were serialized. Another type raises `InvalidArgumentError`."""
    return tf.io.parse_tensor(stored.tobytes(), dtype) if isinstance(stored, np.ndarray) else stored


def file_sizes(record: RankRecord, csv_files: Mapping[str, str]) -> dict[str, int]:
    """By path. In place of `files`, each `CSVLogger` had the size of its file as its state."""
    states = values.entries(record.callbacks)
    return {path: size for name, path in csv_files.items() if isinstance(size := states.get(name), int)}
