"""Whole steps: their rounds, their state, and workers that share the slices."""

import hashlib
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from rerail import split
from rerail.split.schedule import Phase
from tests.launching import ROOT
from tests.split.comparing import (
    COUNTS,
    ROWS,
    Meeting,
    Recorder,
    assert_divided,
    compare,
    gathered_for,
    in_threads,
    integers,
    made,
    normal,
    outcome,
    shares,
    tensors,
    trace,
)

IMAGES = (normal(ROWS, 6, 6, 2), integers(3, ROWS))
both_lines = pytest.mark.parametrize("line", [keras, tf_keras], ids=["keras", "tf_keras"])


def convolutional(line=keras, *, normalized=True):
    line.utils.set_random_seed(1)
    layers = line.layers
    model = line.Sequential(
        [
            line.Input((6, 6, 2)),
            layers.Conv2D(4, 3),
            *[layers.BatchNormalization()] * normalized,
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(3),
            layers.Softmax(),
        ]
    )
    model.compile(line.optimizers.SGD(0.05, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


@both_lines
@pytest.mark.parametrize(("normalized", "rounds"), [(False, 1), (True, 4)])
def test_rounds_and_early_writes(line, normalized, rounds):
    model = convolutional(line, normalized=normalized)
    plan = compare(trace(model.train_step, IMAGES), IMAGES, steps=3)
    assert (len(plan.rounds), plan.gathers, plan.written_early) == (rounds, [], [])
    # Keras 2's Dropout draws with a stateful op, which must be run whole.
    assert [work.op for work in plan.whole_work] == ["RandomUniform"] * (line is tf_keras)
    assert_divided(compare(trace(model.test_step, IMAGES), IMAGES))


def test_the_bits_do_not_depend_on_who_computes_which_slice():
    models = [convolutional() for _ in range(4)]
    steps = [split.SplitStep(split.plan(trace(model.train_step, IMAGES), 4)) for model in models]
    digests = set()
    for deal in [[(0, 1, 2, 3)], [(0, 3), (1, 2)], [(1,), (0, 2), (3,)], [(0,), (1,), (2,), (3,)]]:
        meeting = Meeting(len(deal))

        def work(worker, deal=deal, meeting=meeting):
            step, own = steps[worker], shares(IMAGES, COUNTS, deal[worker])
            found = outcome(step.plan.function, lambda: made(step, own, COUNTS, meeting)[0], 3)
            return hashlib.sha256(b"".join(sorted(value.tobytes() for value in found.values()))).hexdigest()

        digests.update(in_threads(work, range(len(deal))))
    assert len(digests) == 1
    assert_divided(steps[0].plan, rounds=4)


def test_votes_are_summed_once_for_each_worker_in_the_last_round():
    batch, meeting = normal(ROWS, 2), Meeting(2)
    function = trace(lambda rows: tf.reduce_sum(tf.abs(rows - tf.reduce_mean(rows))), batch)
    step, deal = split.SplitStep(split.plan(function, 4)), [(0, 1, 3), (2,)]
    tallies = in_threads(
        lambda own: made(step, shares(batch, COUNTS, own), COUNTS, meeting, np.array([1, len(own)]))[1], deal
    )
    assert [tally.tolist() for tally in tallies] == [[2, 4]] * 2
    made(step, shares(batch, COUNTS), COUNTS, exchange := Recorder(), np.array([1]))
    assert list(map(len, exchange.rounds)) == [1, 2]

    idle = split.SplitStep(split.plan(trace(lambda rows: tf.shape(rows)[0], batch), 4))
    results = in_threads(lambda own: made(idle, shares(batch, COUNTS, own), COUNTS, meeting, np.array([1])), deal)
    assert [(int(rows), int(tally[0])) for rows, tally in results] == [(ROWS, 2)] * 2


def test_many_small_sums_travel_as_one_tensor():
    def function(rows):
        sums = [tf.reduce_sum(tf.tile(tf.sin(rows * count), [1, count]), 0) for count in range(20)]
        return sums, tf.reduce_sum(rows), tf.reduce_max(rows), tf.reduce_sum(tf.tile(rows, [1, 40_000]), 0)

    batch = normal(ROWS, 2)
    step = split.SplitStep(compare(trace(function, batch), batch))
    made(step, shares(batch, COUNTS), COUNTS, exchange := Recorder())
    assert list(map(len, exchange.rounds)) == [3]


@pytest.mark.parametrize("compiled", [False, True])
def test_several_steps_with_an_empty_slice_after_optimizing_ahead(compiled):
    model = convolutional()
    function = trace(model.train_step, IMAGES, jit_compile=compiled)
    step, before = (
        split.SplitStep(split.plan(function, 3)),
        [variable.numpy().tobytes() for variable in function.variables],
    )
    step.optimize_ahead()
    assert [variable.numpy().tobytes() for variable in function.variables] == before
    compare(function, IMAGES, (3, 0, 3), steps=3, step=step)
    assert (step.plan.compiled, step.plan.gathers) == (compiled, [])
    assert [work.op for work in step.plan.whole_work] == ["StatelessRandomUniformV2"] * compiled


@pytest.mark.long
@pytest.mark.parametrize(("loss", "rounds"), [("mse", 1), ("dice", 2)])
def test_a_recurrent_layer_is_compiled_unless_an_exchange_parts_it_from_its_gradient(loss, rounds):
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.GRU(2, dropout=0.3)])
    model.compile("sgd", loss)
    batch = (normal(ROWS, 3, 2), normal(ROWS, 2) + 2)
    plan = compare(trace(model.train_step, batch, jit_compile=True), batch, (3, 3))
    assert (len(plan.rounds), plan.gathers) == (rounds, [])
    assert all(plan.compiles(stage) for stage in plan.stages if isinstance(stage, Phase)) == (rounds == 1)


