"""Applying a pipeline's postponed maps to a raw batch, or to some of its rows."""

import functools
import zlib
from typing import TypeAlias

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops

from rerail.aliases import Nest, NestSpec
from rerail.feeds.tfdata import pipelines, remade
from rerail.feeds.tfdata.postponed import Maps
from rerail.feeds.tfdata.stateless import Counters
from rerail.frameworks import variables
from rerail.frameworks.functions import Traced

Dataset: TypeAlias = tf.data.Dataset
_ROW_STRIDE = 1 << 24
"""Between the seeds of two rows, which leaves room for the draws of a loop."""
_plain = tf.autograph.experimental.do_not_convert


class Mapper:
    """What the maps draw follows from the batch's seed and the row's place in the batch, whoever applies them.

    They stay stages of a pipeline, which reads its raw batches from a queue. One thread at a time may call this.
    """

    def __init__(self, maps: Maps, raw: NestSpec, options: tf.data.Options) -> None:
        self._maps, self._raw = maps, raw
        self._counters, self._seeds = Counters(), dict[int, tuple[tf.Variable, int]]()
        with tf.device("CPU:0"):
            self._calls = {id(stage): self._call_of(stage) for stage in maps.all}
            self._queue = tf.queue.FIFOQueue(1, [tf.int64, *(spec.dtype for spec in tf.nest.flatten(raw))])
            requests = Dataset.from_tensors(0).repeat().map(_plain(lambda _: tuple(self._queue.dequeue())))
            self._results = requests.flat_map(_plain(self._pipeline)).with_options(_unhurried(options))
        self._iterator: tf.data.Iterator = None

    def __call__(self, raw: Nest, seed: int, first_row: int = 0) -> Nest:
        """`seed` is below 2**61. `first_row` is the place in the batch of the first of these rows."""
        # An iterator that has raised may be in the middle of a batch.
        iterator, self._iterator = self._iterator or iter(self._results), None
        with tf.device("CPU:0"):
            components = [tf.constant(seed + first_row * _ROW_STRIDE, tf.int64), *tf.nest.flatten(raw)]
            tf.raw_ops.QueueEnqueueV2(handle=self._queue.queue_ref, components=components)
        result: Nest = next(iterator)
        self._iterator = iterator
        return result

    def close(self) -> None:
        self._iterator = None
        with tf.device("CPU:0"):
            self._counters.close()

    def _call_of(self, stage: Dataset) -> dict[str, object]:
        """Keras's random layers and `tf.random.Generator`s get variables of this object's own in place of theirs."""
        function = pipelines.function_of(stage)
        for variable in function.variables:
            if id(variable.handle) not in self._seeds:
                state = variable.numpy()  # a Keras layer's seed is followed by its count of calls
                own = zlib.crc32(state.tobytes()) if variables.is_generator_state(variable) else int(state[0])
                self._seeds[id(variable.handle)] = tf.Variable(state), own
        handles = {key: variable.handle for key, (variable, _) in self._seeds.items()}
        captured = [handles.get(id(tensor), tensor) for tensor in function.captured_inputs]
        return {"f": self._counters.copy(function), "other_arguments": captured}

    def _pipeline(self, seed: tf.Tensor, *parts: tf.Tensor) -> Dataset:
        maps = self._maps
        for part, spec in zip(parts, tf.nest.flatten(self._raw), strict=True):
            part.set_shape([None, *spec.shape[1:]] if maps.batch is not None else spec.shape)
        if maps.batch is None:
            data = Dataset.from_tensors(parts)
        else:
            data = self._mapped(self._rows(parts, seed), maps.of_rows, seed + _ROW_STRIDE)
            if maps.keep_rows_apart:
                return data.batch(maps.batch._batch_size)
            data = dataset_ops._VariantDataset(remade.on(maps.batch, data)._variant_tensor, maps.batch.element_spec)
        return self._mapped(data, maps.of_batches, seed)

    def _rows(self, leaves: tuple[tf.Tensor, ...], seed: tf.Tensor) -> Dataset:
        if self._maps.zip is None:
            return Dataset.from_tensor_slices(leaves)
        remaining, parts = iter(leaves), []
        for raw, maps in self._maps.of_parts:
            own = tuple(next(remaining) for _ in tf.nest.flatten(raw.element_spec))
            parts.append(self._mapped(Dataset.from_tensor_slices(own), maps, seed))
        return dataset_ops._VariantDataset(Dataset.zip(tuple(parts))._variant_tensor, self._maps.zip.element_spec)

    def _mapped(self, data: Dataset, stages: list[Dataset], seed: tf.Tensor) -> Dataset:
        """From the first map that draws to the last, an element passes through all before the next one begins."""
        drawing = [index for index, stage in enumerate(stages) if _draws(pipelines.function_of(stage))]
        for index, stage in enumerate(stages):
            if index in drawing[:1]:
                data = data.enumerate().map(_plain(functools.partial(self._seeded, seed)))
            make = tf.raw_ops.MapDataset
            in_turn = stages is self._maps.of_batches or (drawing and drawing[0] <= index <= drawing[-1])
            if not in_turn and (calls := _parallel_calls(stage)) is not None:
                make = functools.partial(
                    tf.raw_ops.ParallelMapDatasetV2, num_parallel_calls=calls, deterministic="true"
                )
            variant = make(
                input_dataset=data._variant_tensor,
                preserve_cardinality=True,
                **self._calls[id(stage)],
                **stage._common_args,
            )
            data = dataset_ops._VariantDataset(variant, stage.element_spec)
        return data

    def _seeded(self, seed: tf.Tensor, index: tf.Tensor, element: Nest) -> Nest:
        seed += index * _ROW_STRIDE
        self._counters.set(seed)
        for variable, own in self._seeds.values():
            drawn = tf.random.stateless_uniform(variable.shape, tf.stack([seed, own]), 0, 1 << 30, tf.int64)
            variable.assign(tf.cast(drawn, variable.dtype))
        return element


def _draws(function: Traced) -> bool:
    return bool(function.variables) or pipelines.draws(pipelines.op_types([function]))


def _parallel_calls(stage: Dataset) -> tf.Tensor | int | None:
    """TensorFlow runs a map in parallel unasked, which for a cheap one costs more than the map itself."""
    unasked = tf.data.AUTOTUNE if pipelines.look_costly([pipelines.function_of(stage)]) else None
    return getattr(stage, "_num_parallel_calls", unasked)


def _unhurried(given: tf.data.Options) -> tf.data.Options:
    """With the script's limits on threads, and with nothing that would read the queue before it is filled."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    for name in ("private_threadpool_size", "max_intra_op_parallelism"):
        if (limit := getattr(given.threading, name)) is not None:
            setattr(options.threading, name, limit)
    return options
