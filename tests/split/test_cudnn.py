"""The graph that Keras traces for an LSTM or a GRU on a GPU is divided.

cuDNN has no kernels for a CPU. So each of its ops runs here as a stand-in, which has the op's inputs and outputs,
refuses an empty batch, and keeps a reserve that is not in the order of the rows.
"""

import keras
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow import rnn

from rerail import split
from rerail.frameworks import functions
from rerail.split import graph_protos, reading, writing
from rerail.split.building import types_attr
from rerail.split.graph_protos import AttrValue
from tests.split.comparing import COUNTS, ROWS, assert_close, assert_divided, integers, made, outcome, shares, trace

UNITS = 3


def recurrence(node, sequences, hidden, cell, weights, *lengths):
    time_major = "time_major" not in node.attrs or node.attrs["time_major"].b
    time, drive = int(not time_major), tf.reduce_mean(tf.sin(weights))
    outputs = tf.tanh(tf.cumsum(sequences[..., :UNITS], time) * drive + hidden + cell)
    if lengths:
        outputs *= tf.expand_dims(tf.cast(lengths[0], "float32")[:, None], time)
    last = tf.reduce_mean(outputs, time, keepdims=True)
    return outputs, last, last * last if node.attrs["rnn_mode"].s == b"lstm" else tf.zeros([])


def reserve(sequences):
    return tf.reshape(sequences, [-1])[::-1]


def stand_in(node, *given):
    reserves = 1 + node.op.endswith("V3")
    tf.debugging.assert_positive(tf.size(given[0]))
    if "Backprop" not in node.op:
        return *recurrence(node, *given), reserve(given[0]), *[tf.zeros(0, "int8")] * (reserves - 1)
    tf.debugging.assert_equal(given[-reserves], reserve(given[0]))
    with tf.GradientTape() as tape:
        tape.watch(given[:4])
        outputs = recurrence(node, *given[: 3 + reserves])
    return tape.gradient(outputs, given[:4], given[-reserves - 3 : -reserves], unconnected_gradients="zero")


def with_stand_ins(register):
    def registering(graph, **options):
        for node in (node for node in graph.nodes if node.op.startswith("CudnnRNN")):
            like = type(node)(node.name, node.op, [], node.attrs)
            specs = [tf.TensorSpec(None, tensor.dtype) for tensor in node.inputs]
            traced = tf.function(lambda *given, like=like: stand_in(like, *given), autograph=False)
            called = traced.get_concrete_function(*specs)._inference_function
            node.op, node.callees = "StatefulPartitionedCall", {called.name: called}
            node.attrs = {"Tin": types_attr(node.inputs), "Tout": types_attr(node.outputs), "f": AttrValue()}
            node.attrs["f"].func.name = called.name
        return register(graph, **options)

    return registering


class FirstKernel(keras.layers.Layer):
    """It calls the op that early versions of Keras 3 take where there is no mask."""

    def __init__(self, units):
        super().__init__()
        self.units, self.kernel = units, self.add_weight((5,))

    def call(self, sequences):
        state = tf.zeros([1, tf.shape(sequences)[0], self.units])
        given = {"input": tf.transpose(sequences, [1, 0, 2]), "input_h": state, "input_c": state}
        return tf.raw_ops.CudnnRNN(**given, params=self.kernel.value).output_h[0]


@pytest.mark.parametrize(
    ("kind", "masked"),
    [(keras.layers.LSTM, False), (keras.layers.LSTM, True), (keras.layers.GRU, True), (FirstKernel, False)],
)
def test_a_recurrent_layer_on_a_gpu(kind, masked, monkeypatch):
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    monkeypatch.setattr(writing, "register", with_stand_ins(writing.register))
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Embedding(5, 4, mask_zero=masked, trainable=False), keras.layers.Dense(4), kind(UNITS)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.optimizer.build(model.trainable_variables)
    batch = integers(4, ROWS, 4) + 1, integers(3, ROWS, 1).astype("float32")
    function = trace(model.train_step, batch)
    assert any(op.type.startswith("CudnnRNNBackprop") for op in function.graph.get_operations())

    whole, step = writing.register(reading.read(function.graph)), split.SplitStep(split.plan(function, len(COUNTS)))
    arguments = [*map(tf.constant, batch), *function.captured_inputs]
    with functions.few_passes(compiled=False):
        expected = outcome(function, lambda: graph_protos.call(whole, arguments, 1), 2)
        found = outcome(function, lambda: made(step, shares(batch, COUNTS), COUNTS)[0], 2)
    assert_close(found, expected, 2e-5)
    assert_divided(step.plan, rounds=2)
