"""Mutable lookup tables are a part of the state."""

import keras
import pytest
import tensorflow as tf

from tests.feeds.interrupted import Hook, X, Y, calm_and_resumed, linear, run
from tests.wording import says

IDS = tf.range(24, dtype=tf.int64) % 5


def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y, IDS)).batch(4)


def counted_by_the_step(fit):
    counts = tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 1.0)

    class Counting(keras.Sequential):
        def train_step(self, data):
            x, y, ids = data
            seen = counts.lookup(keys := tf.strings.as_string(ids))
            counts.insert(keys, seen + 1)
            return super().train_step((x, y, 1 / tf.reshape(seen, [-1])))

    model = linear(Counting)
    return fit(model, rows(), epochs=2), fit(model, rows()), counts.lookup(tf.constant("0")).numpy()


def read_by_a_layer_and_changed_by_a_callback(fit):
    class Scaling(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 1.0, -1, -2)

        def call(self, x):
            return x * tf.reshape(self.table.lookup(IDS[:3]), [3])

    def halve(epoch, _):
        layer.table.insert(IDS[epoch:][:1], layer.table.lookup(IDS[:1]) / 2)

    layer = Scaling()
    model = linear(lambda layers: keras.Sequential([layers[0], layer, layers[1]]))
    return fit(model, X, Y, batch_size=4, epochs=3, callbacks=[Hook(on_epoch_end=halve)])


def read_by_the_pipeline_and_changed_by_a_callback(fit):
    weights = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 1.0)
    data = rows().shuffle(6).map(lambda x, y, ids: (x, y, weights.lookup(ids)))
    halve = Hook(on_epoch_end=lambda *_: weights.insert(IDS[:2], weights.lookup(IDS[:2]) / 2))
    return fit(linear(), data, epochs=3, callbacks=[halve])


@pytest.mark.parametrize(
    "script",
    [counted_by_the_step, read_by_a_layer_and_changed_by_a_callback, read_by_the_pipeline_and_changed_by_a_callback],
)
def test_a_table_resumes_exactly(restart, tmp_path, capsys, script):
    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm
    assert "warning" not in capsys.readouterr().err


def test_a_pipeline_that_changes_a_table_is_warned_of(restart, tmp_path, capsys):
    counts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 1.0, name="counts")

    def counted(x, y, ids):
        counts.insert(ids, counts.lookup(ids) + 1)
        return x, y, counts.lookup(ids)

    run(restart, tmp_path, lambda fit: fit(linear(), rows().map(counted)))
    assert says(capsys.readouterr().err, "changes ... lookup table counts")
