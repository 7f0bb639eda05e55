"""Finding the ops that deterministic kernels refuse, in the traced steps of real models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers
from tensorflow.python.framework import config, op_def_registry

from rerail.step import determinism, inexact_ops, traces
from rerail.step.step import ModelStep, new_seeds

IMAGES, WORDS = tf.TensorSpec([None, 8, 8, 3]), tf.TensorSpec([None, 4], tf.int32)


@pytest.fixture(autouse=True)
def _deterministic():
    """As in a worker, where that changes the graph of a cross-entropy."""
    was_enabled = config.is_op_determinism_enabled()
    keras.utils.set_random_seed(0)
    config.enable_op_determinism()
    yield
    if not was_enabled:
        config.disable_op_determinism()


def step(middle, spec=IMAGES, *, line=keras, compiled=False, method="train_step"):
    first = [line.layers.Conv2D(2, 3)] if spec is IMAGES else []
    given = line.Input(spec.shape[1:], dtype=spec.dtype.name)
    model = line.Sequential([given, *first, *middle, line.layers.Flatten(), line.layers.Dense(3)])
    model.compile(line.optimizers.SGD(), line.losses.SparseCategoricalCrossentropy(from_logits=True))
    own = ModelStep(model, method, new_seeds(0))
    traced = traces.Traces(own, lambda data: own(data, traces.shortcuts(own)), compiled=compiled)
    return traced.of((spec, tf.TensorSpec([None], tf.int32)))


def found(function, **where):
    return [(finding.op, finding.fails) for finding in inexact_ops.find(function, **where)]


def test_every_op_in_the_tables_exists():
    assert all(map(op_def_registry.get, inexact_ops._REFUSED_BY_XLA | inexact_ops._REFUSED_ON_A_GPU))


def test_a_usual_cnn_keeps_its_bits_on_a_gpu():
    assert not found(step([layers.BatchNormalization(), layers.MaxPooling2D(), layers.Dropout(0.1)]), on_gpu=True)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_max_pooling_under_xla_is_found_with_its_layer(on_gpu):
    (inexact,) = inexact_ops.find(step([layers.MaxPooling2D(name="pool")], compiled=True), on_gpu=on_gpu)
    assert (inexact.op, inexact.fails, "/pool" in inexact.scope) == ("MaxPoolGrad", True, True)
    assert not found(step([layers.MaxPooling2D()], compiled=True, method="test_step"), on_gpu=on_gpu)


@pytest.mark.parametrize(
    ("line", "layer", "op"),
    [
        (keras, lambda: layers.Resizing(12, 12, interpolation="nearest"), "ResizeNearestNeighborGrad"),
        (tf_keras, lambda: tf_keras.layers.UpSampling2D(), "ResizeNearestNeighborGrad"),
        (tf_keras, lambda: tf_keras.layers.BatchNormalization(trainable=False), "FusedBatchNormGradV3"),
    ],
)
def test_what_only_a_gpu_refuses(line, layer, op):
    function = step([layer()], line=line)
    assert (found(function, on_gpu=True), found(function, on_gpu=False)) == ([(op, True)], [])
    assert found(function, on_gpu=True, compiled=True) == [(op, False)]


def test_a_batch_norm_that_trains_is_not_refused():
    assert not found(step([tf_keras.layers.BatchNormalization()], line=tf_keras), on_gpu=True)


@pytest.mark.parametrize(("line", "op"), [(keras, "ResourceScatterSub"), (tf_keras, "ResourceScatterAdd")])
def test_the_sparse_update_of_a_large_table_is_slow_but_not_refused(line, op):
    large, small = (step([line.layers.Embedding(words, 16)], WORDS, line=line) for words in (1 << 16, 100))
    assert found(large, on_gpu=True) == [(op, False)]
    assert not found(large, on_gpu=False)
    assert not found(small, on_gpu=True)


def test_loops_branches_and_inner_functions_are_searched_and_ops_on_the_cpu_are_left():
    @tf.function(jit_compile=True)
    def gradient(images):
        return tf.gradients(tf.nn.max_pool2d(images, 2, 2, "VALID"), images)[0]

    def outer(images):
        with tf.device("CPU:0"):
            images = tf.image.adjust_contrast(images, 2.0)

        def body(images):
            return [tf.cond(images[0, 0, 0, 0] > 0, lambda: gradient(images), lambda: images)]

        return tf.while_loop(lambda _: True, body, [images], maximum_iterations=2)

    assert found(tf.function(outer).get_concrete_function(IMAGES), on_gpu=True) == [("MaxPoolGrad", True)]


def test_tensorflow_refuses_what_is_found_and_runs_it_with_the_kernels_switched_off():
    function = step([layers.MaxPooling2D()], compiled=True)
    batch = tf.ones([2, 8, 8, 3]), tf.zeros(2, tf.int32)
    with pytest.raises(tf.errors.UnimplementedError, match="deterministic"):
        function(batch)
    with determinism.switched_off():
        with determinism.switched_off():
            assert np.isfinite(function(batch)).all()
        assert not config.is_op_determinism_enabled()
    assert config.is_op_determinism_enabled()


def test_the_maps_of_a_dataset_run_on_the_cpu_and_its_loop_does_not():
    def sharpen(images):
        return tf.image.adjust_contrast(images, 2.0)

    def traced(in_map, in_loop):
        def epoch(images):
            rows = tf.data.Dataset.from_tensors(images).map(in_map)
            return rows.reduce(0.0, lambda total, batch: total + tf.reduce_sum(in_loop(batch)))

        return tf.function(epoch).get_concrete_function(IMAGES)

    assert found(traced(sharpen, tf.identity), on_gpu=True) == []
    assert found(traced(tf.identity, sharpen), on_gpu=True) == [("AdjustContrastv2", True)]
