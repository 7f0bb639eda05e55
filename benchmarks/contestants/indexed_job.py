"""One pod of an Indexed Job: tf_keras's `fit` with BackupAndRestore."""

import contextlib
import json
import os
import socket
import time

import tensorflow as tf
import tf_keras
import workload

name, backup = os.environ["NAME"], os.environ["OUT"] + "/backup"
rank, hosts = int(socket.gethostname().split("-")[-1]), [f"{name}-{index}.{name}" for index in range(2)]
cluster = {"worker": [f"{host}:2222" for host in hosts]}
os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})

while True:  # for the names here, rather than in gRPC's back-off
    with contextlib.suppress(OSError):
        list(map(socket.gethostbyname, hosts))
        break
    time.sleep(0.1)

strategy = tf.distribute.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = workload.build(tf_keras)

start = 0  # BackupAndRestore does not restore the data position
if latest := tf.train.latest_checkpoint(backup + "/chief"):
    epoch, batch = (
        tf.train.load_variable(latest, f"ckpt_saved_{counter}/.ATTRIBUTES/VARIABLE_VALUE")
        for counter in ("epoch", "batch")
    )
    start = epoch * workload.EVERY + batch + 1

# save_before_preemption=True would query a cloud's metadata address.
restore = tf_keras.callbacks.BackupAndRestore(backup, save_freq=workload.EVERY, save_before_preemption=False)
model.fit(workload.distributed_dataset(strategy, start), verbose=0, **workload.fit_arguments(tf_keras, rank, [restore]))
