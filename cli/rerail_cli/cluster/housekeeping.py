"""Listing a namespace's jobs and the runs that deleted ones have left, and deleting either."""

import asyncio
import dataclasses
from dataclasses import dataclass

from rerail.errors import RerailError
from rerail_cli.cluster import deleted_jobs, records, runs
from rerail_cli.cluster.connection import Cluster
from rerail_cli.cluster.remote import in_a_helper
from rerail_controller.kubernetes.manifests import JOB_LABEL, Object, Owner
from rerail_controller.spec import PLURAL
from rerail_controller.status import Status

_GONE_SECONDS = 300


@dataclass(frozen=True)
class Listed:
    """A run, and its job if that is still there."""

    name: str
    phase: str
    """`Deleted` for a job that is gone, and `Earlier` for a run that `--fresh` has left behind."""
    progress: str
    place: str
    """The claim's name, or the URL."""
    path: str


async def listed(cluster: Cluster) -> list[Listed]:
    """The namespace's jobs, and the runs of those deleted jobs that `submit` had made."""
    await cluster.job_names()  # which explains a cluster without rerail
    claims = {claim["metadata"]["name"] for claim in await cluster.items("persistentvolumeclaims")}
    found = {}
    for name, record in (await records.read_all(cluster)).items():
        for run in (*record.earlier_runs, record.run):
            if "url" in run or run["claimName"] in claims:
                place, phase = _place(run), "Deleted" if run == record.run else "Earlier"
                found[place, run["path"]] = Listed(name, phase, "", place, run["path"])
    for item in await cluster.items(PLURAL):
        owner, status = Owner.of(item), Status.model_validate(item.get("status", {}))
        place = _place(item["spec"]["checkpoint"])
        found[place, owner.run_path] = Listed(owner.name, status.phase, status.progress, place, owner.run_path)
    return sorted(found.values(), key=lambda row: (row.name, row.phase == "Earlier", row.path))


def _place(checkpoint: Object) -> str:
    return str(checkpoint.get("url") or checkpoint["claimName"])


async def delete(cluster: Cluster, name: str, *, with_run: bool) -> str:
    """Deletes the job, and `with_run` its run directory too. Returns where that directory is, or was."""
    job = await cluster.find_job(name)
    if not job and not (with_run and await records.read(cluster, name)):
        raise RerailError(await cluster.no_such_job(name))
    owner = job.owner if job else await deleted_jobs.stand_in(cluster, name, deleted_jobs.Hints())
    if with_run:
        await _require_unshared(cluster, owner)
    if job:
        await cluster.api.delete(cluster.path(PLURAL, name), owner.uid)
    if with_run:
        await _wait_until_gone(cluster, name)
        orphan = dataclasses.replace(owner, uid="")
        await in_a_helper(cluster, orphan, lambda run: runs.remove(run, owner.run_directory))
        await records.forget_run(cluster, owner)
    return f"{owner.run_path} in {owner.spec.checkpoint.place}"


async def _require_unshared(cluster: Cluster, owner: Owner) -> None:
    for other in map(Owner.of, await cluster.items(PLURAL)):
        place = [(job.spec.checkpoint.place, job.run_path) for job in (owner, other)]
        if other.name != owner.name and place[0] == place[1]:
            raise RerailError(f"the job {other.name} has the same run: delete that first, or leave out --with-run")


async def _wait_until_gone(cluster: Cluster, name: str) -> None:
    """Waits until a deleted job's pods have gone, since its workers write a checkpoint as they stop."""
    try:
        async with asyncio.timeout(_GONE_SECONDS):
            while await cluster.items("pods", f"{JOB_LABEL}={name}"):
                await asyncio.sleep(0.5)
    except TimeoutError:
        raise RerailError(f"the job {name} is deleted, but its run stays, since its pods have not gone") from None
