"""Random numbers. A slice draws just its part of a stateless tensor, and gets the very numbers that one process would.

Philox makes 128 bits from each value of a counter, and the kernels fill a tensor in order. So a slice that adds the
right number to the counter starts at its own first element, or a few before it.
"""

from collections.abc import Sequence

import tensorflow as tf

from rerail.split import sizes, values
from rerail.split.graph import Node, Tensor
from rerail.split.rules.table import DRAWS, Cut, Slice, Ways, rule

_PHILOX = ([1], [3])
"""The algorithms that mean Philox outside XLA: the one of that name, and the automatic choice."""


@rule("StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2", DRAWS)
def _stateless_draw(node: Node) -> Ways | None:
    if (shape := values.elements(node.inputs[0])) is None:
        return None
    skippable = shape and values.numbers(node.inputs[3]) in _PHILOX and node.inputs[2].dims == (2,)
    return Ways([shape], [Cut({}, [0])] if skippable else [], _own_part)


@rule("RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal StatelessTruncatedNormalV2", DRAWS)
def _whole_draw(node: Node) -> Ways:
    return Ways([values.elements(node.inputs[0])])


def _own_part(part: Slice) -> Sequence[Tensor]:
    node, build = part.node, part.build
    first, count = part.measures.span(sizes.product(node.output.shape))
    for_each_count = build.constant(2 if node.output.dtype.size == 8 else 4, tf.int64)
    surplus = build.op("FloorMod", first, for_each_count)
    skipped = build.op("Bitcast", build.op("FloorDiv", first, for_each_count), type=tf.uint64)

    counter = part.input(2)
    low = build.op("AddV2", build.element(counter, 0), skipped)
    high = build.op("AddV2", build.element(counter, 1), build.cast(build.op("Less", low, skipped), tf.uint64))
    length = build.vector([build.op("AddV2", count, surplus)], node.inputs[0].dtype)
    (drawn,) = part.copy({0: length, 2: build.op("Pack", low, high)})
    own = build.op("Slice", drawn, build.vector([surplus], tf.int64), build.vector([count], tf.int64))
    return [build.op("Reshape", own, part.own_shape(tf.int64))]
