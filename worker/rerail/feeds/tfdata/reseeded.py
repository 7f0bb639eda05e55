"""Rebuilding a `tf.data.Dataset` so that a pass over it depends on a key and on nothing that came before.

A shuffle counts the iterators made from it, and that count is in no saved iterator once the shuffle is exhausted.
So the pipeline's graph is run again for each pass, with seeds made from the key. What the key cannot reach is built
once and shared between passes: the source tensors, and every cache.

A cache is always filled with what TensorFlow's first reading of its input gives, so all its readers see the same rows.
"""

import collections
import copy
import uuid
from collections.abc import Iterable, Iterator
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
from rerail.feeds.tfdata.cache_files import CacheFiles

# For each op that holds a seed generator: its form without one, and where its two seeds are among the inputs.
_SEEDED = {
    "ShuffleDataset": ("ShuffleDataset", 2),
    "ShuffleDatasetV3": ("ShuffleDataset", 2),
    "ShuffleAndRepeatDataset": ("ShuffleAndRepeatDataset", 2),
    "ShuffleAndRepeatDatasetV2": ("ShuffleAndRepeatDataset", 2),
    "RandomDatasetV2": ("RandomDataset", 0),
}
_STRIDE = 0x9E3779B1
_AS_GIVEN = -1
"""The key that leaves every seed as it is."""
_FOREVER = 1 << 62
_GRAPH_LIMIT = 2_000_000_000  # of a protocol buffer

Key: TypeAlias = int | tf.Tensor | None
"""What a pass's seeds follow from. Inside an unrolled `repeat` it is a tensor. With None, they are the original's."""


