"""Shapes that could mislead the planner, and inputs that are not dense."""

import numpy as np
import pytest
import tensorflow as tf

from rerail import split
from rerail.errors import RerailError
from tests.split.comparing import COUNTS, ROWS, assert_divided, compare, gathered_for, made, normal, shares, trace

WEIGHT = tf.constant(normal(4))


def gradient_of(loss):
    def function(batch):
        with tf.GradientTape() as tape:
            tape.watch(WEIGHT)
            value = loss(batch, WEIGHT)
        return value, tape.gradient(value, WEIGHT)

    return function


def test_one_plan_serves_all_rows_and_lengths_and_a_length_of_one_broadcasts():
    def loss(batch, weight):
        left, right = batch
        positions = tf.cast(tf.range(tf.shape(left)[1]), "float32")[:, None]
        flat = tf.reshape(tf.sin((left * weight + positions) * (right + weight)), [-1, 4])
        return tf.reduce_mean(flat**2)

    function = trace(gradient_of(loss), (normal(ROWS, 3, 4),) * 2, (0, 1))
    step = split.SplitStep(split.plan(function, 4))
    for counts in [COUNTS, (1, 0, 0, 0), (0, 0, 0, 1), (1, 1, 1, 1)]:
        for left, right in [(4, 4), (1, 3), (3, 1), (1, 1)]:
            compare(function, (normal(sum(counts), left, 4), normal(sum(counts), right, 4, seed=1)), counts, step=step)
    assert_divided(step.plan)


def test_a_length_that_only_a_kernel_knows_is_measured_in_a_slice_without_rows():
    def loss(rows, weight):
        pooled = tf.nn.avg_pool1d(rows * weight, 2, 2, "VALID")
        return tf.reduce_mean(tf.reshape(pooled, [tf.shape(rows)[0], -1]) ** 2) * tf.cast(
            tf.shape(pooled)[1], "float32"
        )

    batch = normal(ROWS, 7, 4)
    assert_divided(compare(trace(gradient_of(loss), batch, (0, 1)), batch, (0, 2, 4)))


@pytest.mark.parametrize("open_axes", [(0,), ()])
@pytest.mark.parametrize(
    ("mixing", "op"),
    [
        (lambda rows: tf.reshape(rows, [2, -1]), "Reshape"),
        (lambda rows: rows + tf.transpose(rows), "AddV2"),
        (lambda rows: rows @ tf.transpose(rows), "MatMul"),
        (lambda rows: tf.nn.softmax(tf.transpose(rows)), "Softmax"),
        (lambda rows: tf.cumsum(rows), "Cumsum"),
        (lambda rows: rows[::-1], "StridedSlice"),
        (lambda rows: rows[:3], "StridedSlice"),
        (lambda rows: tf.concat([rows, rows], 0), "ConcatV2"),
        (lambda rows: tf.tile(rows, [2, 1]), "Tile"),
        (lambda rows: tf.reduce_prod(rows, 0), "Prod"),
        (lambda rows: tf.reduce_mean(tf.cast(rows * 9, "int32"), 0), "Mean"),
        (lambda rows: tf.boolean_mask(rows, rows[:, 0] > 0), "Where"),
        (lambda rows: tf.einsum("aa->a", rows), "Einsum"),
        (lambda rows: tf.py_function(lambda given: given[::-1], [rows], "float32"), "EagerPyFunc"),
    ],
)
def test_an_op_that_mixes_rows_gets_them_all(mixing, op, open_axes):
    """The batch is square, so that no size tells the rows' axis from the other."""
    batch = normal(ROWS, ROWS)
    plan = compare(trace(lambda rows: tf.sin(tf.cast(mixing(rows), "float32")), batch, open_axes), batch)
    assert op in gathered_for(plan)


@pytest.mark.parametrize("open_axes", [(0,), ()])
def test_a_hard_coded_batch_size(open_axes):
    def loss(rows, weight):
        return tf.reduce_sum(tf.reshape(rows, [ROWS, 2, 4]) * weight + normal(ROWS, 1, 1)) ** 2 / ROWS

    batch = normal(ROWS, 8)
    plan = compare(trace(gradient_of(loss), batch, open_axes), batch)
    assert gathered_for(plan) == ({"Reshape"} if open_axes else set())


@pytest.mark.parametrize("counts", [(1, 0), (0, 1)])
def test_a_trace_for_one_row_whose_axis_is_squeezed_away(counts):
    batch = normal(1, 1, 4)
    function = gradient_of(lambda rows, weight: tf.reduce_mean(tf.squeeze(rows * weight + normal(3, 1)) ** 2))
    assert "Squeeze" in gathered_for(compare(trace(function, batch, ()), batch, counts))


