"""Moving variables to and from TensorFlow's checkpoint files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from rerail.rundir.names import shard_name


def snapshot(variables: Iterable[Any]) -> list[Any]:
    """No copy is made now. The next update of each variable sees that its buffer is shared, and makes one."""
    return [tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype) for variable in variables]


def assign(variables: Iterable[Any], values: Iterable[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.convert_to_tensor(value, variable.dtype))


def save(prefix: Path, tensors: Mapping[str, Any]) -> None:
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=str(prefix),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(tensors.values()),
        )


def load(prefix: Path, names: list[str], dtypes: list[Any]) -> list[Any]:
    if not names:
        return []
    with tf.device("CPU:0"):
        return list(
            tf.raw_ops.RestoreV2(
                prefix=str(prefix), tensor_names=names, shape_and_slices=[""] * len(names), dtypes=dtypes
            )
        )


def merge_indexes(indexes: list[bytes], scratch: Path) -> bytes:
    """The index of one checkpoint whose shards are the ranks' parts, in rank order.

    TensorFlow merges by renaming data files, so it is given empty ones, and the real ones never move.
    """
    prefixes = [scratch / f"merge-{rank}" for rank in range(len(indexes))]
    for prefix, index in zip(prefixes, indexes, strict=True):
        prefix.with_suffix(".index").write_bytes(index)
        prefix.with_suffix(Path(shard_name(0, 1)).suffix).touch()
    with tf.device("CPU:0"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=list(map(str, prefixes)),
            destination_prefix=str(scratch / "merged"),
            delete_old_dirs=False,
        )
    return (scratch / "merged.index").read_bytes()
