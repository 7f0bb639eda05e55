"""Every collective of a strategy that the script makes itself. Each rank notes what it got, and what listens."""

import copy
import json
import os

import numpy as np
import psutil
import tensorflow as tf
import witness
from kit import X, Y, classifier, keras

tf.ones(1)
strategy = tf.distribute.MultiWorkerMirroredStrategy()
RANK = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
found = {}


def context():
    return tf.distribute.get_replica_context()


def own():
    return tf.cast(context().replica_id_in_sync_group, tf.float32) + 1


def total(value):
    return strategy.reduce("SUM", strategy.run(lambda: value * own()), None)


def sparse_rows():
    rows = tf.IndexedSlices(tf.ones((RANK + 1, 1)) * own(), tf.range(RANK + 1), tf.constant([3, 1]))
    return tf.convert_to_tensor(context().all_reduce("SUM", rows))[:, 0]


def gradient_of_a_gather():
    with tf.GradientTape() as tape:
        tape.watch(value := own()[None])
        loss = tf.reduce_sum(context().all_gather(value, 0) ** 2)
    return tape.gradient(loss, value)


def in_branches_and_loops():
    """Each part holds a variable of its own, which is when TensorFlow is free to run them in any order."""
    parts = [tf.function(lambda variable=weight: total(variable.read_value())) for weight in weights]
    sums = tf.stack([tf.cond(weights[0] > 0, part, part) for part in parts])
    return tf.while_loop(lambda count, _: count < 4, lambda count, so_far: (count + 1, so_far + total(sums)), (0, sums))


def made_in_a_trace():
    if not late:
        late.append(tf.Variable(lambda: tf.constant(RANK + 7.0)))
    return late[0] + 0


late, weights = [], [tf.Variable(float(value)) for value in (1, 10, 100)]
with strategy.scope():
    first, counted = tf.Variable(RANK + 5.0), keras.metrics.Sum()
    model, optimizer = classifier(), keras.optimizers.SGD(0.1)
COLLECTIVES = {
    "sum": lambda: total(1.0),
    "mean": lambda: strategy.reduce("MEAN", strategy.run(lambda: tf.fill([RANK + 1], own())), 0),
    "mixed": lambda: tf.concat(
        [
            tf.cast(part, tf.float32)
            for part in strategy.run(lambda: context().all_reduce("SUM", [own()[None], tf.constant([RANK], tf.int64)]))
        ],
        0,
    ),
    "gather": lambda: strategy.gather(strategy.run(lambda: tf.fill([1, RANK], own())), 1)[0],
    "sparse": lambda: strategy.run(sparse_rows),
    "gradient": lambda: strategy.run(gradient_of_a_gather) / (RANK + 1),
}
for name, collective in COLLECTIVES.items():
    found[name] = [np.asarray(variant()).tolist() for variant in (collective, tf.function(collective, autograph=False))]
found["ordered"] = [tf.function(in_branches_and_loops, autograph=False)()[1].numpy().tolist() for _ in range(3)]
found["first"] = [float(first.numpy()), float(tf.function(lambda: strategy.run(made_in_a_trace))())]
found["copied"] = float(copy.deepcopy(first).numpy())
strategy.run(lambda: counted.update_state(own()))
found["metric"] = float(counted.result())


def gradients(network, rows, labels):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(keras.losses.sparse_categorical_crossentropy(labels, network(rows), True)) / 12
    return zip(tape.gradient(loss, network.trainable_variables), network.trainable_variables, strict=True)


twin, plain = classifier(), keras.optimizers.SGD(0.1)
twin.set_weights(model.get_weights())
step = tf.function(
    lambda batch: strategy.run(lambda *arrays: optimizer.apply_gradients(gradients(model, *arrays)), batch)
)
data = tf.data.Dataset.from_tensor_slices((X[:28], Y[:28])).batch(12)
for shares, whole in zip(strategy.experimental_distribute_dataset(data), data, strict=True):
    step(shares)
    plain.apply_gradients(gradients(twin, *whole))
apart = max(np.abs(a - b).max() for a, b in zip(model.get_weights(), twin.get_weights(), strict=True))

listening = [connection.laddr.ip for connection in psutil.Process().net_connections() if connection.status == "LISTEN"]
witness.note("found", found=found, apart=float(apart), listening=listening, chief=strategy.extended.should_checkpoint)
total(0.0)
