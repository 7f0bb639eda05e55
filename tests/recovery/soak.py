"""Seeded faults from outside, at any moment of scripts/healed.py. The benchmarks run this at length."""

import contextlib
import json
import random
import signal
import time
from dataclasses import dataclass, field

import h5py
import psutil

from rerail.protocol import Settings
from rerail_cli.watcher import Watcher
from rerail_controller.spec import Controls
from tests.launching import SCRIPTS, read_lines
from tests.recoveries import assert_progress_kept

KINDS = ["kill"] * 6 + ["rank 0", "several", "during a healing"] * 3 + ["freeze"]


def outcome(folder):
    """All that the script has left: each rank's results, the CSV logs, and the best weights."""
    found = {log.name: read_lines(log)[-1]["results"] for log in folder.glob("files/end-*.jsonl")}
    found |= {table.name: table.read_text() for table in folder.glob("files/*.csv")}
    for path in folder.glob("files/*.h5"):
        with h5py.File(path) as file:
            names = []
            file.visit(names.append)
            found[path.name] = [
                file[name][()].tobytes().hex() for name in names if isinstance(file[name], h5py.Dataset)
            ]
    return {name: json.dumps(value) for name, value in found.items()}


@dataclass
class Striker:
    """It spares the last rank, whose memory and threads it notes after each healing."""

    marks: list[int]
    draws: random.Random
    struck: list[str] = field(default_factory=list)
    sessions: dict = field(default_factory=dict)
    survivor: list[tuple[int, int, int, int]] = field(default_factory=list)
    """Its process id, stage, bytes and threads."""
    _session: str | None = None
    _again: float | None = None

    def __call__(self, job):
        agents, status = job.agents(), job.status
        self.sessions |= {session.id: session for session in status.sessions}
        if len(agents) < max(2, len(status.present)) or status.session == self._session:
            return
        *others, spared = sorted(agents)
        if self._again is not None:
            if time.monotonic() >= self._again:
                self._again = None
                self._send(agents, [self.draws.choice(others)], signal.SIGKILL, status.session)
        elif status.phase == "Running" and self.marks and agents[0].progress.step >= self.marks[0]:
            del self.marks[0]
            self._note(agents[spared])
            kind = self.draws.choice(KINDS)
            count = self.draws.randint(min(2, len(others)), len(others)) if kind == "several" else 1
            ranks = [0] if kind == "rank 0" else self.draws.sample(others, count)
            self._send(agents, ranks, signal.SIGSTOP if kind == "freeze" else signal.SIGKILL, status.session)
            if self._session == status.session:  # or those trainers had finished
                self.struck.append(kind)
            if kind == "during a healing":
                self._again = time.monotonic() + self.draws.uniform(0, 1.5)

    def _send(self, agents, ranks, number, session):
        for rank in ranks:
            with contextlib.suppress(psutil.Error):
                if agents[rank].pid and not (agents[rank].exit and agents[rank].exit.kind != "peer"):
                    psutil.Process(agents[rank].pid).send_signal(number)
                    self._session = session

    def _note(self, agent):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(agent.pid)
            self.survivor.append((agent.pid, agent.progress.stage, process.memory_info().rss, process.num_threads()))


def train(folder, workers, *arguments, on_turn=lambda _: None, goes_back=False, **settings):
    """Returns the last status, and the events."""
    folder.mkdir(exist_ok=True)
    script, words = str(SCRIPTS / "healed.py"), tuple(map(str, arguments))
    settings = Settings(**{"directory": str(folder), "script": script, "args": words, "seed": 0, **settings})
    watcher = Watcher("healed", quiet=True, on_turn=on_turn)
    status = watcher.run("healed", Controls(workers=workers, backoff_limit=20), settings)
    if not goes_back:
        assert_progress_kept(folder)
    return status, watcher.events


def strike(folder, workers, stages, epochs, *, steps, faults, seed):
    """A run of so many `steps`, with checkpoints so close that many faults fall into one."""
    draws = random.Random(seed)
    striker = Striker(sorted(draws.sample(range(2, steps * 9 // 10), faults)), draws)
    early = striker.marks[0] <= 2 * 7  # so there may be no checkpoint yet
    status, _ = train(folder, workers, stages, epochs, on_turn=striker, goes_back=early, every="7steps")
    return status, striker
