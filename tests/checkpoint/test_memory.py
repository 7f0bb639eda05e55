"""What a checkpoint takes of a worker's memory."""

import json

import numpy as np
import tensorflow as tf

from rerail.state import tensors
from tests.launching import ROOT, rerail


def test_an_embedding_is_read_without_a_copy_and_training_on_leaves_the_reading_as_it_was():
    table = tf.Variable(tf.zeros((10_000, 32)))
    update = tf.IndexedSlices(tf.ones((1, 32)), [7])
    table.scatter_add(update)
    first, second = map(np.asarray, tensors.read([table, table]))
    assert np.shares_memory(first, second)
    table.scatter_add(update)
    assert (first.sum(), table.numpy().sum()) == (32, 64)


def test_a_checksum_covers_each_element_of_a_large_variable():
    values = np.zeros((4, 10_000, 32), "float32")
    values[1, 0, 0] = values[2, 4321, 7] = values[3, -1, -1] = 1e-30
    assert len({tensors.checksum(tf.Variable(value)) for value in values}) == 4


def test_the_copies_of_past_checkpoints_do_not_add_up(tmp_path):
    script = (ROOT / "benchmarks/contestants/large_state.py", "dense", 60, 69)
    rerail("run", "--workers=1", "--dir", tmp_path, "--checkpoint-every=20steps", *script)
    result = json.loads((tmp_path / "files/result-0.json").read_text())
    assert max(result["peaks"][20:]) - max(result["peaks"][:20]) < 1.5 * result["state"]
