"""`rerail run`."""

import contextlib
import os
import shlex
import sys
from typing import Annotated

import typer

from rerail.errors import RerailError
from rerail.protocol import Console, Retention
from rerail.rundir.directory import RunDirectory
from rerail_cli import gpus, local_metrics, streams
from rerail_cli.frameworks import require_tensorflow
from rerail_cli.output import fail, say
from rerail_cli.scripts import (
    Command,
    Deterministic,
    Every,
    Exchange,
    Heal,
    Keep,
    KeepBest,
    KeepEvery,
    KeepHistory,
    OpenPort,
    PerReplica,
    Script,
    Seed,
    Slices,
    TakeOver,
    Understudy,
    Workers,
    best_metric,
)
from rerail_cli.watcher import Watcher
from rerail_controller.spec import Controls

INTERRUPTED = 130


@streams.never_in_the_way()
def run(
    command: Command = None,
    workers: Workers = 2,
    location: Annotated[
        str | None,
        typer.Option(
            "--dir", metavar="DIR", help="The run directory, or an s3:// or gs:// URL.", show_default="runs/SCRIPT"
        ),
    ] = None,
    every: Every = "auto",
    keep: Keep = 3,
    keep_every: KeepEvery = None,
    keep_history: KeepHistory = 0,
    keep_best: KeepBest = None,
    seed: Seed = None,
    slices: Slices = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Start from nothing, and leave the old checkpoints.")] = False,
    spares: Annotated[int, typer.Option(min=0, max=64, help="Warm workers without a rank.")] = 0,
    backoff_limit: Annotated[int, typer.Option(min=1, max=1000, help="Give up after so many failures in a row.")] = 5,
    hang_timeout: Annotated[
        int | None, typer.Option(min=1, metavar="SECONDS", help="How long one step may take.")
    ] = None,
    deterministic: Deterministic = None,
    standby: Annotated[bool, typer.Option(help="Import TensorFlow once, not in each session.")] = True,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve Prometheus metrics on loopback.")
    ] = None,
    heal: Heal = True,
    understudy: Understudy = False,
    take_over: TakeOver = None,
    per_replica: PerReplica = False,
    exchange: Exchange = "tcp",
    open_port: OpenPort = False,
) -> None:
    """Train with several workers on this machine. A directory that holds a run is resumed."""
    script = Script.parse(command)
    require_tensorflow()
    gpus.require_what_nccl_needs(exchange, workers, open_port=open_port)
    metric, mode = best_metric(keep_best)
    retention = Retention(keep=keep, every_steps=keep_every, history=keep_history, best=metric, best_mode=mode)
    controls = Controls(workers=workers, spares=spares, backoff_limit=backoff_limit, hang_timeout_seconds=hang_timeout)

    with contextlib.ExitStack() as stack:
        try:
            directory = RunDirectory.at(location or f"runs/{script.name}")
            directory.prepare()
            stack.enter_context(directory.exclusively())
        except RerailError as error:
            fail(str(error))
        if fresh and directory.newest_number():
            directory.branch(None)
        elif latest := directory.latest():
            say(f"resuming {directory} from step {latest.step}; --fresh would start again")
        settings = script.settings(
            str(directory),
            workers,
            every=every,
            retention=retention,
            seed=seed,
            slices=slices,
            deterministic=deterministic,
            standby=standby,
            heal=heal,
            understudy=understudy,
            take_over=take_over,
            per_replica=per_replica,
            exchange=exchange,
            console=Console(descriptor=os.dup(0), pid=os.getpid()) if workers == 1 and sys.stdin else None,
        )
        if settings.devices:
            say(gpus.describe(settings, workers))
        watcher = Watcher(script.name, on_turn=stack.enter_context(local_metrics.serving(metrics_port)))
        status = watcher.run(script.name, controls, settings)

    if status.phase == "Succeeded":
        model = status.export_problem or f"the model is in {directory}/export"
        ending = f"finished at step {status.step} after {status.restarts} restarts; {model}"
        say(ending, "yellow" if status.export_problem else "green")
    elif status.phase == "Failed":
        fail(status.message)
    else:
        saved = f"at the checkpoint of step {status.checkpoint.step}" if status.checkpoint else "with no new checkpoint"
        again = shlex.join(["rerail", *(word for word in sys.argv[1:] if word != "--fresh")])
        say(f"stopped {saved}; go on with: {again}", None)
        raise typer.Exit(INTERRUPTED)
