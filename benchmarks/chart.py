"""Draws docs/kill.png: the steps that rank 0 makes round one kill of rank 1's trainer."""

import time

import matplotlib.pyplot as plt

from benchmarks.local import kill, running, with_rerail
from benchmarks.trials import CONTESTANTS, PEERS
from tests.launching import ROOT

BEFORE, AFTER = 3, 15
RAY = [([PEERS / "bin/python", CONTESTANTS / "ray_train.py"], {})]
CONTESTS = {
    "rerail": lambda: with_rerail(STEPS=3000),
    "rerail --no-heal": lambda: with_rerail("--no-heal", STEPS=3000),
    "Ray Train": lambda: running(lambda _: RAY, STEPS=3000),
}


def round_a_kill(contest):
    """Seconds and steps, both counted from the kill."""
    with contest() as trial:
        trial.train(250)
        killed, step = time.time(), trial.steps()[-1].step
        kill(trial)
        time.sleep(max(0, killed + AFTER - time.time()))
        return [
            (entry.time - killed, entry.step - step) for entry in trial.steps() if -BEFORE < entry.time - killed < AFTER
        ]


if __name__ == "__main__":
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    for name, contest in CONTESTS.items():
        axes.step(*zip(*round_a_kill(contest), strict=True), where="post", label=name)
    axes.axvline(0, color="grey", linestyle=":")
    axes.set(xlabel="seconds since one of two workers was killed", ylabel="steps since then", xlim=(-BEFORE, AFTER))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/kill.png", dpi=120)
