"""Random graphs, on tensors whose sizes are easy to mistake for one another, give the same whole and in slices."""

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.split.comparing import assert_divided, compare, normal, trace


def dim(tensor, axis):
    return tensor.shape[axis] or tf.shape(tensor)[axis]


def along(axis, index):
    return (*[slice(None)] * axis, index)


def swapped(tensor, axis):
    order = list(range(3))
    order[axis], order[2] = 2, axis
    return tf.transpose(tensor, order)


def merged(tensor, axis):
    shape = [dim(tensor, other) for other in range(3)]
    shape[axis], shape[1 + axis % 2] = -1, 1
    return tf.reshape(tensor, shape)


def looped(tensor, _):
    return tf.while_loop(lambda _: True, lambda state: [tf.sin(state) * tensor], [tensor], maximum_iterations=2)[0]


# Each takes a tensor of rank 3 and an axis, and gives a tensor of rank 3. None mixes rows unless given their axis.
OPS = {
    "sum": lambda tensor, axis: tf.reduce_sum(tensor, axis, keepdims=True),
    "centre": lambda tensor, axis: tensor - tf.reduce_mean(tensor, axis, keepdims=True),
    "max": lambda tensor, axis: tensor * tf.expand_dims(tf.reduce_max(tensor, axis), axis),
    "softmax": lambda tensor, axis: tf.nn.softmax(tensor, axis),
    "cumsum": lambda tensor, axis: tf.cumsum(tensor, axis),
    "reverse": lambda tensor, axis: tensor * tensor[along(axis, slice(None, None, -1))],
    "first": lambda tensor, axis: tensor + tensor[along(axis, slice(1))],
    "concat": lambda tensor, axis: tf.concat([tensor, tf.cos(tensor)], axis),
    "pad": lambda tensor, axis: tf.pad(tensor, [[int(other == axis), 0] for other in range(3)], constant_values=-9),
    "tile": lambda tensor, axis: tf.tile(tensor, [1 + (other == axis) for other in range(3)]),
    "gather": lambda tensor, axis: tf.gather(tensor, [0, 0], axis=axis),
    "stack": lambda tensor, axis: tf.reduce_sum(tf.stack([tensor, tensor**2], axis), axis),
    "gram": lambda tensor, axis: tf.tanh(tf.matmul(swapped(tensor, axis), swapped(tensor, axis), transpose_b=True)),
    "einsum": lambda tensor, axis: tf.tanh(
        tf.einsum(["abc,dbc->adc", "abc,adc->abd", "...c,...c->...c"][axis], tensor, tensor)
    ),
    "size": lambda tensor, axis: tensor / tf.cast(tf.shape(tensor)[axis], "float32"),
    "noise": lambda tensor, axis: tensor * tf.random.stateless_normal(tf.shape(tensor), [axis, 1]),
    "cond": lambda tensor, axis: tf.cond(tf.shape(tensor)[axis] > 2, lambda: tf.sin(tensor), lambda: tensor * tensor),
    "transpose": swapped,
    "merge": merged,
    "loop": looped,
}


def chained(steps):
    def function(rows):
        weight = tf.constant([0.7])
        with tf.GradientTape() as tape:
            tape.watch(weight)
            tensor = rows * weight
            for name, axis in steps:
                tensor = OPS[name](tensor, axis) + weight
            loss = tf.reduce_mean(tf.sin(tensor))
        return tensor, loss, tape.gradient(loss, weight)

    return function


def graphs(axes):
    return given(
        steps=st.lists(st.tuples(st.sampled_from(sorted(OPS)), st.sampled_from(axes)), min_size=1, max_size=4),
        counts=st.lists(st.integers(0, 2), min_size=2, max_size=3).filter(any),
        sizes=st.tuples(*[st.sampled_from([1, 2, 3, "rows"])] * 2),
        open_axes=st.sampled_from([(), (0,), (0, 1), (1,), (0, 1, 2)]),
    )


def check(steps, counts, sizes, open_axes):
    batch = normal(sum(counts), *(sum(counts) if size == "rows" else size for size in sizes))
    return compare(trace(chained(steps), batch, open_axes), batch, counts, tolerance=3e-4)


@pytest.mark.parametrize("examples", [15, pytest.param(1000, marks=pytest.mark.long)])
def test_any_graph_is_right(examples):
    @settings(max_examples=examples)
    @graphs(axes=[0, 1, 2])
    def run(steps, counts, sizes, open_axes):
        check(steps, counts, sizes, open_axes)

    run()


@pytest.mark.parametrize("examples", [10, pytest.param(300, marks=pytest.mark.long)])
def test_a_graph_that_mixes_no_rows_is_divided(examples):
    @settings(max_examples=examples)
    @graphs(axes=[1, 2])
    def run(steps, counts, sizes, open_axes):
        assert_divided(check(steps, [*counts, 1], sizes, open_axes[:1] if 0 in open_axes else ()))

    run()