@both_lines
def test_loss_scaling_skips_the_steps_that_one_process_skips(line):
    """The model has no convolution, whose float16 kernel on a CPU can overflow halfway through a sum that would fit."""
    scaling = line.mixed_precision.LossScaleOptimizer(line.optimizers.SGD(0.01), initial_scale=2.0**18)
    line.utils.set_random_seed(1)
    dense = [line.layers.Dense(3, use_bias=False, dtype="mixed_float16") for _ in range(2)]
    model = line.Sequential([line.Input((6, 6, 2)), line.layers.Flatten(), *dense, line.layers.Softmax()])
    model.compile(scaling, "sparse_categorical_crossentropy")
    function = trace(model.train_step, IMAGES)
    assert not compare(function, IMAGES, steps=6, tolerance=2e-3).gathers
    first = model.get_weights()[0]
    moved = [function(tensors(IMAGES)) and bool((model.get_weights()[0] != first).any()) for _ in range(6)]
    assert (moved[0], moved[-1]) == (False, True)


def test_a_half_precision_sum_overflows_only_if_the_whole_does():
    batch = np.array([[4e4, 3e4], [4e4, 0], [-4e4, 0], [-3e4, 4e4]], "float16")
    function = trace(lambda rows: tf.matmul(rows, tf.ones_like(rows[:, :1]), transpose_a=True), batch)
    step = split.SplitStep(split.plan(function, 2))
    np.testing.assert_allclose(made(step, shares(batch, (2, 2)), (2, 2))[0], [[1e4], [np.inf]], 1e-2)
    assert_divided(step.plan)


@both_lines
def test_a_sparse_gradient_travels_as_rows_in_the_last_round_even_if_it_is_clipped(line):
    model = line.Sequential(
        [line.Input((None,), dtype="int32"), line.layers.Embedding(70_000, 2), line.layers.Dense(1)]
    )
    model.compile(line.optimizers.SGD(0.1, clipnorm=0.1), "mse")
    batch = (integers(9, ROWS, 3), normal(ROWS, 3, 1))
    plan = compare(trace(model.train_step, batch, (0, 1)), batch, steps=2)
    assert len(plan.rounds) == 1
    plan = split.plan(trace(model.train_step, batch), 4)
    assert sorted(transfer.tensor.elements(ROWS) for transfer in plan.gathers) == [ROWS * 3, ROWS * 3 * 2]
    assert max(transfer.tensor.elements(ROWS) for transfer in plan.rounds[0]) == ROWS * 3 * 2


def test_reads_and_writes_keep_their_order_also_through_nested_functions():
    table, count = tf.Variable(normal(4, 2)), tf.Variable(0.0)

    @tf.function
    def look_and_write(labels):
        found = tf.gather(table, labels)
        table.assign(table * 2)
        return found

    def function(labels):
        before = look_and_write(labels)
        table.assign_add(tf.ones((4, 1)) * tf.reduce_mean(before, 0))
        count.assign_add(1)
        return tf.reduce_sum(before * look_and_write(labels), 0)

    batch = integers(4, ROWS)
    plan = compare(trace(function, batch), batch, steps=2)
    assert_divided(plan, rounds=2)
    assert [handle is table.handle for handle in plan.written_early] == [True]


