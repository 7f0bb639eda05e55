"""`rerail drill`: an undisturbed run and a killed one, compared bit for bit."""

import contextlib
import dataclasses
import math
import os
import random
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from rerail.rundir.directory import RunDirectory
from rerail_cli import gpus, left_files
from rerail_cli.cluster import live_job
from rerail_cli.cluster.connection import Context, Kubeconfig, Namespace, on_cluster
from rerail_cli.frameworks import importing_tensorflow, require_tensorflow
from rerail_cli.leftovers import Leftovers
from rerail_cli.output import FAILED, WRONG_CALL, Json, fail, out, print_json, print_table, say
from rerail_cli.run import INTERRUPTED
from rerail_cli.scripts import (
    NOTHING_TRAINED,
    Command,
    Deterministic,
    Exchange,
    Heal,
    OpenPort,
    PerReplica,
    Script,
    Slices,
    TakeOver,
    TrialSeed,
    Understudy,
    Workers,
)
from rerail_cli.watcher import Watcher
from rerail_controller.local import LocalJob
from rerail_controller.spec import Controls
from rerail_controller.status import Status

_CHECKPOINTS_BETWEEN_KILLS, _MOST_NAMED = 3, 5


@dataclass
class Kill:
    """One kill of a drill, and how the run came back from it."""

    rank: int
    step: int
    checkpoint: int
    """The last commit when the kill was sent."""
    resumed: int | None = None
    seconds: float | None = None
    healed: bool = False
    not_healed: str | None = None
    """Why every rank started again from a checkpoint."""
    way: str | None = None
    """Standing in, waiting or restart."""
    waited_because: str | None = None


class Killer:
    """Kills a trainer each time that the run passes a mark, once that session has a checkpoint to come back to."""

    def __init__(self, marks: list[int], seed: int) -> None:
        self._marks, self._ranks = marks, random.Random(seed)
        self._session: str | None = None
        self._time = 0.0
        self.kills: list[Kill] = []

    def __call__(self, job: LocalJob) -> None:
        agents = job.agents()
        if job.status.session == self._session or len(agents) < len(job.status.present) or not agents:
            return
        lead, session = agents[0], job.status.sessions[-1]
        if self.kills and session.way and not session.joins:  # a healing may yet end in a restart
            self.kills[-1].healed, self.kills[-1].not_healed = bool(session.survivors), session.not_healed
            self.kills[-1].way, self.kills[-1].waited_because = session.way, session.waited_because
        if self.kills and self.kills[-1].seconds is None and lead.progress.resumed_step is not None:
            self.kills[-1].resumed = lead.progress.resumed_step
            if lead.progress.steps_done:
                self.kills[-1].seconds = round(time.monotonic() - self._time, 2)
        due = len(self.kills) < len(self._marks) and lead.progress.step >= self._marks[len(self.kills)]
        if job.job.understudy and not job.status.no_room_for_understudies:  # or the drill might never try it
            failed = bool(job.status.understudies and job.status.understudies.failed)
            due &= failed or any(
                pod.agent and pod.agent.understudy and pod.agent.understudy.ready for pod in job.pods()
            )
        if (
            due
            and lead.commit
            and lead.progress.activity != "script"
            and not any(agent.exit for agent in agents.values())
        ):
            first = self.kills[-1].rank + 1 if self.kills else self._ranks.randrange(len(agents))
            rank = min(agents, key=lambda candidate: (candidate < first, candidate))
            if pid := agents[rank].pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                self._session, self._time = job.status.session, time.monotonic()
                self.kills.append(Kill(rank, lead.progress.step, lead.commit.step))


def train(
    script: Script,
    location: str,
    title: str,
    controls: Controls,
    killer: Killer | None = None,
    view: Path | None = None,
    **settings: Any,
) -> Status:
    watcher = Watcher(title, quiet=True, on_turn=killer or (lambda _: None))
    status = watcher.run(script.name, controls, script.settings(location, controls.workers, **settings), view)
    if watcher.interrupted:
        raise typer.Exit(INTERRUPTED)
    if status.phase != "Succeeded":
        detail = status.last_failure.message if status.last_failure else ""
        fail(f"the {title} run failed: {detail if len(detail) > len(status.message) else status.message}")
    return status


def _left_files(run_directory: Path, made: list[Path], home: Path) -> left_files.Files:
    inside = [(path, home) for path in made if path.is_relative_to(home)]
    return left_files.describe([(run_directory / "files", run_directory), *inside])


def marks_for(steps: int, kills: int) -> tuple[list[int], str]:
    """Where to kill, and a checkpoint interval that puts several between two kills and none at them."""
    gap = steps // (kills + 1)
    return [gap * number for number in range(1, kills + 1)], f"{max(1, gap // _CHECKPOINTS_BETWEEN_KILLS + 1)}steps"


def problems_with(kills: list[Kill], wanted: int, steps: float) -> list[str]:
    problems = []
    if len(landed := [kill for kill in kills if kill.seconds is not None and 0 < kill.step < steps]) < wanted:
        problems.append(f"only {len(landed)} of {wanted} kills landed mid-run: train for longer, or ask for fewer")
    for kill in kills:
        if kill.resumed is not None and kill.resumed < kill.checkpoint:
            problems.append(
                f"a session resumed from step {kill.resumed}, before the checkpoint of step {kill.checkpoint}"
            )
    return problems


