"""Datasets as a script with a strategy of its own passes them: distributed, or sharded by hand."""

import contextlib

import tensorflow as tf
from tensorflow.python.data.experimental.ops import distribute

from rerail.aliases import Input
from rerail.errors import RerailError
from rerail.feeds import rows
from rerail.feeds.reader import Reader
from rerail.feeds.tfdata import pipelines, postponed
from rerail.feeds.tfdata.datasets import GlobalDataset, WorkerDataset
from rerail.feeds.tfdata.postponed_dataset import PostponedDataset


def undistributed(x: Input) -> Input:
    """The Dataset or the function that a strategy has made `x` from. Anything else is returned as it is."""
    if not isinstance(x, tf.distribute.DistributedDataset):
        return x
    if (origin := getattr(x, "_original_dataset", getattr(x, "_dataset_fn", None))) is None:
        raise RerailError(
            "this distributed dataset does not tell what it was made from, so its position cannot be saved: "
            "pass that Dataset or function itself"
        )
    return origin


def is_by_hand(dataset: tf.data.Dataset, reader: Reader) -> bool:
    """A Dataset is each rank's own if the script has said so, by `shard` or by switching auto-sharding off, and it
    does differ between them. Any other difference is an accident, which the feed refuses."""
    if reader.group.size == 1:
        return False
    off = dataset.options().experimental_distribute.auto_shard_policy == tf.data.experimental.AutoShardPolicy.OFF
    own = [(int(stage._num_shards), int(stage._index)) for stage in pipelines.named(dataset, "ShardDataset")]
    shards, offs = zip(*reader.gather([own, off]), strict=True)
    return _differ(list(shards)) or (all(offs) and _differ(reader.gather(_outline(dataset, reader))))


def source_for(dataset: tf.data.Dataset, reader: Reader) -> GlobalDataset:
    if not is_by_hand(dataset, reader):
        parts = postponed.split(dataset)
        if parts.maps:
            return PostponedDataset(dataset, parts, reader)
        return GlobalDataset(dataset, reader, reads_all=parts.obstacle)
    size = reader.group.size
    remark = f"differs between the workers, so each reads all of its own, and takes 1/{size} of a batch in a step"
    return WorkerDataset(_rebatched(dataset, reader.group.rank, size), reader, remark)


def _rebatched(dataset: tf.data.Dataset, rank: int, workers: int) -> tf.data.Dataset:
    """Cuts each batch in as many as there are workers, so that the ranks' rows of a step add up to one batch."""
    if not any(spec.shape.rank == 0 for spec in tf.nest.flatten(dataset.element_spec) if hasattr(spec, "shape")):
        size = int(distribute.compute_batch_size(dataset))
        if size < 0:
            return distribute._LegacyRebatchDataset(dataset, workers)
        return dataset.rebatch(distribute.batch_sizes_for_worker(size, workers, 1, rank))
    return dataset  # it has no batches, which its reader says better than TensorFlow


def _differ(values: list[object]) -> bool:
    return any(value != values[0] for value in values)


def _outline(dataset: tf.data.Dataset, reader: Reader) -> object:
    with contextlib.closing(GlobalDataset(dataset, reader)) as source:
        source.prepare_trial()
        first = source.example()
        return source.size, first and rows.fingerprint(first.whole)
