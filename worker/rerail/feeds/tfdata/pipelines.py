"""Looking inside a `tf.data.Dataset`. Where an argument is named `nested`, it is the `op_types` of its `functions`."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator

import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import NameAttrList
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.data.ops.dataset_ops import DatasetV1Adapter
from tensorflow.python.framework import config, op_def_registry

from rerail.exchange import host_calls
from rerail.frameworks.functions import Traced

RANDOM_OP = re.compile(
    r"Random(?!Dataset|Index).*|.*TruncatedNormal|Multinomial|SampleDistortedBoundingBox.*|(?!All)\w+CandidateSampler"
)
_COSTLY_OP = re.compile("Decode|Parse|ReadFile|PyFunc|Resize|Image|Conv|MatMul|FFT|While|Random|String|Regex")
# Marked stateful by TensorFlow, though their results follow from their inputs.
_HARMLESS_OP = re.compile(
    r"(?!Generator).*Dataset(V\d)?|Assert|Print(V2)?|If|While|Case|StatefulPartitionedCall|ReadFile|MatchingFiles"
    r"|ReadVariableOp|ResourceGather(Nd)?|LookupTable(Find|Size|Export)V2|DatasetToSingleElement|DummyIterationCounter"
)


def transformations(dataset: tf.data.Dataset, *, unwrap: bool = True) -> Iterator[tf.data.Dataset]:
    """Each stage before its inputs. `unwrap` looks behind the wrapper that `tf.compat.v1` puts around each."""
    waiting = [dataset]
    while waiting:
        stage = waiting.pop()
        while unwrap and isinstance(stage, DatasetV1Adapter):
            stage = stage._dataset
        yield stage
        waiting += reversed(stage._inputs())


@contextlib.contextmanager
def room_to_recurse(dataset: tf.data.Dataset) -> Iterator[None]:
    """Around code that calls itself for each stage, of which a `concatenate` in a loop makes hundreds."""
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(usual + 5 * sum(1 for _ in transformations(dataset)))
    try:
        yield
    finally:
        sys.setrecursionlimit(usual)


def kind(stage: tf.data.Dataset) -> str:
    return type(stage).__name__.lstrip("_")


def function_attributes(node: NodeDef) -> list[NameAttrList]:
    """The functions that a node calls."""
    values = [node.attr[name] for name in sorted(node.attr)]
    return [called for value in values for called in ([value.func] if value.HasField("func") else value.list.func)]


def constants(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """The tensors that its transformations were made with, but for their seeds."""
    stages = transformations(dataset, unwrap=False)  # as for the summaries of stored runs
    held = [value for stage in stages for name, value in vars(stage).items() if "seed" not in name]
    parts = [part for value in held for part in (value if isinstance(value, list) else [value])]
    return [part for part in parts if isinstance(part, tf.Tensor) and part.dtype not in (tf.variant, tf.resource)]


def functions(dataset: tf.data.Dataset) -> list[Traced]:
    return [wrapper.function for stage in transformations(dataset) for wrapper in stage._functions()]


def function_of(stage: tf.data.Dataset) -> Traced:
    """The function of a stage that has one, such as a `map`."""
    return stage._functions()[0].function


def op_types(traced: Iterable[Traced]) -> set[str]:
    """The kinds of op in traced functions, and in those that they call."""
    found = set()
    for function in traced:
        found |= {op.type for op in function.graph.get_operations() if not host_calls.is_exchange(op)}
        if function.graph._functions:
            library = function.graph.as_graph_def().library
            found |= {node.op for inner in library.function for node in inner.node_def}
    return found


def look_costly(traced: Iterable[Traced]) -> bool:
    return any(map(_COSTLY_OP.search, op_types(traced)))


def is_stateful(op: str) -> bool:
    definition = op_def_registry.get(op)
    return bool(definition and definition.is_stateful)


def is_random(op: str) -> bool:
    return bool(RANDOM_OP.fullmatch(op)) and is_stateful(op)


def draws(ops: Iterable[str]) -> bool:
    return any(is_random(op) or op == "AssignVariableOp" for op in ops)


def hidden_ops(nested: set[str]) -> set[str]:
    return {op for op in nested if is_stateful(op) and not _HARMLESS_OP.fullmatch(op)}


def hidden_state(nested: set[str]) -> str | None:
    """What a saved iterator would leave out, in the user's words."""
    ops = hidden_ops(nested)
    if runs_python(ops):
        return "it calls Python"
    if draws(ops):
        return "it draws random numbers"
    return f"it uses {min(ops)}" if ops else None


def misrestored(dataset: tf.data.Dataset, nested: set[str]) -> str | None:
    """The part whose iterator TensorFlow saves and restores without an error, but wrongly."""
    kinds = " ".join([*(type(stage).__name__ for stage in transformations(dataset)), *nested])
    if "csvdataset" in kinds.lower():  # after a header, it skips a buffer's worth of rows
        return "a CSV reader"
    if "SnapshotDataset" in kinds:  # it yields empty elements
        return "a snapshot"
    # It forgets which inputs have run out, and then waits for their end for ever.
    if "DirectedInterleaveDataset" in nested or any(map(_drains_all, named(dataset, "DirectedInterleaveDataset"))):
        return "a mix of datasets that run out"
    return None


def _drains_all(mix: tf.data.Dataset) -> bool:
    endless = any(part.cardinality() == tf.data.INFINITE_CARDINALITY for part in mix._data_inputs)
    return not (endless or mix._stop_on_empty_dataset)


def runs_python(ops: Iterable[str]) -> bool:
    return any("PyFunc" in op or op == "GeneratorDataset" for op in ops)


