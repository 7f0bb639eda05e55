"""Real models beside plain Keras and tf_keras: each by its name, and the functions in `parts`."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.local import kills_in, running
from benchmarks.trials import CONTESTANTS, record, record_recoveries
from tests.launching import RERAIL, free_port, read_lines, wait_for

STEPS = {"resnet": 24, "transformer": 60, "recommender": 450, "lstm": 90}
RUNS = int(os.environ.get("TRIALS", 3))


def contest(name, workload, steps, *flags, **variables):
    """Plain Keras gets both cores, and each of two workers one. All get rerail's setting for `malloc`."""
    script = [CONTESTANTS / "train.py", workload, steps]
    variables["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    if name.startswith("rerail"):
        command = [RERAIL, "run", "--take-over", *name.split()[1:], *flags, "--dir"]
        return running(lambda folder: [([*command, f"{folder}/run", *script], {})], **variables)
    if name == "Keras":
        return running(lambda _: [([sys.executable, *script], {"TF_NUM_INTRAOP_THREADS": "2"})], **variables)
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}) for rank in range(2)]
    commands = [([sys.executable, *script], {"TF_CONFIG": config, "LEGACY": "1"}) for config in configs]
    return running(lambda _: commands, **variables)


def measure(name, workload, steps, **variables):
    """Of rank 0. The bytes are all that crosses the loopback, divided by the workers."""
    with contest(name, workload, steps, **variables) as trial:
        path = trial.out / "readings0"
        wait_for(lambda: len(read_lines(path)) == 4 or trial.processes[0].poll() is not None, "the end", 900)
        first, steady, last, fit = read_lines(path)
    count = max(1, last["step"] - steady["step"])
    return {
        "step_ms": 1000 * (last["time"] - steady["time"]) / count,
        "cpu_ms": 1000 * (last["cpu"] - steady["cpu"]) / count,
        "sent_mb": (last["sent"] - steady["sent"]) / count / 2e6,
        "peak_mb": last["peak_mb"],
        "fit_seconds": first["time"] - fit["time"],
        "fit_cpu_seconds": first["cpu"] - fit["cpu"],
        "start_seconds": first["time"] - trial.started,
    }


def compare(title, key, names, workload, steps, **variables):
    """The contestants take turns, since the machine's speed drifts."""
    rounds = [[measure(name, workload, steps, **variables) for name in names] for _ in range(RUNS)]
    for name, runs in zip(names, zip(*rounds, strict=True), strict=True):
        medians = {figure: statistics.median(run[figure] for run in runs) for figure in runs[0] if figure != key}
        record(f"{title}, {name}", [run[key] for run in runs], key, medians=medians)


def pace(workload):
    compare(workload, "step_ms", ("Keras", "tf_keras", "rerail", "rerail --no-heal"), workload, STEPS[workload])


def start():
    for layers in (100, 400):
        compare(f"{2 * layers} variables", "fit_seconds", ("Keras", "rerail"), "dense", 1, LAYERS=layers)


def restart():
    """Rank 0's replacement is waited for, and is ready after some 25 steps if it is an understudy."""
    for title, flags, rank, between in (
        ("1", (), 1, 6),
        ("0", (), 0, 6),
        ("0, an understudy", ("--understudy",), 0, 40),
    ):
        with contest("rerail", "resnet", 1000, *flags) as trial:
            record_recoveries(f"resnet, killed rank {title}", kills_in(trial, RUNS, between, rank=rank))


def slices():
    """A lone worker with two slices does what one of two does while it stands in."""
    names = [f"rerail --workers=1 --slices={count}" for count in (1, 2, 4)]
    for workload in ("transformer", "lstm"):
        compare(f"{workload} in slices", "cpu_ms", names, workload, STEPS[workload])


def options():
    both = "Keras", "rerail"
    compare("transformer with XLA", "step_ms", both, "transformer", STEPS["transformer"], JIT=1)
    for steps in (1, 32):
        compare(f"two layers, steps_per_execution={steps}", "step_ms", both, "dense", 9600, LAYERS=2, EXECUTION=steps)


def links():
    names = "rerail --no-heal", "rerail --no-heal --per-replica"
    for delay in (0.2, 1):
        compare(f"resnet, {delay} ms on the links", "step_ms", names, "resnet", STEPS["resnet"], DELAY_MS=delay)


if __name__ == "__main__":
    parts = {workload: functools.partial(pace, workload) for workload in STEPS} | {
        benchmark.__name__: benchmark for benchmark in (start, restart, slices, options, links)
    }
    with tempfile.TemporaryDirectory() as os.environ["FILES"]:
        subprocess.run([sys.executable, "-c", "import models; models.write_files()"], cwd=CONTESTANTS, check=True)
        for part in sys.argv[1:] or parts:
            parts[part]()
