"""On one machine: `steady`, `kills`, `ray`, `frozen`, `goodput`, `growth` and `soak`."""

import contextlib
import functools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.trials import CONTESTANTS, DATA, PEERS, TRIALS, Trial, record, record_recoveries
from tests.launching import RERAIL, free_port, wait_for

KILLS = {
    "a trainer": ((), {}, 1),
    "rank 0": ((), {}, 0),
    "rank 0, with an understudy": (("--understudy",), {}, 0),
    "a trainer with its own shard": ((), {"SHARDS": 1}, 1),
    "a trainer, without healing": (("--no-heal",), {}, 1),
}
"""For each: the flags, the variables and the victim."""


@contextlib.contextmanager
def running(commands, **variables):
    """`commands` gives, for the trial's folder, each process's command and its own variables."""
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder))
        common = os.environ | {"OUT": folder, "DATA": DATA, "TF_NUM_INTRAOP_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
        common |= {name: str(value) for name, value in variables.items()}
        with open(f"{folder}/output", "w") as output:
            trial.processes = [
                psutil.Popen(list(map(str, command)), env=common | own, stdout=output, stderr=subprocess.STDOUT)
                for command, own in commands(folder)
            ]
        try:
            yield trial
        except BaseException:
            print(Path(folder, "output").read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            family = [
                member
                for process in trial.processes
                if process.poll() is None
                for member in (process, *process.children(True))
            ]
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            for process in trial.processes:
                process.wait()


def with_rerail(*flags, workers=2, **variables):
    options = [*flags, "--workers", workers, "--metrics-port", free_port()]
    script = CONTESTANTS / "with_rerail.py"
    return running(lambda folder: [([RERAIL, "run", *options, "--dir", f"{folder}/run", script], {})], **variables)


def bare(**variables):
    variables["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # as in rerail, so that only the loops differ
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}) for rank in range(2)]
    return running(
        lambda _: [([sys.executable, CONTESTANTS / "bare.py"], {"TF_CONFIG": config}) for config in configs],
        **variables,
    )


def kill(trial, how=signal.SIGKILL, rank=1):
    pid = trial.logs[rank]()[-1].pid
    return trial.recover(lambda: os.kill(pid, how), rank)


def kills_in(trial, count=TRIALS, between=120, how=signal.SIGKILL, rank=1):
    recoveries = []
    for _ in range(count):
        trial.train(between)
        recoveries.append(kill(trial, how, rank))
    return recoveries


@functools.cache
def reference(steps, **options):
    with with_rerail(STEPS=steps, **options) as trial:
        return trial.digest()


def steady():
    """Three times the trials, since the difference sought is smaller than the machine's drift."""
    rates = {"rerail": [], "bare loop": []}
    for _ in range(3 * TRIALS):
        for name, contestant in zip(rates, (with_rerail, bare), strict=True):
            with contestant(STEPS=900) as trial:
                trial.train(550)
                rates[name].append(trial.rate())
    for name, values in rates.items():
        record(f"steady, {name}", values, "steps/s")
    record(
        "steady, rerail over the bare loop's next run", [a / b for a, b in zip(*rates.values(), strict=True)], "ratio"
    )


def kills():
    for name, (flags, variables, rank) in KILLS.items():
        wanted = reference(2400, **variables)
        with with_rerail(*flags, STEPS=2400, **variables) as trial:
            recoveries = kills_in(trial, between=280 if "--understudy" in flags else 100, rank=rank)
            trial.train(100)
            sizes = footprint(trial.processes[0])["trainer"]
            record_recoveries(f"killed: {name}", recoveries, identical=trial.digest() == wanted, **sizes)


def ray():
    with running(lambda _: [([PEERS / "bin/python", CONTESTANTS / "ray_train.py"], {})], STEPS=2000) as trial:
        trial.train(250)
        record("steady, Ray Train", [trial.rate()], "steps/s")
        record_recoveries("trainer killed, Ray Train", kills_in(trial))


def frozen():
    with with_rerail(STEPS=30000) as trial:
        record_recoveries("trainer frozen, rerail", kills_in(trial, how=signal.SIGSTOP))


def goodput():
    """The new steps of five minutes, over what the pace of the five seconds before each kill would have made."""
    draws = random.Random(0)
    with with_rerail(workers=3, STEPS=30000) as trial:
        trial.train(300)
        first, calm, victims = trial.steps()[-1], [], [draws.randrange(3) for _ in range(20)]
        for number, rank in enumerate(victims):
            time.sleep(max(0, first.time + 15 * number + 7.5 - time.time()))
            calm.append([step.time for step in trial.steps()[-1000:] if step.time > time.time() - 5])
            kill(trial, rank=rank)
        time.sleep(first.time + 300 - time.time())
        last = trial.steps()[-1]
    pace = sum(len(times) - 1 for times in calm) / sum(times[-1] - times[0] for times in calm)
    share = (last.step - first.step) / pace / (last.time - first.time)
    record("goodput, a kill of one of three every 15 s", [share], "share", of_rank_0=victims.count(0))


def growth():
    for name, options in (
        ("4 workers", {"workers": 4}),
        ("8 workers", {"workers": 8}),
        ("ten times the model", {"WIDTH": 640}),
    ):
        with with_rerail("--no-heal", STEPS=900, **options) as trial:
            record_recoveries(f"trainer killed, {name}", kills_in(trial, between=40))


def footprint(command):
    agents = command.children()
    standbys = [child for agent in agents for child in agent.children()]
    groups = {
        "command": [command],
        "agent": agents,
        "standby": standbys,
        "trainer": [c for standby in standbys for c in standby.children()],
    }
    return {
        name: {
            "processes": len(group),
            "rss_mb": max(process.memory_info().rss for process in group) >> 20,
            "all_own_mb": sum(process.memory_full_info().uss for process in group) >> 20,
            "own_mb": max(process.memory_full_info().uss for process in group) >> 20,
            "threads": max(process.num_threads() for process in group),
            "files": max(process.num_fds() for process in group),
        }
        for name, group in groups.items()
    }


def soak():
    """Each session commits a checkpoint before its kill, or the job would rightly give up."""
    options = ["--no-heal", "--checkpoint-every=3steps", "--backoff-limit=1000", CONTESTANTS / "with_rerail.py"]
    with running(lambda folder: [([RERAIL, "run", "--dir", f"{folder}/run", *options], {})], STEPS=2500) as trial:
        recoveries, footprints = [], {}
        for count in (10, 190):
            recoveries += kills_in(trial, count, between=8)
            trial.train(20)
            footprints[f"after {len(recoveries)}"] = footprint(trial.processes[0])
        digest = trial.digest()
        wait_for(lambda: trial.processes[0].poll() == 0, "success")
    seconds = [recovery["pause"] for recovery in recoveries]
    record(
        "200 kills",
        [statistics.median(seconds)],
        "s",
        slowest=max(seconds),
        identical=digest == reference(2500),
        **footprints,
    )


if __name__ == "__main__":
    {benchmark.__name__: benchmark for benchmark in (steady, kills, ray, frozen, goodput, growth, soak)}[sys.argv[1]]()
