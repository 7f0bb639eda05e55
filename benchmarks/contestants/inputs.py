"""A trivial model on inputs of each kind: `inputs.py cpu|GIGABYTES FOLDER`, under rerail or plain `python`.

It writes this process's CPU seconds for each epoch after the first, or its peak memory with that many tensors.
"""

import json
import os
import sys
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

D = tf.data.Dataset
BATCH, SIZE, EPOCHS = 48, (128, 128), 4
folder = Path(sys.argv[2])
paths = sorted(map(str, folder.glob("images/*/*.jpg")))
labels = np.array([int(Path(path).parent.name) for path in paths])


def decoded(contents):
    return tf.image.resize(tf.io.decode_jpeg(contents, 3), SIZE)


def files():
    data = D.from_tensor_slices((paths, labels)).shuffle(len(paths))
    return data.map(lambda path, y: (decoded(tf.io.read_file(path)), y), tf.data.AUTOTUNE).batch(BATCH).prefetch(2)


def mixup():
    def mixed(x, y):
        part = tf.random.uniform([])
        return part * x + (1 - part) * tf.reverse(x, [0]), y

    return files().map(mixed).prefetch(2)


def directory():
    return keras.utils.image_dataset_from_directory(folder / "images", image_size=SIZE, batch_size=BATCH, verbose=False)


def records():
    def augmented(record):
        features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
        example = tf.io.parse_single_example(record, features)
        image = tf.image.random_flip_left_right(decoded(example["image"]))
        return tf.image.random_brightness(image, 20), example["label"]

    data = D.list_files(str(folder / "*.tfrecord")).interleave(tf.data.TFRecordDataset, 4, num_parallel_calls=2)
    return data.shuffle(256).map(augmented, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE)


class Images(keras.utils.PyDataset):
    def __len__(self):
        return len(paths) // BATCH

    def __getitem__(self, index):
        images = [Image.open(path).resize(SIZE, Image.BILINEAR) for path in paths[index * BATCH :][:BATCH]]
        return np.stack(images).astype("float32"), labels[index * BATCH :][:BATCH]


def no_input():
    """The same steps on a batch that is ready: what is not the input's cost."""
    return D.from_tensors((np.zeros((BATCH, *SIZE, 3), "float32"), labels[:BATCH])).repeat(len(paths) // BATCH)


def tensors(gigabytes):
    count = int(gigabytes * 1e9 / (4 * 3 * SIZE[0] * SIZE[1]))
    return D.from_tensor_slices((tf.ones((count, *SIZE, 3)), tf.zeros(count))).shuffle(1000).batch(BATCH)


def train(data, epochs):
    model = keras.Sequential(
        [keras.Input((*SIZE, 3)), keras.layers.Lambda(lambda x: x[:, 0, 0] / 255), keras.layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    ends = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.process_time()))
    model.fit(data, epochs=epochs, callbacks=[clock], verbose=0)
    return np.diff(ends).tolist()


if sys.argv[1] == "cpu":
    kinds = {kind.__name__: kind for kind in (no_input, files, mixup, directory, records, Images)}
    result = {name: train(make(), EPOCHS) for name, make in kinds.items()}
else:
    train(tensors(float(sys.argv[1])), 2)
    result = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
(folder / f"result-{os.getpid()}.json").write_text(json.dumps(result))
