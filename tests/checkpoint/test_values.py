"""A tensor of any type comes back from a checkpoint's files as it was."""

import json

import numpy as np
import pytest
import tensorflow as tf

from rerail.checkpoint import bundle
from rerail.inspection import final_state
from rerail.objects import digests, values
from rerail.state import tensors
from rerail.state.discovery import Entry
from rerail.state.finite import Soundness
from rerail.state.held_variables import HeldVariables
from rerail.state.lookup_tables import LookupTables


def stored_and_read(value, folder):
    text = json.dumps(values.encode(value, arrays := {}))
    bundle.save(folder / "worker-0", arrays | {"rerail/rank": 0})
    files = bundle.Bundle(folder / "worker-0", "the checkpoint")
    return values.decode(json.loads(text), {name: np.array(files.read(name)) for name in files.describe()})


def serialized(tensor):
    return tf.io.serialize_tensor(tensor).numpy()


@pytest.mark.parametrize("dtype", [tf.string, tf.bfloat16, tf.float16, tf.complex64, tf.uint64, tf.bool], ids=str)
def test_a_tensor_keeps_its_type_shape_and_bits(dtype, tmp_path):
    element = tf.constant(b"\xff\x00") if dtype == tf.string else tf.cast(1.1, dtype)
    given = [tf.broadcast_to(element, shape) for shape in [(), (0, 2), (3,), (2, 1000)]]
    assert list(map(serialized, stored_and_read(given, tmp_path))) == list(map(serialized, given))


def test_a_large_table_is_restored_and_one_of_another_type_is_named(tmp_path):
    first, second, other = (
        tf.lookup.experimental.MutableHashTable(keys, tf.int64, -1) for keys in (tf.string, tf.string, tf.int64)
    )
    first.insert(keys := tf.strings.as_string(tf.range(3000)), tf.range(3000, dtype=tf.int64))
    contents = stored_and_read(LookupTables([], [], [first]).capture(), tmp_path)
    empty = (tables := LookupTables([], [], [second])).checksum()
    assert tables.restore(contents) == []
    assert second.lookup(keys).numpy().tolist() == list(range(3000))
    assert tables.checksum() != empty
    assert len(LookupTables([], [], [other]).restore(contents)) == 1


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_a_held_variable_is_restored_only_if_it_fits(is_from_an_earlier_release, tmp_path):
    changes = HeldVariables().changes({"held": [tf.Variable([1.0, 2.0]) for _ in range(3)]})
    if is_from_an_earlier_release:
        changes = {path: np.frombuffer(serialized(tensor), "uint8") for path, tensor in changes.items()}
    held = [tf.Variable([0.0, 0.0]), tf.Variable([0, 0]), tf.Variable([0.0])]
    assert HeldVariables().restore({"held": held}, stored_and_read(changes, tmp_path)) == ["held.1", "held.2"]
    assert [variable.numpy().tolist() for variable in held] == [[1, 2], [0, 0], [0]]


def test_a_scalar_of_bfloat16_can_be_compared_and_judged():
    sound, spoilt = (tf.Variable(tf.constant(number, tf.bfloat16)) for number in (1, np.nan))
    assert tensors.checksum(sound) != tensors.checksum(spoilt)
    assert digests.of(sound.value()) != digests.of(spoilt.value())
    judged = [Soundness([Entry("scale", variable, "shared", is_weight=True)]) for variable in (sound, spoilt)]
    assert [soundness.weights_are_sound() for soundness in judged] == [True, False]


def test_two_runs_that_end_with_the_same_text_do_not_differ():
    first, same, other = ({"words": tf.constant([word]).numpy()} for word in ("cat", "cat", "dog"))
    assert (final_state.differences(first, same), final_state.differences(first, other)) == ([], ["words"])
    assert final_state.digest(first) == final_state.digest(same)