class Reseeded:
    """A Dataset's graph, from which a copy with new seeds is made for each pass."""

    def __init__(self, dataset: tf.data.Dataset, *, unroll_repeats: bool, files: CacheFiles | None = None) -> None:
        """`unroll_repeats` is for iterators that are saved. Without `files`, file caches keep the script's names."""
        self.stand_ins: dict[int, tf.Variable] = {}
        """What takes the place of a variable, by the `id` of that one's handle. It is filled before the first pass."""
        self._dataset, self._unroll_repeats, self._files = dataset, unroll_repeats, files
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
        self._keyed: dict[str, bool] = {}
        for node in graph.node:  # inputs come first, so this does not recurse far
            self._depends_on_key(node.name)
        self._built: dict[str, tf.Tensor] = {}

    @property
    def has_original_shuffles(self) -> bool:
        """Whether a pass with the key None is the original's next, and counts as one."""
        return not self._sources

    def for_pass(self, key: int | None) -> tf.data.Dataset:
        with pipelines.room_to_recurse(self._dataset):
            return dataset_ops._VariantDataset(self._build(self._output, key), self._dataset.element_spec)

    def close(self) -> None:
        self._built.clear()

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

    def _depends_on_key(self, name: str) -> bool:
        node = self._nodes[_node_name(name)]
        if node.name not in self._keyed:
            self._keyed[node.name] = not node.op.startswith("CacheDataset") and (
                _reshuffles(node) or any(map(self._draws, _called(node))) or any(map(self._depends_on_key, node.input))
            )
        return self._keyed[node.name]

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
                    self._built[node.name] = self._run(node, _AS_GIVEN)
            result = self._built[node.name]
        return result[int(name.partition(":")[2] or 0)] if isinstance(result, (list, tuple)) else result

    def _run(self, node: NodeDef, key: Key) -> Any:
        if node.op == "Const":
            tensor = node.attr["value"].tensor
            return tf.io.parse_tensor(tensor.SerializeToString(), tf.as_dtype(tensor.dtype))
        if node.op == "TensorSliceDataset":
            name = dataset_metadata_pb2.Metadata.FromString(node.attr["metadata"].s).name.decode()
            if name in self._sources:
                return self._sources[name]._variant_tensor
        if node.op.startswith("CacheDataset"):
            return self._cache(node)
        if node.op == "RepeatDataset" and self._unroll_repeats and self._depends_on_key(node.name):
            return self._unrolled(node, key)

        op = _SEEDED[node.op][0] if node.op in _SEEDED and key is not None else node.op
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
                arguments[attr.name] = self._attribute(node.attr[attr.name], _AS_GIVEN if key is None else key)

        seeds = node.input[_SEEDED[node.op][1] :][:2] if node.op in _SEEDED and key is not None else ()
        if key is not None and _reshuffles(node):
            arguments["seed2"] += 1 + key
        elif seeds and not any(int(self._build(seed, 0)) for seed in seeds):
            raise RerailError("a shuffle with reshuffle_each_iteration=False has no seed, so it cannot be made again")
        if "num_parallel_calls" in arguments and self._races and any(map(self._has_state, _called(node))):
            arguments["num_parallel_calls"] = 1
        if "deterministic" in arguments and self._races:  # or the workers would cut their shares from other batches
            arguments["deterministic"] = "true"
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
        live = [self.stand_ins[id(given)].handle if id(given) in self.stand_ins else given for given in live]
        return [
            live[index] if len(live) == count and live[index].dtype == tf.resource else self._build(name, key)
            for index, name in enumerate(inputs)
        ]

    def _attribute(self, value: AttrValue, key: int) -> Any:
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
        function.signature.name = f"{name}_pass_{1 + key}"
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
        spec = self._spec(node)
        count = int(self._build(node.input[1], key).numpy())

        def repetition(number: tf.Tensor) -> tf.data.Dataset:
            return dataset_ops._VariantDataset(self._build(node.input[0], key + number * _STRIDE), spec)

        if count < 0 and tf.executing_eagerly():  # an endless flat_map over nothing would never return
            first = repetition(0)
            if first.cardinality() <= 0 and not iter(first).get_next_as_optional().has_value():
                count = 0
        repeated = tf.data.Dataset.range(_FOREVER if count < 0 else count)
        return repeated.flat_map(tf.autograph.experimental.do_not_convert(repetition))._variant_tensor

    def _spec(self, node: NodeDef) -> tuple[tf.TensorSpec, ...]:
        types, shapes = (self._attribute(node.attr[name], 0) for name in ("output_types", "output_shapes"))
        return tuple(tf.TensorSpec(shape, dtype) for dtype, shape in zip(types, shapes, strict=True))

    def _cache(self, node: NodeDef) -> tf.Tensor:
        """It has the memory of the script's own cache, which may be full already, unless that would spoil a saved
        iterator: TensorFlow takes one that was filling a cache for exhausted, if another has filled it meanwhile."""
        spec, is_steady = self._spec(node), not self._depends_on_key(node.input[0])

        def reading(_: object) -> tf.data.Dataset:
            return dataset_ops._VariantDataset(self._build(node.input[0], _AS_GIVEN), spec)

        # Each iterator gets new shuffles, or a reading that left the cache unfilled would have moved them on.
        once = tf.data.Dataset.range(1)
        source = reading(0) if is_steady else once.flat_map(tf.autograph.experimental.do_not_convert(reading))
        name = self._build(node.input[1], 0).numpy().decode()
        memory = tf.raw_ops.DummyMemoryCache()
        if node.op == "CacheDatasetV2" and not (name or (is_steady and self._unroll_repeats)):
            memory = self._build(node.input[2], 0)
        return tf.raw_ops.CacheDatasetV2(
            input_dataset=source._variant_tensor,
            filename=self._files.name_for(name) if name and self._files else name,
            cache=memory,
            **{attr: self._attribute(node.attr[attr], 0) for attr in ("output_types", "output_shapes", "metadata")},
        )


def _node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


def _reshuffles(node: NodeDef) -> bool:
    flags = [
        node.attr[name].b for name in ("reshuffle_each_iteration", "rerandomize_each_iteration") if name in node.attr
    ]
    return node.op in _SEEDED and all(flags)


def _called(node: NodeDef) -> list[str]:
    return [function.name for function in pipelines.function_attributes(node)]
