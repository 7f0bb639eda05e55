"""Summing 100 MB of gradients in a traced step, beside Gloo's all-reduce of the same bytes."""

import json
import sys

from benchmarks.local import running
from benchmarks.trials import CONTESTANTS, TRIALS, record
from rerail.agent.ports import Ports
from tests.launching import ROOT

PYTHONS = {"rerail": sys.executable, "gloo": ROOT / ".venv/gloo/bin/python"}


def measure(name, workers):
    held = [Ports() for _ in range(workers)]
    peers = [f"127.0.0.1:{ports.offered}" for ports in held]
    commands = [([PYTHONS[name], CONTESTANTS / "all_reduce.py", name, rank, *peers], {}) for rank in range(workers)]
    with running(lambda _: commands, GLIBC_TUNABLES="glibc.malloc.hugetlb=1", GLOO_SOCKET_IFNAME="lo") as trial:
        return json.loads(trial.written("result"))


if __name__ == "__main__":
    for workers in (2, 4):
        rounds = [[measure(name, workers) for name in PYTHONS] for _ in range(TRIALS)]
        for name, runs in zip(PYTHONS, zip(*rounds, strict=True), strict=True):
            record(
                f"100 MB on {workers} workers, {name}", [run[0] for run in runs], "ms", cpu_ms=[run[1] for run in runs]
            )
