"""Input as a script for MultiWorkerMirroredStrategy passes it, and parts of unequal size, on three workers.

Each program gives the data, and the global batches on which plain Keras must reach the same result. The first is
killed once.
"""

import keras
import numpy as np
import tensorflow as tf
import witness
from kit import X, Y, classifier, rows

import rerail

strategy = tf.distribute.MultiWorkerMirroredStrategy()
RANK, WORKERS = strategy.cluster_resolver.task_id, strategy.num_replicas_in_sync
PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function


def without_auto_shard(dataset):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def own_shard(context):
    shard = rows().shard(context.num_input_pipelines, context.input_pipeline_id)
    return shard.batch(context.get_per_replica_batch_size(6))


@program
def sharded_by_hand():
    return without_auto_shard(rows().shard(WORKERS, RANK).batch(6)).take(2), rows().take(36).batch(6)


@program
def sliced_by_hand_and_distributed():
    own = tf.data.Dataset.from_tensor_slices((X[RANK:36:WORKERS], Y[RANK:36:WORKERS])).batch(6, drop_remainder=True)
    return strategy.experimental_distribute_dataset(without_auto_shard(own)), rows().take(36).batch(6)


@program
def distributed_by_auto_shard():
    return strategy.experimental_distribute_dataset(rows().batch(8)), rows().batch(8)


@program
def not_sharded_at_all():
    return without_auto_shard(rows().batch(8)), rows().batch(8)


@program
def distributed_from_a_function():
    return strategy.distribute_datasets_from_function(own_shard), rows().batch(6)


@program
def a_dataset_creator():
    import tf_keras

    return tf_keras.utils.experimental.DatasetCreator(own_shard), rows().batch(6)


class WithUnlabelledRows(keras.Sequential):
    def train_step(self, data):
        (x, y), unlabelled = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x)) + tf.reduce_mean(self(unlabelled) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        return {}


@program
def zipped_with_twice_the_rows():
    data = tf.data.Dataset.zip(rows().batch(7), rows().map(lambda x, _: x).repeat().batch(14))
    return data, data


class OnAGraph(keras.Sequential):
    def train_step(self, data):
        (nodes, edges), y = data
        return super().train_step((tf.gather(nodes, edges[::2]) + tf.gather(nodes, edges[1::2]), y))


@program
def nodes_and_edges():
    data = rows().batch(6).map(lambda x, y: ((x, tf.range(2 * len(x))[::-1] % len(x)), y))
    return data, data


def trained(fit, data, **options):
    keras.utils.set_random_seed(1)
    kind = {"zipped_with_twice_the_rows": WithUnlabelledRows, "nodes_and_edges": OnAGraph}.get(name, keras.Sequential)
    fit(model := classifier(kind=kind, metrics=None), data, epochs=2, verbose=0, shuffle=False, **options)
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


for name, make in PROGRAMS.items():
    data, batches = make()

    def die(batch, logs, name=name):
        if (name, RANK, batch) == ("sharded_by_hand", 1, 3):
            witness.die(name)

    weights = trained(rerail.fit, data, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=die)])
    if RANK == 0:
        witness.note("plain", program=name, difference=float(np.abs(weights - trained(keras.Model.fit, batches)).max()))
