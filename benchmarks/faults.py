"""Usage: faults [WORKERS...]. FAULTS seeded faults of every kind, a hundred to a run, against an undisturbed run."""

import collections
import itertools
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.trials import record
from tests.recovery import soak

STAGES, FAULTS, IN_A_RUN = "rows,turns,sequence,shards", int(os.environ.get("FAULTS", 1000)), 100


def measure(workers, folder):
    epochs = min(FAULTS, IN_A_RUN) // 2
    calm, _ = soak.train(folder / "calm", workers, STAGES, epochs, heal=False)
    struck, sessions, lives, identical = collections.Counter(), [], [], []
    for seed, done in enumerate(range(0, FAULTS, IN_A_RUN)):
        faults, run = min(IN_A_RUN, FAULTS - done), folder / str(seed)
        status, striker = soak.strike(run, workers, STAGES, epochs, steps=calm.step, faults=faults, seed=seed)
        identical.append(status.phase == "Succeeded" and soak.outcome(run) == soak.outcome(folder / "calm"))
        struck.update(striker.struck)
        sessions += list(striker.sessions.values())[1:]
        lives += [
            [sample[2:] for sample in life]
            for _, life in itertools.groupby(striker.survivor, lambda sample: sample[:2])
        ]
    longest = max(lives, key=len)
    record(
        f"mixed faults, {workers} workers",
        [session.recovery_seconds for session in sessions if session.recovery_seconds],
        "s",
        identical=all(identical),
        struck=struck,
        healings=sum(bool(session.survivors) and session.resumed_step is not None for session in sessions),
        restarts=collections.Counter(session.not_healed for session in sessions if session.not_healed),
        survivor={
            "healings": len(longest),
            "mb_and_threads": [(size >> 20, n) for size, n in (longest[1], longest[-1])],
        },
    )
    return all(identical)


if __name__ == "__main__":
    for workers in map(int, sys.argv[1:] or (3, 12)):
        with tempfile.TemporaryDirectory() as folder:
            if not measure(workers, Path(folder)):
                sys.exit(f"a run of {workers} workers failed, or ended with other bits")
