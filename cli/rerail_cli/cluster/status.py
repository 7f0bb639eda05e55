"""`rerail status`."""

import asyncio
import json
from datetime import UTC, datetime
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from rerail_cli.cluster.connection import Cluster, Context, JobName, Kubeconfig, Namespace, StoredJob, on_cluster
from rerail_cli.output import FAILED, Json, duration, out, print_json, step_costs, table, wide
from rerail_controller.status import Status

_COLOURS = {"Running": "green", "Succeeded": "green", "Failed": "red", "Recovering": "yellow"}


def status(
    name: JobName,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Go on until the job ends.")] = False,
    as_json: Json = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """A job's progress, its ranks, its sessions and why each ended, and its goodput."""

    async def work(cluster: Cluster) -> None:
        job = await cluster.job(name)
        if watch:
            job = await _watch(cluster, job, as_json)
        if not as_json:
            wide().print(screen(job))
        elif not watch:
            print_json(facts(job))
        if watch and job.status.phase == "Failed":
            raise typer.Exit(FAILED)

    on_cluster(work, namespace, context, kubeconfig)


async def _watch(cluster: Cluster, job: StoredJob, as_json: bool) -> StoredJob:
    """A live screen on a terminal. Elsewhere, a line for each change."""
    live, last = Live(console=out, transient=True), ""
    if out.is_terminal and not as_json:
        live.start()
    try:
        while True:
            if live.is_started:
                live.update(screen(job))
            elif (line := json.dumps(facts(job)) if as_json else _headline(job).plain) != last:
                out.print(last := line)
            if job.settled:
                return job
            await asyncio.sleep(1)
            job = await cluster.job_again(job.owner.name)
    finally:
        live.stop()


def goodput(status: Status) -> float | None:
    active = sum(seconds for use, seconds in status.seconds.items() if use != "suspended")
    return status.seconds.get("training", 0) / active if active else None


def seconds_left(status: Status) -> float | None:
    """The time that the current stage still needs, at the pace of the sessions so far."""
    trained = [session for session in status.sessions if session.last_step and session.resumed_step is not None]
    steps = sum((session.last_step or 0) - (session.resumed_step or 0) for session in trained)
    if status.finished or not status.total_steps or not steps:
        return None
    return max(0, status.total_steps - status.step) * sum(session.training_seconds for session in trained) / steps


def facts(job: StoredJob) -> dict[str, Any]:
    derived = {
        "sessionState": job.status.session_state,
        "goodput": goodput(job.status),
        "secondsLeft": seconds_left(job.status),
        "path": job.owner.run_path,
    }
    return {"name": job.owner.name, "namespace": job.owner.namespace, **derived, **job.item.get("status", {})}


def _headline(job: StoredJob) -> Text:
    status, left = job.status, seconds_left(job.status)
    parts = [
        f"step {status.progress or 0}",
        status.loss and f"loss {status.loss}",
        left is not None and f"about {duration(left)} left",
        job.neglect or status.message,
    ]
    phase = (status.phase, f"bold {_COLOURS.get(status.phase, '')}")
    return Text.assemble(f"{job.owner.name}: ", phase, *(f", {part}" for part in parts if part))


def screen(job: StoredJob) -> RenderableType:
    status, now = job.status, datetime.now(UTC)
    parts: list[RenderableType] = [_headline(job)]
    if saved := status.checkpoint:
        parts.append(Text(f"checkpoint: step {saved.step}, {duration((now - saved.time).total_seconds())} ago"))
    parts.append(Text(f"run directory: {job.owner.run_path} in {job.owner.spec.checkpoint.place}"))
    if status.export:
        parts.append(Text(f"model: {status.export}"))
    for condition in status.conditions:
        if condition.type == "CheckpointFailing" and condition.status == "True":
            parts.append(Text(f"checkpoints are failing: {condition.message}", "red"))
    if status.not_finite and status.not_finite not in status.message:
        parts.append(Text(status.not_finite, "red"))
    if (share := goodput(status)) is not None:
        uses = ", ".join(
            f"{use} {duration(seconds)}" for use, seconds in sorted(status.seconds.items(), key=lambda pair: -pair[1])
        )
        recoveries = f"{status.restarts} restarts" + (f" ({status.healings} healed)" if status.healings else "")
        parts.append(Text(f"goodput: {share:.0%} ({uses}); {recoveries}, {status.steps_lost} steps redone"))
    if status.step_seconds:
        parts.append(Text(f"each step: {step_costs(status.step_seconds)}"))
    if status.members:
        ranks = [
            (
                f"{rank} (slow)" if rank == status.slow_rank else rank,
                member.pod or "absent: the others stand in",
                member.node,
            )
            for rank, member in enumerate(status.members)
        ]
        parts += ["", table(["rank", "pod", "node"], ranks)]
    if status.sessions:
        sessions = [
            (
                session.id,
                f"{session.resumed_step} to {session.last_step}" if session.last_step is not None else None,
                duration(((session.ended or now) - session.started).total_seconds()),
                session.recovery_seconds and f"{session.recovery_seconds:.1f} s",
                session.mended_by,
                ": ".join(filter(None, (session.reason, session.message))) or None,
            )
            for session in status.sessions
        ]
        parts += ["", table(["session", "steps", "lasted", "recovered in", "by", "ended by"], sessions)]
    if (cause := status.last_failure) and status.phase in ("Failed", "Recovering"):
        where = "" if cause.rank is None else f" on rank {cause.rank}, pod {cause.pod}, node {cause.node}"
        parts += ["", Text(f"{cause.reason}{where}:", "red"), Text(cause.message)]
    return Group(*parts)