def _print_kills(kills: list[Kill]) -> None:
    print_table(
        ["killed", "at step", "last checkpoint", "resumed from", "training again after", "mended by"],
        [
            (
                f"rank {kill.rank}",
                kill.step,
                kill.checkpoint,
                kill.resumed,
                kill.seconds and f"{kill.seconds} s",
                kill.way,
            )
            for kill in kills
        ],
    )
    for reason in dict.fromkeys(filter(None, (kill.not_healed for kill in kills))):
        out.print(f"A restart was needed because {reason}", markup=False)
    for reason in dict.fromkeys(filter(None, (kill.waited_because for kill in kills))):
        out.print(f"The others waited because {reason}", markup=False)


def _judge_live(kills: list[Kill], wanted: int, as_json: bool) -> None:
    problems = problems_with(kills, wanted, math.inf)
    if as_json:
        print_json({"passed": not problems, "kills": list(map(dataclasses.asdict, kills)), "problems": problems})
    else:
        _print_kills(kills)
    if problems:
        fail("; ".join(problems))


def drill(
    command: Command = None,
    workers: Workers = 2,
    kills: Annotated[int, typer.Option(min=1, max=1000, help="How many times to kill a worker.")] = 3,
    seed: TrialSeed = 0,
    slices: Slices = None,
    deterministic: Deterministic = None,
    heal: Heal = True,
    understudy: Understudy = False,
    take_over: TakeOver = None,
    per_replica: PerReplica = False,
    exchange: Exchange = "tcp",
    open_port: OpenPort = False,
    job: Annotated[str | None, typer.Option(help="Kill this live job's pods instead, and time each recovery.")] = None,
    as_json: Json = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Train twice, the second time under SIGKILLs, and check that the two end with the same bits and files."""
    if job:
        if command:
            fail("name either a script or a --job", WRONG_CALL)
        made = on_cluster(lambda cluster: live_job.kill_pods(cluster, job, kills), namespace, context, kubeconfig)
        _judge_live([Kill(**kill) for kill in made], kills, as_json)
        return
    script = Script.parse(command)
    require_tensorflow()
    gpus.require_what_nccl_needs(exchange, workers, open_port=open_port)
    controls = Controls(workers=workers)
    both: dict[str, Any] = {"seed": seed, "take_over": take_over, "exchange": exchange, "heal": heal}
    both |= {"per_replica": per_replica, "slices": slices, "deterministic": deterministic}
    with tempfile.TemporaryDirectory(prefix="rerail-drill-") as folder:
        say(f"1/2: training undisturbed with {workers} workers")
        leftovers = Leftovers(ignored=Path(folder))
        calm = train(script, f"{folder}/undisturbed", "undisturbed", controls, **both)
        if not calm.step:
            fail(f"{NOTHING_TRAINED}, so there is nothing to compare")
        left = [_left_files(Path(folder, "undisturbed"), leftovers.find()[0], Path.cwd())]
        view = leftovers.hide(Path(folder, "view"))
        say(f"2/2: training again, with {kills} kills on the way")
        marks, every = marks_for(calm.step, kills)
        killer = Killer(marks, seed)
        rough = train(
            script, f"{folder}/killed", "killed", controls, killer, view, every=every, understudy=understudy, **both
        )

        left.append(_left_files(Path(folder, "killed"), [view] if view else leftovers.find()[0], view or Path.cwd()))

        with importing_tensorflow():
            from rerail.inspection import final_state

        runs = [final_state.read(RunDirectory.at(f"{folder}/{name}")) for name in ("undisturbed", "killed")]
    differences = final_state.differences(*runs)
    problems = problems_with(killer.kills, kills, calm.step)
    if rough.step != calm.step:
        problems.append(
            f"the second run made {rough.step} steps, not {calm.step}: does the script skip work whose files it finds? "
            "The first run's are hidden only in the working directory, and only from relative paths"
        )
    if differences:
        problems.append(
            f"{len(differences)} of {len(runs[0])} values differ, first {differences[0]}; try `rerail check`"
        )

    problems += [f"the files differ: {difference}" for difference in left_files.differences(*left)[:_MOST_NAMED]]

    digests = [final_state.digest(run) for run in runs]
    if as_json:
        result = {"passed": not problems, "identical": not differences, "steps": calm.step, "digests": digests}
        print_json(result | {"kills": list(map(dataclasses.asdict, killer.kills)), "problems": problems})
    else:
        _print_kills(killer.kills)
        out.print()
        rows = zip(("undisturbed", "killed"), (calm, rough), digests, strict=True)
        print_table(
            ["run", "steps", "restarts", "loss", "sha256"],
            [(n, status.step, status.restarts, status.loss, d) for n, status, d in rows],
        )
        out.print()
        for problem in problems:
            out.print(f"FAILED: {problem}", style="red")
        if not problems:
            out.print(
                f"bit-identical: all {len(runs[0])} values of the model, optimizer, seeds and History", style="green"
            )
            if count := sum(map(len, left[0].values())):
                out.print(f"both runs left the same {count} files, apart from their numbers", style="green")
    if problems:
        raise typer.Exit(FAILED)