def caches(dataset: tf.data.Dataset) -> list[str]:
    """The file name of each `cache`, or "" for one in memory."""
    return [stage._filename.numpy().decode() for stage in named(dataset, "CacheDataset")]


def unsteady_caches(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The caches whose input may differ each time that TensorFlow reads it."""
    return [cache for cache in named(dataset, "CacheDataset") if reshuffles(cache) or draws(op_types(functions(cache)))]


def caches_of_python(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return [cache for cache in named(dataset, "CacheDataset") if runs_python(op_types(functions(cache)))]


def reshuffles(dataset: tf.data.Dataset) -> bool:
    """Whether its order depends on how many iterators have been made from it."""
    flags = "_reshuffle_each_iteration", "_rerandomize"
    return any(getattr(stage, flag, False) for stage in transformations(dataset) for flag in flags)


def has_revised_order(dataset: tf.data.Dataset, nested: set[str]) -> bool:
    """Whether the first release gave its rows in another order, or with other draws."""
    is_v1 = any(isinstance(stage, DatasetV1Adapter) for stage in transformations(dataset, unwrap=False))
    shuffles_within = any("Shuffle" in op for op in nested) and draws(nested)
    return bool(unsteady_caches(dataset) or caches_of_python(dataset)) or is_v1 or shuffles_within


def has_order_of_its_own(dataset: tf.data.Dataset, nested: set[str]) -> bool:
    """Whether iterating over it twice, or in two processes at once, can differ from doing so once."""
    kinds = " ".join(type(stage).__name__ for stage in transformations(dataset))
    return draws(nested) or any(caches(dataset)) or "Shuffle" in kinds or "Random" in kinds or _may_race(dataset)


def _may_race(dataset: tf.data.Dataset) -> bool:
    """Whether elements may come in the order in which threads finish them. An `interleave` does not tell."""
    return not config.is_op_determinism_enabled() and (
        dataset.options().deterministic is False
        or bool(named(dataset, "ParallelInterleaveDataset"))
        or any(getattr(stage, "_deterministic", None) == "false" for stage in transformations(dataset))
    )


def embedded_bytes(dataset: tf.data.Dataset) -> int:
    tensors = [tensor for stage in transformations(dataset) for tensor in getattr(stage, "_tensors", ())]
    lengths = [tf.strings.length(tensor) for tensor in tensors if tensor.dtype == tf.string]
    texts = sum(int(tf.reduce_sum(tf.cast(length, tf.int64))) for length in lengths)
    fixed = [tensor for tensor in tensors if tensor.dtype.is_numeric or tensor.dtype.is_bool]
    return texts + sum(int(tf.size(tensor, tf.int64)) * tensor.dtype.size for tensor in fixed)


def named(dataset: tf.data.Dataset, name: str) -> list[tf.data.Dataset]:
    return [stage for stage in transformations(dataset) if kind(stage) == name]


def makes_batches(dataset: tf.data.Dataset, nested: set[str]) -> bool:
    """Whether it has a `batch` of some kind that no `unbatch` follows."""
    kinds = [kind(stage) for stage in transformations(dataset)]
    if "Batch" not in " ".join(nested) and "UnbatchDataset" in kinds:
        kinds = kinds[: kinds.index("UnbatchDataset")]
    return any("BatchDataset" in name for name in (*kinds, *nested))


def zipped(dataset: tf.data.Dataset) -> list[list[tf.data.Dataset]]:
    """The parts of each `zip`."""
    return [list(stage._inputs()) for stage in named(dataset, "ZipDataset")]


def zips_batches(dataset: tf.data.Dataset) -> bool:
    """Whether it has a `zip` of batches, and none that puts batches beside other tensors than scalars."""

    def kinds(parts: list[tf.data.Dataset]) -> set[bool]:
        shaped = [
            part for part in parts if any(spec.shape.rank != 0 for spec in tf.nest.flatten(part.element_spec) if spec)
        ]
        return {makes_batches(part, op_types(functions(part))) for part in shaped}

    found = [kinds(parts) for parts in zipped(dataset) if any(makes_batches(part, set()) for part in parts)]
    return bool(found) and all(batched == {True} for batched in found)


def shuffles(dataset: tf.data.Dataset) -> list[tuple[int, ...]]:
    """All that decides the order of each shuffle."""
    facts = ("_buffer_size", "_seed", "_seed2", "_reshuffle_each_iteration")
    return [tuple(int(getattr(stage, fact)) for fact in facts) for stage in named(dataset, "ShuffleDataset")]


def split_after_one_shuffle(first: tf.data.Dataset, second: tf.data.Dataset) -> bool:
    def reshuffled_before_a_cut(dataset: tf.data.Dataset) -> set[int]:
        cuts = (*named(dataset, "TakeDataset"), *named(dataset, "SkipDataset"))
        return {id(stage) for cut in cuts for stage in named(cut, "ShuffleDataset") if stage._reshuffle_each_iteration}

    return bool(reshuffled_before_a_cut(first) & reshuffled_before_a_cut(second))


def drops_remainder(dataset: tf.data.Dataset) -> bool:
    return any(getattr(stage, "_drop_remainder", False) for stage in transformations(dataset))


def buffered_bytes(dataset: tf.data.Dataset) -> int:
    """The size of its shuffle buffers when they are full, as far as the shapes tell."""
    total = 0
    for stage in named(dataset, "ShuffleDataset"):
        counts = [count for count in (int(stage._buffer_size), int(stage.cardinality())) if count >= 0]
        specs = [spec for spec in tf.nest.flatten(stage.element_spec) if isinstance(spec, tf.TensorSpec)]
        total += min(counts, default=0) * sum(
            (spec.shape.num_elements() or 0) * spec.dtype.size for spec in specs if spec.dtype.is_numeric
        )
    return total
