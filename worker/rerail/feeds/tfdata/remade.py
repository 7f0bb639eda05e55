"""Making a stage of a `tf.data.Dataset` again on other input, without tracing the script's functions again."""

import copy
import uuid
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.python.data.util import nest

from rerail.feeds.tfdata import pipelines

Dataset: TypeAlias = tf.data.Dataset
_LARGE_BYTES = 16 << 20


def on(stage: Dataset, *inputs: Dataset) -> Dataset:
    """A stage that has a function needs inputs of the type that it had. Any other takes those of any type."""
    return _WAYS[pipelines.kind(stage)](stage, *inputs)


def without_large_tensors(dataset: Dataset) -> tuple[Dataset, dict[str, Dataset]]:
    """A copy whose graph is small, because each large `from_tensor_slices` has only its first row in it.

    Also returns the originals, by the names of their stand-ins. One that feeds a stage of an unknown kind stays.
    """
    originals: dict[str, Dataset] = {}

    def lighter(stage: Dataset) -> Dataset:
        if pipelines.kind(stage) == "CacheDataset":  # all of its readers must get one copy, with one memory
            if "rerail_light" not in vars(stage):
                source, found = without_large_tensors(stage._inputs()[0])
                if not found:
                    return stage
                vars(stage)["rerail_light"] = on(stage, source), found
            light, found = vars(stage)["rerail_light"]
            originals.update(found)
            return light
        if pipelines.kind(stage) == "TensorSliceDataset" and pipelines.embedded_bytes(stage) > _LARGE_BYTES:
            originals[name := f"rerail_stand_in_{uuid.uuid4().hex}"] = stage
            stand_in = copy.copy(stage)
            stand_in._tensors, stand_in._name = [tensor[:1] for tensor in stage._tensors], name
            stand_in._variant_tensor_attr = tf.raw_ops.TensorSliceDataset(
                components=stand_in._tensors,
                output_shapes=stand_in._common_args["output_shapes"],
                metadata=stand_in._common_args["metadata"],
            )
            return stand_in
        if pipelines.kind(stage) not in _WAYS:
            return stage
        inputs = [lighter(source) for source in stage._inputs()]
        return (
            stage if all(new is old for new, old in zip(inputs, stage._inputs(), strict=True)) else on(stage, *inputs)
        )

    with pipelines.room_to_recurse(dataset):
        return lighter(dataset), originals


def _by_op(op: str, function: str | None, *names: str, **makers: Callable[[], tf.Tensor]) -> Callable[..., Dataset]:
    """`function` is the op's argument for the stage's function. Each of `names` is that of an argument, and with an
    underscore that of the stage's attribute, if this version of TensorFlow has it."""

    def make(stage: Dataset, source: Dataset) -> Dataset:
        made = copy.copy(stage)
        made._input_dataset = source
        arguments: dict[str, Any] = {name: getattr(stage, f"_{name}") for name in names if hasattr(stage, f"_{name}")}
        arguments |= {name: maker() for name, maker in makers.items()}
        if function:
            traced = pipelines.function_of(stage)
            arguments |= {function: traced, "other_arguments": traced.captured_inputs}
        made._variant_tensor_attr = getattr(tf.raw_ops, op)(
            input_dataset=source._variant_tensor, **arguments, **made._common_args
        )
        return made

    return make


def _restructured(stage: Dataset, source: Dataset) -> Dataset:
    """Such a stage has no op of its own."""
    made = copy.copy(stage)
    made._input_dataset, made._variant_tensor_attr = source, source._variant_tensor
    return made


_MAP = "use_inter_op_parallelism", "preserve_cardinality"
_PARALLEL = "num_parallel_calls", "deterministic"
_CYCLE = "cycle_length", "block_length"
_WAYS: dict[str, Callable[..., Dataset]] = {
    "AssertCardinalityDataset": lambda stage, source: source.apply(
        tf.data.experimental.assert_cardinality(stage._expected_cardinality)
    ),
    "BatchDataset": lambda stage, source: source.batch(stage._batch_size, stage._drop_remainder),
    "CacheDataset": lambda stage, source: source.cache(stage._filename),
    "ConcatenateDataset": lambda _, first, second: first.concatenate(second),
    "FilterDataset": _by_op("FilterDataset", "predicate"),
    "FlatMapDataset": _by_op("FlatMapDataset", "f"),
    "IgnoreErrorsDataset": lambda _, source: source.ignore_errors(),
    "InterleaveDataset": _by_op("InterleaveDataset", "f", *_CYCLE),
    "MapDataset": _by_op("MapDataset", "f", *_MAP, "force_synchronous"),
    "OptionsDataset": lambda stage, source: source.with_options(stage.options()),
    "PaddedBatchDataset": lambda stage, source: source.padded_batch(
        stage._batch_size, stage._padded_shapes, stage._padding_values, stage._drop_remainder
    ),
    "ParallelBatchDataset": lambda stage, source: source.batch(
        stage._batch_size,
        stage._drop_remainder,
        stage._num_parallel_calls,
        {"true": True, "false": False}.get(stage._deterministic),
    ),
    "ParallelInterleaveDataset": _by_op(
        "ParallelInterleaveDatasetV4", "f", *_CYCLE, *_PARALLEL, "buffer_output_elements", "prefetch_input_elements"
    ),
    "ParallelMapDataset": _by_op("ParallelMapDatasetV2", "f", *_MAP, *_PARALLEL, "use_unbounded_threadpool"),
    "PrefetchDataset": lambda stage, source: source.prefetch(int(stage._buffer_size)),
    "RepeatDataset": lambda stage, source: source.repeat(stage._count),
    "RestructuredDataset": _restructured,
    "ShardDataset": lambda stage, source: source.shard(stage._num_shards, stage._index),
    "ShuffleDataset": _by_op(
        "ShuffleDatasetV3",
        None,
        "buffer_size",
        "seed",
        "seed2",
        "reshuffle_each_iteration",
        seed_generator=tf.raw_ops.DummySeedGenerator,
    ),
    "SkipDataset": lambda stage, source: source.skip(stage._count),
    "TakeDataset": lambda stage, source: source.take(stage._count),
    "UnbatchDataset": _by_op("UnbatchDataset", None),
    "ZipDataset": lambda stage, *parts: Dataset.zip(nest.pack_sequence_as(stage._datasets, list(parts))),
}
