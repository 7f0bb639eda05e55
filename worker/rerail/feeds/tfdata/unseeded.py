"""Telling the random ops that would have no seed without rerail, and so must each draw numbers of their own.

Under a global seed TensorFlow numbers such ops from 0 in each traced function, and ops with equal numbers draw alike.
A script that sets the seed itself gets that without rerail too. For any other, a function gets one mark for each.
"""

import collections
import weakref
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.python.eager import context
from tensorflow.python.framework import random_seed

from rerail.feeds.tfdata import pipelines

_MARK = "rerail_unseeded"
_ZERO = 2**31 - 1
"""What TensorFlow writes for an op's seed of 0, if the global seed is 0 too."""


class _MarkingCounts(weakref.WeakKeyDictionary[tf.Graph, int]):
    """TensorFlow's count of the numbers that it has given out in each graph."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = context.context()._rng  # each `tf.random.set_seed` makes a new one

    def __setitem__(self, graph: tf.Graph, count: int) -> None:
        super().__setitem__(graph, count)
        if graph.building_function and self.are_current():
            tf.constant(count, name=_MARK)

    def are_current(self) -> bool:
        return context.context()._rng is self._generator


def mark() -> None:
    """Marks the unseeded ops of functions that are traced from now until the global seed is set again."""
    random_seed._graph_to_seed_dict = _MarkingCounts()


def is_in_pipeline() -> bool:
    """Whether a Dataset's function, such as a `flat_map`'s, is being traced, and the script has set no global seed."""
    counts, name = random_seed._graph_to_seed_dict, getattr(tf.compat.v1.get_default_graph(), "name", "")
    return name.startswith("Dataset_") and isinstance(counts, _MarkingCounts) and counts.are_current()


def draw_inner_seed() -> tf.Tensor:
    """Without a global seed, a shuffle in such a function has a new order in each call."""
    return tf.random.uniform([], 1, _ZERO, tf.int64)


def draw_alike(dataset: tf.data.Dataset) -> bool:
    """Whether some of its ops without a seed have the same number."""
    if not random_seed._graph_to_seed_dict:
        return False
    numbers = [number for function in pipelines.functions(dataset) for number in _numbers_in(function.name)]
    return len(set(numbers)) < len(numbers)


def _numbers_in(name: str | bytes) -> Iterator[int]:
    """The numbers of the ops without a seed in a function, and in those that it calls."""
    function = context.context().get_function_def(name)
    names = ops_of(function)
    for node in function.node_def:
        if node.name in names:
            yield number(node)
        for called in pipelines.function_attributes(node):
            yield from _numbers_in(called.name)


def number(node: NodeDef) -> int:
    """A random op's own seed, or what TensorFlow has numbered it."""
    return int(node.attr["seed2"].i) % _ZERO


def ops_of(function: FunctionDef) -> set[str]:
    """The names of a function's unseeded ops, but for one whose number cannot be told from another op's `seed`."""
    marks = sum(node.op == "Const" and _MARK in node.name for node in function.node_def)
    numbers = {node.name: number(node) for node in function.node_def if pipelines.is_random(node.op)}
    uses = collections.Counter(numbers.values())
    return {name for name, seed in numbers.items() if seed < marks and uses[seed] == 1}
