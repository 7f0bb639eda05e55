"""The arguments that name a script and how to run it, as `run`, `drill` and `check` share them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from rerail import refusals
from rerail.protocol import EVERY_PATTERN, Settings
from rerail_cli import gpus
from rerail_cli.output import WRONG_CALL, fail

NOTHING_TRAINED = "the script trains nothing through rerail.fit, rerail.batches or a model.fit that is taken over"


def _every(value: str) -> str:
    if not re.fullmatch(EVERY_PATTERN, value):
        raise typer.BadParameter(
            f"{value!r} is not `auto`, a count like `200steps`, or a time like `30s`, `5m` or `1h`"
        )
    return value


Command = Annotated[list[str] | None, typer.Argument(metavar="SCRIPT|-m MODULE [ARG]...", show_default=False)]
Workers = Annotated[int, typer.Option(min=1, max=1024, help="How many workers train together.")]
Seed = Annotated[
    int | None,
    typer.Option(min=0, max=2**31 - 1, help="Set before the script's first line. By default a new run draws one."),
]
TrialSeed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Set before the script's first line, in each run.")]
Deterministic = Annotated[
    bool | None,
    typer.Option(
        "--deterministic/--no-deterministic",
        show_default=False,
        help="Refuse ops with no deterministic form, or give up exactness. By default only a step with one does.",
    ),
]
Heal = Annotated[
    bool,
    typer.Option(
        help="After a loss, keep the other workers running. Or else restart all from a checkpoint.",
    ),
]
Understudy = Annotated[
    bool, typer.Option("--understudy", help="Run the script ahead in one waiting trainer, for faster recoveries.")
]
TakeOver = Annotated[
    bool | None,
    typer.Option(
        "--take-over/--no-take-over",
        show_default=False,
        help="Whether model.fit trains on all workers. By default it does unless the script calls rerail's fit, "
        "evaluate or batches. "
        "A run directory keeps the meaning that it began with.",
    ),
]
PerReplica = Annotated[
    bool,
    typer.Option(
        help="Run the step on each worker's rows, with BatchNorm local to them. Faster, but not one process's result."
    ),
]
Slices = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="Cut each batch into so many parts. Up to so many workers give the same bits."),
]
Exchange = Annotated[
    Literal["tcp", "nccl"],
    typer.Option(help="How large tensors are summed. nccl needs a GPU for each worker, and is not exact."),
]
OpenPort = Annotated[
    bool,
    typer.Option(
        "--open-port",
        help="Allow TensorFlow's server, which NCCL needs. It listens on every interface, and whoever reaches it can "
        "run code.",
    ),
]
Every = Annotated[
    str,
    typer.Option("--checkpoint-every", callback=_every, metavar="auto|200steps|30s", help="How often to checkpoint."),
]
Keep = Annotated[int, typer.Option(min=2, help="How many of the latest checkpoints to keep.")]
KeepEvery = Annotated[int | None, typer.Option(min=1, metavar="STEPS", help="Also keep one in so many steps.")]
KeepHistory = Annotated[
    int, typer.Option(min=0, max=1000, metavar="COUNT", help="Also keep so many older ones, thinned with age.")
]
KeepBest = Annotated[
    str | None, typer.Option(metavar="METRIC[:max]", help="Also keep the one with the lowest, or highest, metric.")
]


def best_metric(keep_best: str | None) -> tuple[str | None, Literal["min", "max"]]:
    metric, _, mode = (keep_best or "").partition(":")
    if mode not in ("", "min", "max"):
        fail(f"--keep-best takes METRIC, METRIC:min or METRIC:max, not {keep_best}", WRONG_CALL)
    return metric or None, "max" if mode == "max" else "min"


class ScriptCommand(TyperCommand):
    """Everything from the script's name or `-m` on belongs to the script, as with `python`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {name for option in self.params if not getattr(option, "is_flag", True) for name in option.opts}
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] not in ("-m", "--"):
            index += 2 if args[index] in valued else 1
        if index < len(args) and args[index] != "--":
            args = [*args[:index], "--", *args[index:]]
        return super().parse_args(ctx, args)


@dataclass(frozen=True)
class Script:
    """What to run: a file or a module, with its arguments."""

    path: str | None
    module: str | None
    args: tuple[str, ...]

    @classmethod
    def parse(cls, command: list[str] | None) -> "Script":
        if not command or command == ["-m"]:
            fail("name a script, or a module after -m", WRONG_CALL)
        if garbled := [word for word in command if re.search("[\ud800-\udfff]", word)]:
            fail(f"{garbled[0]!r} is not UTF-8, which a script's name and arguments must be", WRONG_CALL)
        if command[0] == "-m":
            return cls(None, command[1], tuple(command[2:]))
        if refusal := refusals.notebook(command[0]):
            fail(refusal, WRONG_CALL)
        if not os.path.isfile(command[0]):
            problem = "is a folder" if os.path.isdir(command[0]) else "does not exist"
            fail(f"script {command[0]} {problem}", WRONG_CALL)
        return cls(command[0], None, tuple(command[1:]))

    @property
    def name(self) -> str:
        return self.module or Path(self.path or "").stem

    def settings(self, directory: str, workers: int, **more: Any) -> Settings:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if (slices := more.get("slices") or workers) < workers:
            fail(f"--slices must be at least --workers, {workers}", WRONG_CALL)
        threads = max(1, cores // slices)  # the bits depend on it
        more = {"devices": gpus.available(), **more}
        return Settings(
            directory=directory, script=self.path, module=self.module, args=self.args, threads=threads, **more
        )
