"""Following values through a traced step, to learn what it writes into its variables."""

from collections.abc import Collection

import tensorflow as tf

from rerail.private.functions import Traced

_ONLY_READ = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp")


def written_from_rows(function: Traced, unshared: Collection[tf.Variable]) -> set[int]:
    """The ids of the variables that may be filled from a rank's own rows, or from `unshared` ones, such as seeds.

    A sum over the ranks is the same on all. An op with a graph inside counts as writing each variable it is given.
    """
    graph, variable_of = function.graph, _variables(function)
    known = {id(it) for it in unshared}
    arguments = graph.inputs[: len(graph.inputs) - len(function.captured_inputs)]
    differing = {it.name for it in arguments} | {name for name, it in variable_of.items() if id(it) in known}
    flows, count = [flow for op in graph.get_operations() for flow in _flows(op, variable_of.keys())], 0
    while count != (count := len(differing)):  # again, because the next step reads what this one writes
        for sources, results in flows:
            if not differing.isdisjoint(sources):
                differing.update(results)
    return {id(variable) for name, variable in variable_of.items() if name in differing}


def overwritten(function: Traced) -> set[int]:
    """The ids of the variables that the step assigns anything to but their own value plus or minus something."""

    def source(tensor: tf.Tensor) -> tf.Operation:
        return source(tensor.op.inputs[0]) if tensor.op.type in ("Identity", "Cast") else tensor.op

    def adds_to_itself(assign: tf.Operation) -> bool:
        handle, value = assign.inputs[0], source(assign.inputs[1])
        terms = map(source, {"AddV2": value.inputs, "Sub": value.inputs[:1]}.get(value.type, ()))
        return any(term.type == "ReadVariableOp" and term.inputs[0] is handle for term in terms)

    variable_of = _variables(function)
    assigns = [op for op in function.graph.get_operations() if op.type == "AssignVariableOp" and not adds_to_itself(op)]
    return {id(variable_of[op.inputs[0].name]) for op in assigns if op.inputs[0].name in variable_of}


def _variables(function: Traced) -> dict[str, tf.Variable]:
    """By the names of their handles in the graph."""
    by_handle = {id(it.handle): it for it in function.graph.variables}
    return {inner.name: by_handle[id(outer)] for outer, inner in function.graph.captures if id(outer) in by_handle}


def _flows(op: tf.Operation, variables: Collection[str]) -> list[tuple[list[str], list[str]]]:
    """The names of tensors that an op reads, each list with those that then depend on them."""
    inputs, outputs = [it.name for it in op.inputs], [it.name for it in op.outputs]
    if op.type.startswith("Collective"):
        return []
    if op.type == "IdentityN":
        return [([source], [result]) for source, result in zip(inputs, outputs, strict=True)]
    return [(inputs, outputs if op.type in _ONLY_READ else [*outputs, *(it for it in inputs if it in variables)])]
