"""Rebuilding a `tf.data.Dataset` so that a pass over it depends on a key and on nothing that came before.

A shuffle counts the iterators made from it, and that count is in no saved iterator once the shuffle is exhausted.
So the pipeline's graph is run again for each pass, with seeds made from the key. What the key cannot reach is built
once and shared between passes: the source tensors, and every cache's contents.
"""

import collections
import copy
import glob
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import tensorflow as tf
from tensorflow.core.framework import dataset_metadata_pb2, graph_pb2
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import config, op_def_registry

from rerail.errors import RerailError
from rerail.feeds.tfdata import pipelines, remade, unseeded

# For each op that holds a seed generator: its form without one, and where its two seeds are among the inputs.
_SEEDED = {
    "ShuffleDataset": ("ShuffleDataset", 2),
    "ShuffleDatasetV3": ("ShuffleDataset", 2),
    "ShuffleAndRepeatDataset": ("ShuffleAndRepeatDataset", 2),
    "ShuffleAndRepeatDatasetV2": ("ShuffleAndRepeatDataset", 2),
    "RandomDatasetV2": ("RandomDataset", 0),
}
_STRIDE = 0x9E3779B1
_FOREVER = 1 << 62
_GRAPH_LIMIT = 2_000_000_000  # of a protocol buffer

Key: TypeAlias = int | tf.Tensor
"""What a pass's seeds follow from. Inside an unrolled `repeat` it is a tensor."""


