"""TensorFlow's checkpoint files: an index, and one or more shards of data, under one prefix."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from rerail.errors import DamagedError

_BOOKKEEPING = re.compile(r"rerail/.*|_CHECKPOINTABLE_OBJECT_GRAPH")
_READ_ERRORS = (tf.errors.OpError, ValueError, IndexError, RuntimeError)


def only_shard(prefix: Path) -> Path:
    """The data file that `save` writes."""
    return prefix.with_suffix(".data-00000-of-00001")


def save(prefix: Path, tensors: Mapping[str, object]) -> None:
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=str(prefix),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )


def load(prefix: Path, dtypes: Mapping[str, tf.DType]) -> list[tf.Tensor]:
    """The tensors of these names, in their order."""
    if not dtypes:
        return []
    with tf.device("CPU:0"):
        return list(
            tf.raw_ops.RestoreV2(
                prefix=str(prefix),
                tensor_names=list(dtypes),
                shape_and_slices=[""] * len(dtypes),
                dtypes=list(dtypes.values()),
            )
        )


def merge_indexes(indexes: list[bytes], scratch: Path) -> Path:
    """Writes the index of one checkpoint whose shards are those of `indexes`, in their order.

    TensorFlow merges by renaming data files, so it is given empty ones, and the real ones never move.
    """
    prefixes = [scratch / f"merge-{number}" for number in range(len(indexes))]
    for prefix, index in zip(prefixes, indexes, strict=True):
        prefix.with_suffix(".index").write_bytes(index)
        only_shard(prefix).touch()
    with tf.device("CPU:0"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=list(map(str, prefixes)),
            destination_prefix=str(scratch / "merged"),
            delete_old_dirs=False,
        )
    return scratch / "merged.index"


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
