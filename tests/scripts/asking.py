"""Each understudy learns its rank in another way, once TensorFlow has started. Then rank 2 or 1 dies in turn."""

import json
import os
import subprocess

import keras
import numpy as np
import tensorflow as tf
import witness

import rerail

tf.ones(1)
strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("adam", "mse")


def in_a_child():
    if not (child := os.fork()):
        os._exit(rerail.rank())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_a_trace():
    return int(
        tf.function(lambda: strategy.run(lambda: tf.distribute.get_replica_context().replica_id_in_sync_group))()
    )


WAYS = [
    lambda: json.loads(os.environ["TF_CONFIG"])["task"]["index"],
    in_a_trace,
    lambda: strategy.cluster_resolver.task_id,
    in_a_child,
    lambda: strategy.experimental_distribute_values_from_function(
        lambda replica: replica.replica_id_in_sync_group
    ).values[0],
]
learnt = WAYS[(witness.SESSION - 2) % len(WAYS)]()
assert json.loads(subprocess.check_output(["printenv", "TF_CONFIG"]))["task"]["index"] == learnt
witness.note("learnt", learnt=learnt, chief=strategy.extended.should_checkpoint)


def die_in_turn(batch, _):
    epoch = int(model.optimizer.iterations) // 4
    if (
        batch == 1
        and 0 < epoch <= len(WAYS)
        and rerail.rank() == 1 + epoch % 2
        and witness.first_time(f"waited-{epoch}")
    ):
        witness.wait_for_understudy()
        witness.die(epoch)


dying = keras.callbacks.LambdaCallback(on_train_batch_end=die_in_turn)
rerail.fit(model, np.ones((12, 2)), np.ones(12), batch_size=3, epochs=len(WAYS) + 2, callbacks=[dying], verbose=0)
