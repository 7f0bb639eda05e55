"""What the benchmarks share: a trial's step log, and the results."""

import itertools
import json
import os
import statistics
import time
from collections import namedtuple
from pathlib import Path

from tests.launching import ROOT, wait_for

CONTESTANTS = ROOT / "benchmarks/contestants"
DATA = "/usr/share/datasets/fashion-mnist"
PEERS = ROOT / ".venv/peers"
TRIALS = int(os.environ.get("TRIALS", 5))
RESULTS = Path(os.environ.get("RESULTS", ROOT / "build/benchmarks.jsonl"))

Line = namedtuple("Line", "time step pid birth")


def record(measure, values, unit, **more):
    line = {"measure": measure, "median": statistics.median(values), "unit": unit, "values": values, **more}
    line = json.loads(json.dumps(line), parse_float=lambda digits: float(f"{float(digits):.4g}"))
    print(json.dumps(line), flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    with RESULTS.open("a") as file:
        print(json.dumps(line), file=file)


class Log:
    """Reads only what is new, so that watching takes little from the two cores."""

    def __init__(self, path):
        self._path, self._offset, self._lines = path, 0, []

    def __call__(self):
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                for line in file.read().split(b"\n")[:-1]:
                    self._offset += len(line) + 1
                    when, step, pid, birth = line.decode().split()
                    self._lines.append(Line(float(when), int(step), int(pid), birth))
        return self._lines


class Trial:
    def __init__(self, out):
        self.out, self.started = out, time.time()
        out.mkdir(parents=True, exist_ok=True)
        out.chmod(0o777)
        self.logs = [Log(out / f"steps{rank}") for rank in range(3)]
        self.steps = self.logs[0]

    def train(self, steps):
        """Waits until the newest processes have made this many."""

        def enough():
            lasts = [lines[-steps:] for lines in (log() or self.steps() for log in self.logs)]
            return all(len(last) == steps and last[0].birth == last[-1].birth for last in lasts)

        wait_for(enough, f"{steps} steps", 300)

    def start_seconds(self):
        self.train(1)
        return self.steps()[0].time - self.started

    def rate(self):
        steady = self.steps()[50:]
        return (len(steady) - 1) / (steady[-1].time - steady[0].time)

    def recover(self, fault, rank=1):
        """The pause is another rank's longest between two steps, until it has made one with the newcomer."""
        victim, witness = self.logs[rank], self.logs[0 if rank else 1]
        count, known, birth = len(witness()), len(victim()), victim()[-1].birth
        faulted = time.time()
        fault()
        wait_for(lambda: victim()[-1].birth != birth, "a recovery", 300)
        new = next(step for step in victim()[known:] if step.birth != birth)
        wait_for(lambda: witness()[-1].time > new.time, "another rank's next step", 300)
        pairs = list(itertools.pairwise(witness()[count - 1 :]))
        return {
            "pause": max(after.time - before.time for before, after in pairs),
            "until_joined": new.time - faulted,
            "redone": sum(before.step + 1 - after.step for before, after in pairs),
        }

    def digest(self):
        return self.written("digest").split()[-1]

    def written(self, name):
        path = self.out / name
        return wait_for(lambda: path.exists() and path.read_text(), "the end", 900)


def record_recoveries(measure, recoveries, **more):
    others = {
        name: statistics.median(recovery[name] for recovery in recoveries) for name in recoveries[0] if name != "pause"
    }
    record(
        measure,
        [recovery["pause"] for recovery in recoveries],
        "s",
        medians=others,
        most_redone=max(recovery["redone"] for recovery in recoveries),
        **more,
    )
