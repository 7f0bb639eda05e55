"""What people distribute: each function gives an endless Dataset of global batches, and builds the model for it.

They work with Keras 3 and with tf_keras. The data is made up from a seed, by `write_files`.
"""

import itertools
import os
from pathlib import Path

import numpy as np
import tensorflow as tf

FILES = Path(os.environ.get("FILES", "."))
WORDS, LENGTH, USERS, ITEMS = 8000, 64, 1_000_000, 10_000


def write_files():
    random = np.random.default_rng(0)
    for shard in range(8):
        with tf.io.TFRecordWriter(str(FILES / f"images-{shard}.tfrecord")) as writer:
            for _ in range(128):
                image = tf.image.resize(random.uniform(0, 255, (32, 32, 3)), (256, 256), "bicubic")
                example = tf.train.Example()
                jpeg = tf.io.encode_jpeg(tf.saturate_cast(image, "uint8")).numpy()
                example.features.feature["jpeg"].bytes_list.value.append(jpeg)
                example.features.feature["label"].int64_list.value.append(random.integers(100))
                writer.write(example.SerializeToString())
    lines = (
        " ".join(f"w{word}" for word in random.zipf(1.2, random.integers(20, LENGTH)) % WORDS) for _ in range(8192)
    )
    for shard in range(2):
        (FILES / f"text-{shard}.txt").write_text("\n".join(itertools.islice(lines, 4096)))


def resnet(keras):
    def decode(record):
        kinds = {"jpeg": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
        example = tf.io.parse_single_example(record, kinds)
        return tf.image.resize(tf.io.decode_jpeg(example["jpeg"], 3), (32, 32)) / 255, example["label"]

    def build():
        model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=100)
        return model, keras.optimizers.Adam(), "sparse_categorical_crossentropy"

    files = tf.data.Dataset.list_files(str(FILES / "images-*.tfrecord"), seed=0)
    records = files.interleave(tf.data.TFRecordDataset, cycle_length=4).shuffle(256).repeat()
    return records.map(decode, tf.data.AUTOTUNE).batch(16, drop_remainder=True).prefetch(2), build


def transformer(keras):
    layers = keras.layers

    class Positions(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(LENGTH, 128)

        def call(self, words):
            return words + self.table(tf.range(LENGTH))

    def tokens(line):
        words = tf.strings.to_hash_bucket_fast(tf.strings.split(line), WORDS - 1)[:LENGTH] + 1
        return tf.ensure_shape(tf.pad(words, [[0, LENGTH - tf.size(words)]]), [LENGTH]), words[0] % 2

    def build():
        inputs = keras.Input((LENGTH,), dtype="int64")
        x = Positions()(layers.Embedding(WORDS, 128)(inputs))
        for _ in range(4):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32, dropout=0.1)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, activation="gelu")(x)))
        model = keras.Model(inputs, layers.Dense(2, activation="softmax")(layers.GlobalAveragePooling1D()(x)))
        return model, keras.optimizers.AdamW(global_clipnorm=1.0), "sparse_categorical_crossentropy"

    lines = tf.data.TextLineDataset([str(FILES / f"text-{shard}.txt") for shard in range(2)]).shuffle(1024).repeat()
    return lines.map(tokens, tf.data.AUTOTUNE).batch(32, drop_remainder=True).prefetch(2), build


def recommender(keras):
    """With SGD, whose update touches only the rows that were used, so that the exchange shows."""
    layers = keras.layers

    def build():
        inputs = [keras.Input((), dtype="int64") for _ in range(2)]
        x = layers.Concatenate()(
            [layers.Embedding(size, 32)(ids) for size, ids in zip((USERS, ITEMS), inputs, strict=True)]
        )
        for width in (256, 64):
            x = layers.Dense(width, activation="relu")(x)
        return keras.Model(inputs, layers.Dense(1)(x)), keras.optimizers.SGD(0.1), "mse"

    random = np.random.default_rng(0)
    users, items = (random.integers(size, size=(256, 1024)) for size in (USERS, ITEMS))
    ratings = random.uniform(size=(256, 1024, 1)).astype("float32")
    return tf.data.Dataset.from_tensor_slices(((users, items), ratings)).repeat().prefetch(2), build


def lstm(keras):
    def build():
        model = keras.Sequential([keras.Input((LENGTH, 32)), keras.layers.LSTM(128), keras.layers.Dense(10, "softmax")])
        return model, keras.optimizers.Adam(), "sparse_categorical_crossentropy"

    random = np.random.default_rng(0)
    rows, labels = random.normal(size=(16, 128, LENGTH, 32)).astype("float32"), random.integers(10, size=(16, 128))
    return tf.data.Dataset.from_tensor_slices((rows, labels)).repeat(), build


def dense(keras):
    """LAYERS small layers, with two variables each."""

    def build():
        layers = [keras.layers.Dense(16, activation="tanh") for _ in range(int(os.environ["LAYERS"]))]
        x = inputs = keras.Input((16,))
        for layer in layers:
            x = layer(x)
        return keras.Model(inputs, x), keras.optimizers.Adam(), "mse"

    rows = np.random.default_rng(0).normal(size=(64, 32, 16)).astype("float32")
    return tf.data.Dataset.from_tensor_slices((rows, rows)).repeat(), build
