"""Handwritten digits on several workers, as written for a TFJob: the script does its own distribution."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import tensorflow as tf

PER_WORKER_BATCH_SIZE = 32

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--steps-per-epoch", type=int, default=30)
parser.add_argument("--model-dir", default="model")
parser.add_argument("--backup-dir", default="backup")
args = parser.parse_args()

tf_config = json.loads(os.environ.get("TF_CONFIG", "{}"))
cluster = tf_config.get("cluster", {})
task = tf_config.get("task", {"type": "worker", "index": 0})
num_workers = len(cluster.get("chief", []) + cluster.get("worker", [])) or 1
is_chief = task["type"] == ("chief" if "chief" in cluster else "worker") and task["index"] == 0

# TensorFlow wants the strategy before any other op.
strategy = tf.distribute.MultiWorkerMirroredStrategy()
global_batch_size = PER_WORKER_BATCH_SIZE * num_workers
print(f"{task['type']} {task['index']} of {num_workers}, with a global batch of {global_batch_size}")

table = np.loadtxt(Path(__file__).resolve().parents[1] / "digits.csv", delimiter=",", dtype="float32")
images, labels = table[:, :64].reshape(-1, 8, 8, 1) / 16, table[:, 64].astype("int64")

# There are no files to deal out, so each worker reads every batch and keeps its own rows.
options = tf.data.Options()
options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
dataset = tf.data.Dataset.from_tensor_slices((images, labels))
dataset = dataset.shuffle(len(images)).repeat().batch(global_batch_size).with_options(options)

with strategy.scope():
    model = tf.keras.Sequential(
        [
            tf.keras.Input((8, 8, 1)),
            tf.keras.layers.Conv2D(16, 3, activation="relu"),
            tf.keras.layers.Flatten(),
            tf.keras.layers.Dense(64, activation="relu"),
            tf.keras.layers.Dense(10),
        ]
    )
    model.compile(
        optimizer=tf.keras.optimizers.SGD(learning_rate=0.05, momentum=0.9),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[tf.keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
    )

history = model.fit(
    dataset,
    epochs=args.epochs,
    steps_per_epoch=args.steps_per_epoch,
    callbacks=[tf.keras.callbacks.BackupAndRestore(args.backup_dir)],
    verbose=2,
)

# Saving may read variables across workers, so all must take part, though only the chief's copy is kept.
folder = args.model_dir if is_chief else os.path.join(args.model_dir, f"scratch-{task['type']}-{task['index']}")
tf.io.gfile.makedirs(folder)
model.save(os.path.join(folder, "digits.keras"))
if is_chief:
    print(f"Training accuracy: {history.history['accuracy'][-1]:.3f}; the model is in {folder}")
else:
    tf.io.gfile.rmtree(folder)
