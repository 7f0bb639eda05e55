"""rerail, with its progress display and metrics on. The marks divide a recovery into phases."""

import hashlib
import os
from pathlib import Path

import keras
import workload

import rerail

rank = rerail.rank()
mark = workload.logger(f"marks{rank}")
mark("launch")
model = workload.build(keras)
mark("model")


def shard(context):
    mark("join")
    dataset = workload.shard(context)
    mark("data")
    return dataset


def write_digest(name):
    if rank == 0:
        digest = hashlib.sha256(b"".join(it.tobytes() for it in model.get_weights())).hexdigest()
        Path(os.environ["OUT"], name).write_text(digest)


phases = keras.callbacks.LambdaCallback(
    on_train_begin=lambda _: mark("trace"),
    on_epoch_begin=lambda *_: mark("restore"),
    on_epoch_end=lambda epoch, _: epoch == 79 and write_digest("digest-8000"),
)
rerail.fit(model, shard, **workload.fit_arguments(keras, rank, [phases]))
write_digest("digest")