class Reseeded:
    """A Dataset's graph, from which a copy with new seeds is made for each pass."""

    def __init__(
        self, dataset: tf.data.Dataset, *, unroll_repeats: bool, cache_owner: Callable[[], int], cache_user: str
    ) -> None:
        """A file cache that is not complete yet is written under a name of this rank and session, so that neither a
        peer's lock file nor a killed trainer's gets in the way."""
        self._dataset = dataset
        self._unroll_repeats = unroll_repeats
        self._cache_owner, self._cache_user = cache_owner, cache_user
        self._cache_files: list[str] = []
        self._caches: dict[str, tuple[str, Any]] = {}
        """For each cache's node: its file's name, and its memory."""
        light, self._sources = remade.without_large_tensors(dataset)
        if (size := pipelines.embedded_bytes(light)) > _GRAPH_LIMIT:
            raise RerailError(
                f"this Dataset holds {size / 1e9:.1f} GB of tensors, and has stages with which a shuffled one can hold "
                "2 GB: pass the arrays to rerail.fit themselves, or shuffle indices and gather the rows in `map`"
            )
        ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
        graph = graph_pb2.GraphDef.FromString(light._as_serialized_graph(external_state_policy=ignore).numpy())
        self._nodes = {node.name: node for node in graph.node}
        self._output = next(node.input[0] for node in graph.node if node.op == "_Retval")
        self._library = {function.signature.name: function for function in graph.library.function}
        self._live = {tf.compat.as_str(function.name): function for function in pipelines.functions(dataset)}
        self._separate_draws(graph.node, collections.Counter())
        self._races = not config.is_op_determinism_enabled()  # or TensorFlow itself runs stateful maps in turn
        self._keyed: dict[tuple[str, bool], bool] = {}
        self._built: dict[str, tf.Tensor] = {}

    def for_pass(self, key: int) -> tf.data.Dataset:
        """A shuffle before a cache is made again too, or each read that left the cache unfilled would have moved it."""
        for name in [name for name in self._built if self._depends_on_key(name, past_caches=True)]:
            del self._built[name]
        return dataset_ops._VariantDataset(self._build(self._output, key), self._dataset.element_spec)

    def close(self) -> None:
        self._built.clear()
        self._caches.clear()
        for prefix in self._cache_files:
            _remove(prefix)

    def _separate_draws(self, nodes: Iterable[NodeDef], earlier: collections.Counter[int]) -> None:
        """Each call of a function that draws gets a copy, in which no op without a seed repeats an earlier one."""
        calls = (call for node in nodes for call in pipelines.function_attributes(node))
        for called in (call for call in calls if self._draws(call.name)):
            function = copy.deepcopy(self._library[called.name])
            apart = unseeded.ops_of(function)
            for node in (node for node in function.node_def if node.name in apart):
                number = unseeded.number(node)
                node.attr["seed2"].i += earlier[number] << 40
                earlier[number] += 1
            self._separate_draws(function.node_def, earlier)
            name = function.signature.name = f"{called.name}_{uuid.uuid4().hex}"
            self._library[name], self._live[name], called.name = function, self._live.get(called.name), name

    def _depends_on_key(self, name: str, past_caches: bool = False) -> bool:
        """What fills a cache always gets the key 0."""
        node = self._nodes[_node_name(name)]
        if (node.name, past_caches) not in self._keyed:
            self._keyed[node.name, past_caches] = (past_caches or not node.op.startswith("CacheDataset")) and (
                _reshuffles(node)
                or any(map(self._draws, _called(node)))
                or any(map(self._depends_on_key, node.input, itertools.repeat(past_caches)))
            )
        return self._keyed[node.name, past_caches]

    def _draws(self, function: str) -> bool:
        nodes = self._library[function].node_def if function in self._library else []
        return any(pipelines.is_random(node.op) or any(map(self._draws, _called(node))) for node in nodes)

    def _has_state(self, function: str) -> bool:
        nodes = self._library[function].node_def if function in self._library else []
        return self._draws(function) or any(node.op == "AssignVariableOp" for node in nodes)

    def _build(self, name: str, key: Key) -> Any:
        node = self._nodes[_node_name(name)]
        if self._depends_on_key(name):
            result = self._run(node, key)
        else:
            if node.name not in self._built:
                with tf.init_scope():
                    self._built[node.name] = self._run(node, 0)
            result = self._built[node.name]
        return result[int(name.partition(":")[2] or 0)] if isinstance(result, (list, tuple)) else result

    def _run(self, node: NodeDef, key: Key) -> Any:
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            if tensor.dtype == tf.resource:
                return None  # the original's seed generator or cache, which is not shared
            return tf.io.parse_tensor(tensor.SerializeToString(), tf.as_dtype(tensor.dtype))
        if node.op == "TensorSliceDataset":
            name = dataset_metadata_pb2.Metadata.FromString(node.attr["metadata"].s).name.decode()
            if name in self._sources:
                return self._sources[name]._variant_tensor
        if node.op == "RepeatDataset" and self._unroll_repeats and self._depends_on_key(node.name):
            return self._unrolled(node, key)

        op = _SEEDED[node.op][0] if node.op in _SEEDED else node.op
        definition = op_def_registry.get(op)
        for control in (name for name in node.input if name.startswith("^")):
            self._build(control, key)
        names = iter(node.input)
        arguments = {arg.name: self._argument(node, arg, names, key) for arg in definition.input_arg}
        inferred = {
            name for arg in definition.input_arg for name in (arg.type_attr, arg.number_attr, arg.type_list_attr)
        }
        for attr in definition.attr:
            if attr.name in node.attr and attr.name not in inferred:
                arguments[attr.name] = self._attribute(node.attr[attr.name], key)

        seeds = node.input[_SEEDED[node.op][1] :][:2] if node.op in _SEEDED else ()
        if _reshuffles(node):
            arguments["seed2"] += 1 + key
        elif seeds and not any(int(self._build(seed, 0)) for seed in seeds):
            raise RerailError("a shuffle with reshuffle_each_iteration=False has no seed, so it cannot be made again")
        if "num_parallel_calls" in arguments and self._races and any(map(self._has_state, _called(node))):
            arguments["num_parallel_calls"] = 1
        if "deterministic" in arguments and self._races:  # or the workers would cut their shares from other batches
            arguments["deterministic"] = "true"
        if op.startswith("CacheDataset"):
            if node.name not in self._caches:
                file = self._cache_file(arguments["filename"].numpy().decode())
                self._caches[node.name] = file, tf.raw_ops.AnonymousMemoryCache()
            arguments["filename"], memory = self._caches[node.name]
            if "cache" in arguments:
                arguments["cache"] = memory.handle
        if "use_node_name_sharing" in arguments:
            arguments |= {"use_node_name_sharing": False, "shared_name": uuid.uuid4().hex}
        return getattr(tf.raw_ops, op)(**arguments)

    def _argument(self, node: NodeDef, arg: OpDef.ArgDef, names: Iterator[str], key: Key) -> Any:
        if not (arg.number_attr or arg.type_list_attr):
            return self._build(next(names), key)
        count = node.attr[arg.number_attr].i if arg.number_attr else len(node.attr[arg.type_list_attr].list.type)
        inputs = [next(names) for _ in range(count)]
        # The graph holds copies of the variables and tables that a function uses. The originals serve better.
        called = [self._live.get(name) for name in _called(node)]
        live = called[0].captured_inputs if arg.name == "other_arguments" and len(called) == 1 and called[0] else []
        return [
            live[index] if len(live) == count and live[index].dtype == tf.resource else self._build(name, key)
            for index, name in enumerate(inputs)
        ]

    def _attribute(self, value: AttrValue, key: Key) -> Any:
        kind = value.WhichOneof("value")
        if kind == "func":
            return self._reseeded_function(value.func.name, key)
        if kind == "list":
            items = value.list
            return [
                *map(tf.as_dtype, items.type),
                *map(tf.TensorShape, items.shape),
                *items.s,
                *items.i,
                *items.b,
                *items.f,
            ]
        return {"type": tf.as_dtype, "shape": tf.TensorShape}.get(kind, lambda plain: plain)(getattr(value, kind))

    def _reseeded_function(self, name: str, key: int) -> str:
        if not self._draws(name):
            return name
        function = copy.deepcopy(self._library[name])
        function.signature.name = f"{name}_pass_{key}"
        if not context.context().has_function(function.signature.name):
            for node in function.node_def:
                if pipelines.is_random(node.op):
                    node.attr["seed2"].i += 1 + key
                for called in pipelines.function_attributes(node):
                    called.name = self._reseeded_function(called.name, key)
            context.context().add_function_def(function)
        return str(function.signature.name)

    def _unrolled(self, node: NodeDef, key: Key) -> tf.Tensor:
        """`repeat` as a `flat_map` over the repetitions, whose number then is a part of the iterator's state."""
        types, shapes = (self._attribute(node.attr[name], key) for name in ("output_types", "output_shapes"))
        spec = tuple(tf.TensorSpec(shape, dtype) for dtype, shape in zip(types, shapes, strict=True))
        count = int(self._build(node.input[1], key).numpy())

        def repetition(number: tf.Tensor) -> tf.data.Dataset:
            return dataset_ops._VariantDataset(self._build(node.input[0], key + number * _STRIDE), spec)

        if count < 0 and tf.executing_eagerly():  # an endless flat_map over nothing would never return
            first = repetition(0)
            if first.cardinality() <= 0 and not iter(first).get_next_as_optional().has_value():
                count = 0
        repeated = tf.data.Dataset.range(_FOREVER if count < 0 else count)
        return repeated.flat_map(tf.autograph.experimental.do_not_convert(repetition))._variant_tensor

    def _cache_file(self, name: str) -> str:
        if not name or tf.io.gfile.exists(f"{name}.index"):
            return name
        _remove(f"{name}.rerail-{self._cache_owner()}-")
        self._cache_files.append(f"{name}.rerail-{self._cache_owner()}-{self._cache_user}")
        return self._cache_files[-1]


def _node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _reshuffles(node: NodeDef) -> bool:
    flags = [
        node.attr[name].b for name in ("reshuffle_each_iteration", "rerandomize_each_iteration") if name in node.attr
    ]
    return node.op in _SEEDED and all(flags)


def _called(node: NodeDef) -> list[str]:
    return [function.name for function in pipelines.function_attributes(node)]


def _remove(prefix: str) -> None:
    for path in glob.glob(f"{glob.escape(prefix)}*"):
        os.unlink(path)
