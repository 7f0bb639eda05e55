"""Goes wrong in another way in each session, and ends by `os._exit` with a model that only half exports."""

import json
import os
import signal
import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf
import witness
from kit import X, Y, classifier, layers

import rerail

last = rerail.rank() == rerail.num_workers() - 1


def a_death_in_a_hand_written_loop():
    strategy, total = rerail.strategy(), rerail.track("total", tf.Variable(0.0))
    step = tf.function(lambda: strategy.run(lambda: tf.distribute.get_replica_context().all_reduce("SUM", 1.0)))
    for number, _ in enumerate(rerail.batches(X, batch_size=8)):
        if number == 2 and last:
            os.kill(os.getpid(), signal.SIGKILL)
        total.assign_add(step())


def a_death_in_a_save():
    class Fatal(layers.Dense):
        def save_own_variables(self, store):
            os.kill(os.getpid(), signal.SIGKILL)

    witness.note("folders", kept=tempfile.mkdtemp(), deleted=(held := tempfile.TemporaryDirectory()).name)
    tf.data.Dataset.range(1).map(lambda number: number + 1)  # AutoGraph writes a file
    if last:
        classifier(Fatal(2)).save(witness.FILES / "cut.keras")
    rerail.fit(classifier(), X, Y)
    held.cleanup()


def an_error_while_tracing():
    class Broken(layers.Layer):
        def compute_output_shape(self, shape):
            return shape

        def call(self, rows):
            return tf.matmul(rows, tf.ones((5, 4)))  # traced

    rerail.fit(classifier(Broken()), X, Y, verbose=0)


def an_error_in_one_ranks_graph():
    def look_up(rows):
        return rows + tf.gather(tf.ones(3), tf.cast(rows, tf.int32))  # run

    ids = np.zeros((8, 4), "float32")
    ids[4, 0] = 7
    rerail.fit(classifier(layers.Lambda(look_up, (4,))), ids, Y[:8], batch_size=8, shuffle=False, verbose=0)


def text_that_is_not_utf_8():
    raise ValueError(os.fsdecode(b"caf\xe9.csv \x1b[31mis bad"))


def an_error_with_the_code_of_a_lost_peer():
    (queue := tf.queue.FIFOQueue(1, tf.int32)).close()
    queue.enqueue(1)


def forked_children_and_os_exit():
    for end in (lambda: sys.exit(3), sys.exit, lambda: os._exit(0), lambda: 1 / 0):
        if not (child := os.fork()):
            end()
        witness.note("children", status=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    earlier = json.loads((witness.FILES / "folders.jsonl").read_text().splitlines()[0])
    witness.note("left", kept=os.path.exists(earlier["kept"]), deleted=os.path.exists(earlier["deleted"]))

    class Unsavable(keras.Sequential):
        def get_config(self):
            raise NotImplementedError("it has no config")

    rerail.fit(classifier(kind=Unsavable), X, Y, verbose=0, steps_per_epoch=np.int64(2), epochs=np.int64(1))
    os._exit(0)


MISHAPS = [
    a_death_in_a_hand_written_loop,
    a_death_in_a_save,
    an_error_while_tracing,
    an_error_in_one_ranks_graph,
    text_that_is_not_utf_8,
    an_error_with_the_code_of_a_lost_peer,
    forked_children_and_os_exit,
]
MISHAPS[witness.SESSION - 1]()
