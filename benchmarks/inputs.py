"""The CPU time that the input takes on three workers and on one, and the memory that a shuffled Dataset takes.

An input's time is that of all trainers' threads in an epoch, less that of the same steps on a batch that is ready.
"""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from benchmarks.trials import CONTESTANTS, record
from tests.launching import rerail

SCRIPT = CONTESTANTS / "inputs.py"
IMAGES, DISTINCT, SHARDS = 1920, 64, 8
NAMES = {
    "files": "shuffle.map(decode).batch",
    "mixup": "the same with mixup after the batch",
    "directory": "image_dataset_from_directory",
    "records": "TFRecords with random augmentation",
    "Images": "a PyDataset",
}


def jpeg(random):
    """Of 500 by 375 pixels and about 80 KB, as ImageNet's are."""
    shapes = Image.fromarray(random.integers(256, size=(12, 16, 3), dtype="uint8")).resize((500, 375), Image.BICUBIC)
    pixels = np.clip(np.asarray(shapes) + random.normal(0, 10, (375, 500, 1)), 0, 255)
    Image.fromarray(pixels.astype("uint8")).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def write_images(folder):
    random = np.random.default_rng(0)
    jpegs = [jpeg(random) for _ in range(DISTINCT)]
    for shard in range(SHARDS):
        (folder / f"images/{shard}").mkdir(parents=True)
        with tf.io.TFRecordWriter(str(folder / f"{shard}.tfrecord")) as writer:
            for index in range(shard, IMAGES, SHARDS):
                (folder / f"images/{shard}/{index}.jpg").write_bytes(contents := jpegs[random.integers(DISTINCT)])
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(contents)
                example.features.feature["label"].int64_list.value.append(shard)
                writer.write(example.SerializeToString())


def results(what, folder, workers=None):
    """Of each trainer, or without `workers` of plain Keras."""
    if workers:
        with tempfile.TemporaryDirectory() as run:
            rerail(
                "run",
                "--workers",
                workers,
                "--dir",
                run,
                "--checkpoint-every=1h",
                SCRIPT,
                what,
                folder,
                cold=what != "cpu",
            )
    else:
        subprocess.run([sys.executable, SCRIPT, str(what), folder], check=True, capture_output=True)
    paths = list(folder.glob("result-*.json"))
    found = [json.loads(file.read_text()) for file in paths]
    for path in paths:
        path.unlink()
    assert len(found) == (workers or 1)
    return found


def cpu(folder):
    def input_seconds(workers):
        ranks = results("cpu", folder, workers)
        epochs = {kind: np.sum([rank[kind] for rank in ranks], axis=0) for kind in ranks[0]}
        return {kind: epochs[kind] - np.median(epochs["no_input"]) for kind in NAMES}

    write_images(folder)
    one, three = input_seconds(1), input_seconds(3)
    for kind, name in NAMES.items():
        alone = float(np.median(one[kind]))
        ratios = (three[kind] / alone).tolist()
        record(f"input CPU of three workers ÷ one's, {name}", ratios, "ratio", ms_per_image=1000 * alone / IMAGES)


def memory(folder):
    for gigabytes in (1, 2.5):
        [plain], [own] = results(gigabytes, folder), results(gigabytes, folder, 1)
        measure = f"peak memory ÷ plain Keras's, a shuffled Dataset of {gigabytes} GB"
        record(measure, [own / plain], "ratio", plain_mb=plain / 1e6, rerail_mb=own / 1e6)


if __name__ == "__main__":
    parts = {"cpu": cpu, "memory": memory}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