def test_partial_sums_are_added_before_they_travel_unless_they_are_needed_apart():
    def function(rows):
        first, second, third, fourth = (tf.reduce_sum(rows**power, 0) for power in range(1, 5))
        return first - second, third + fourth + 1, third * third

    batch = normal(ROWS, 4)
    plan = compare(trace(function, batch), batch)
    assert [[transfer.tensor.op for transfer in transfers] for transfers in plan.rounds] == [["Sum", "Sum", "Sub"]]


def test_ragged_sparse_string_and_scalar_parts():
    ragged = tf.ragged.constant([[[1.0], []], [], [[2, 3]], [[4], [5, 6]], [[]], [[7]]])
    sparse = tf.sparse.from_dense(np.maximum(normal(ROWS, 4), 0))
    batch = {
        "ragged": ragged,
        "sparse": sparse,
        "text": tf.constant(list("abcdef")),
        "scale": np.float32(2),
        "none": None,
    }

    def function(parts):
        dense = tf.reduce_sum(parts["ragged"].to_tensor(), (1, 2))[:, None] + tf.sparse.to_dense(parts["sparse"])
        product = tf.sparse.sparse_dense_matmul(parts["sparse"], normal(4, 4))
        hashed = tf.cast(tf.strings.to_hash_bucket_fast(parts["text"], 9), "float32")[:, None]
        total = tf.reduce_sum(((dense + product) @ normal(4, 4)) * hashed) * parts["scale"]
        return total, parts["ragged"] * 2, parts["sparse"], parts["text"], None

    plan = compare(trace(function, batch), batch)
    assert not plan.whole_work
    assert plan.rounds[-1][0].layout is split.Combine.SUM


def test_parts_with_other_numbers_of_rows():
    batch = (normal(ROWS, 4), normal(2 * ROWS, 4), normal(5, 4))
    function = trace(lambda parts: [tf.reduce_mean(part, 0) for part in parts], batch)
    step = split.SplitStep(split.plan(function, 2, [1, 2, 0]))
    own = {0: (batch[0][:1], batch[1][:2], batch[2]), 1: (batch[0][1:], batch[1][2:], batch[2])}
    np.testing.assert_allclose(made(step, own, (1, 5))[0], [part.mean(0) for part in batch], atol=1e-6)
    assert_divided(step.plan)
    with pytest.raises(RerailError, match="differ in rows"):
        split.plan(trace(lambda parts: parts, batch, ()), 2)


def test_counts_that_do_not_fit_are_refused():
    batch = normal(ROWS, 4)
    open_step, fixed_step = (split.SplitStep(split.plan(trace(tf.reduce_mean, batch, axes), 2)) for axes in [(0,), ()])
    with pytest.raises(ValueError, match="a slice of 2 rows was given 3"):
        made(open_step, shares(batch, (3, 3)), (2, 4))
    with pytest.raises(ValueError, match="a step for 6 rows"):
        made(fixed_step, shares(batch, (2, 2)), (2, 2))
    with pytest.raises(ValueError, match="needs some of the 2 slices"):
        made(open_step, {}, (3, 3))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64"])
def test_a_slice_draws_just_its_part_of_the_very_numbers(dtype):
    def function(rows):
        shape, zeros = tf.shape(rows), tf.cast(rows * 0, dtype)
        if "int" in dtype:
            return zeros + tf.random.stateless_uniform(shape, [1, 2], 0, 1000, dtype)
        key, counter = tf.constant([5], tf.uint64), tf.constant([2**64 - 2, 7], tf.uint64)
        carried = tf.raw_ops.StatelessRandomUniformV2(shape=shape, key=key, counter=counter, alg=1, dtype=dtype)
        drawn = [draw(shape, [1, 2], dtype=dtype) for draw in (tf.random.stateless_uniform, tf.random.stateless_normal)]
        return [zeros + numbers for numbers in (*drawn, carried)]

    batch = normal(ROWS + 1, 3)
    assert_divided(compare(trace(function, batch), batch, (1, 1, 0, 1, 4), tolerance=0))


def test_a_deep_graph_meets_no_recursion_limit():
    def function(rows):
        drawn = tf.ones_like(rows[:, 0]) * tf.fill(tf.shape(rows)[:1], 1.0)
        for _ in range(1500):
            drawn = -drawn
        return tf.reduce_sum(drawn * rows[:, 0])

    batch = normal(ROWS, 2)
    assert_divided(compare(trace(function, batch), batch))
