"""What a checkpoint costs, beside a synchronous `tf.train.Checkpoint.save`, and what a long history costs a resume."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.trials import CONTESTANTS, TRIALS, record
from rerail.rundir import origins
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import Manifest, SessionRecord
from tests.launching import RERAIL, rerail


def train(megabytes, every, steps, kind="dense", workers=2):
    """Each rank's result."""
    with tempfile.TemporaryDirectory(dir=os.environ.get("DISK")) as folder:
        options = ["--workers", workers, "--dir", folder, "--checkpoint-every", every]
        command = [RERAIL, "run", *options, CONTESTANTS / "large_state.py", kind, megabytes, steps]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return [json.loads(Path(folder, f"files/result-{rank}.json").read_text()) for rank in range(workers)]


def costs(megabytes, every):
    steps = every * (TRIALS + 1)
    plain, saving = train(megabytes, "1h", steps)[0], train(megabytes, f"{every}steps", steps)[0]
    name = f"{megabytes} MB"
    record(f"{name}, synchronous save", [1000 * seconds for seconds in saving["synchronous"]], "ms")
    record(
        f"{name}, the training thread is held",
        [1000 * saving["between"][n * every - 1] for n in range(1, TRIALS + 1)],
        "ms",
    )
    # Against the steps of the same interval's second half, which the write does not reach.
    gaps = saving["gaps"]
    whole = [
        sum(gaps[n * every - 1 : n * every - 1 + every // 2])
        - sum(gaps[(n + 1) * every - 1 - every // 2 : (n + 1) * every - 1])
        for n in range(1, TRIALS + 1)
    ]
    record(
        f"{name}, the whole cost",
        [1000 * seconds for seconds in whole],
        "ms",
        step_ms=1000 * statistics.median(plain["gaps"]),
    )


def growth(kind, megabytes, workers, every):
    """How far a worker's memory peaks in and after three checkpoints, above its peak in the steps before the first.

    Both peaks are one process's, because two runs of the same script differ by more than a small state.
    """
    ratios = []
    for _ in range(TRIALS):
        ranks = train(megabytes, f"{every}steps", 4 * every - 1, kind, workers)
        ratios.append(max((max(rank["peaks"][every:]) - max(rank["peaks"][5:every])) / rank["state"] for rank in ranks))
    record(f"{megabytes} MB {kind} on {workers} workers, growth of peak memory", ratios, "of the state")


def memory():
    for workers in (1, 2):
        growth("dense", 30, workers, 40)
        growth("dense", 300, workers, 15)
        growth("embedding", 384, workers, 10)  # 1,000,000 rows of 32


def auto():
    """Checkpoints of a 60,000-row shuffle buffer, which takes most of a second to save."""
    with tempfile.TemporaryDirectory() as folder:
        rerail("run", "--dir", folder, CONTESTANTS / "large_buffer.py")
        told = rerail("report", folder, "--json").json()["seconds"]
    record(
        "every: auto with a large shuffle buffer, time held",
        [told["checkpointing"] / (told["training"] + told["checkpointing"])],
        "share",
    )


def long_history(count):
    session = "0001-aaaaaa"
    with tempfile.TemporaryDirectory() as folder:
        directory = RunDirectory.at(folder)
        directory.write_session(SessionRecord(session=session, run_id="", created=0, root=1))
        for step in range(1, count + 1):
            manifest = Manifest(
                session=session, step=step, stage=0, epoch=0, batch=0, finished=False, workers=1, created=0
            )
            (place := Path(folder, str(CheckpointName.of(step, session)))).mkdir()
            (place / "manifest.json").write_bytes(manifest.encode())
        seconds = []
        for _ in range(TRIALS):
            started, fresh = time.monotonic(), RunDirectory.at(folder)
            fresh.newest_number(), fresh.latest(), fresh.head()  # the agent, the command and the trainer's set-up
            origins.choose(fresh, number=2, acknowledged=None, verify=fresh.verify)
            seconds.append(time.monotonic() - started)
    record(f"choosing among {count} checkpoints", seconds, "s")


if __name__ == "__main__":
    parts = {
        "costs": lambda: (costs(30, 40), costs(300, 12)),
        "memory": memory,
        "auto": auto,
        "history": lambda: (long_history(5), long_history(5000)),
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