def test_an_assertion_on_the_rows_costs_no_round_and_stops_the_writes():
    total = tf.Variable(0.0)

    def function(rows):
        with tf.control_dependencies([tf.debugging.assert_less(rows, 5.0, "too large")]):
            return total.assign_add(tf.reduce_sum(tf.identity(rows)))

    batch = normal(ROWS, 2)
    assert_divided(plan := compare(trace(function, batch), batch))
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        made(split.SplitStep(plan), shares(batch + 9, COUNTS), COUNTS)
    assert total.numpy() == 0


def test_control_flow_that_mixes_rows_or_writes_is_run_whole_and_once():
    calls = tf.Variable(0.0)

    def function(rows):
        centred = tf.while_loop(
            lambda _: True, lambda state: [state * 2 - tf.reduce_mean(state, 0)], [rows], maximum_iterations=2
        )[0]
        shrunk = tf.while_loop(lambda state: tf.reduce_max(state) > 0.1, lambda state: [state / 2], [rows])[0]
        counted = tf.cond(tf.reduce_sum(rows**2) > 0, lambda: rows * calls.assign_add(1), lambda: rows)
        return tf.reduce_sum(centred * shrunk * counted, 0)

    batch = normal(ROWS, 2)
    plan = compare(trace(function, batch), batch, steps=2)
    assert sorted(work.op for work in plan.whole_work) == ["If", "StatelessWhile", "StatelessWhile"]


def test_a_loop_with_stateful_draws_is_run_whole_and_takes_its_numbers_in_order():
    def traced(overlap):
        def function(rows):
            with tf.GradientTape() as tape:
                tape.watch(rows)
                states = tf.scan(
                    lambda state, step: tf.sin(state + step * tf.random.uniform([ROWS], seed=1)),
                    tf.transpose(rows),
                    parallel_iterations=overlap,
                )
                loss = tf.reduce_sum(tf.transpose(states) * rows)
            return loss, tape.gradient(loss, rows)

        return trace(function, batch)

    batch = normal(ROWS, 200)
    step = split.SplitStep(split.plan(traced(32), 4))
    plan = compare(traced(1), batch, steps=3, step=step)
    assert "While" in [work.op for work in plan.whole_work]


def test_a_generator_of_random_rows_is_divided():
    weight, seeds = tf.Variable(normal(3, 2)), keras.random.SeedGenerator(1)

    def function(rows):
        with tf.GradientTape() as tape:
            made = tf.tanh(keras.random.normal((tf.shape(rows)[0], 3), seed=seeds) @ weight)
            loss = tf.reduce_mean(made**2) - tf.reduce_mean(rows)
        return weight.assign_sub(tape.gradient(loss, weight))

    batch = normal(ROWS, 2)
    assert_divided(compare(trace(function, batch), batch, steps=2))


def test_the_plan_names_the_layer_that_is_gathered_for():
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Lambda(tf.cumsum, name="mixer"), keras.layers.Dense(2, name="after")]
    )
    function, batch = trace(lambda rows: tf.reduce_prod(model(rows), 0), normal(ROWS, 4)), normal(ROWS, 4)
    plan = compare(function, batch)
    assert gathered_for(plan) == {"Cumsum"}
    assert [("mixer" in transfer.user.name, transfer.tensor.elements(32)) for transfer in plan.gathers] == [(True, 128)]
    assert [("after" in work.name, work.elements(32)) for work in plan.whole_work] == [(True, 64)]


@pytest.mark.long
def test_processes_with_one_thread_and_other_hashes_make_the_same_rounds():
    program = (
        "from tests.split.test_steps import *; function = trace(convolutional().train_step, IMAGES);"
        "step, own = split.SplitStep(split.plan(function, 4)), shares(IMAGES, COUNTS);"
        "print(step.plan.rounds, made(step, own, COUNTS))"
    )
    environments = [os.environ | {"PYTHONHASHSEED": seed, "TF_NUM_INTEROP_THREADS": "1"} for seed in "12"]
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=given, cwd=ROOT) for given in environments
    )
    assert first == second
    assert b"Transfer" in first
