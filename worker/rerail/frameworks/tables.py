"""Finding the mutable lookup tables that traced functions use."""

import gc
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from rerail.frameworks.functions import Traced

Table: TypeAlias = Any
MUTABLE = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)
WRITES = ("LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableImportV2")


def used_by(functions: Sequence[Traced]) -> list[Table]:
    """The tables that the functions use, in order. A graph knows only their handles, so they are found on the heap."""
    variables = {id(variable.handle) for function in functions for variable in function.graph.variables}
    captured = [tensor for function in functions for tensor in function.captured_inputs if tensor.dtype == tf.resource]
    handles = dict.fromkeys(id(tensor) for tensor in captured if id(tensor) not in variables)
    if not handles:
        return []
    alive = {id(table.resource_handle): table for table in gc.get_objects() if issubclass(type(table), MUTABLE)}
    return [alive[handle] for handle in handles if handle in alive]


def written_by(functions: Iterable[Traced], tables: list[Table]) -> list[Table]:
    """Those of the tables that the functions may change. An op with a graph inside may change any that it is given."""
    written = set()
    for function in functions if tables else ():
        library = function.graph.as_graph_def().library.function
        nested = any(node.op in WRITES for inner in library for node in inner.node_def)
        for outer, inner in function.graph.captures:
            ops = [op.type for op in inner.consumers()] if inner.dtype == tf.resource else []
            if any(op in WRITES or (nested and not op.startswith("LookupTable")) for op in ops):
                written.add(id(outer))
    return [table for table in tables if id(table.resource_handle) in written]


def name(table: Table) -> str:
    return str(table._name)
