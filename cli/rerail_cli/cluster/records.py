"""The record that `submit` keeps of each job's name: one small ConfigMap, which outlives the job as its run does."""

import json
from typing import Self

from pydantic import Field, model_validator

from rerail.errors import RerailError
from rerail_cli.cluster import submitters, templates
from rerail_cli.cluster.connection import Cluster
from rerail_cli.cluster.submitters import Submitter
from rerail_controller.kubernetes.manifests import JOB_LABEL, Object, Owner
from rerail_controller.spec import Checkpoint, JobSpec, Model

_LABEL = f"{JOB_LABEL}-record"
_TAKEN_ANEW = ("script", "module", "args", "code", "suspend")


class Record(Model):
    """A job as it was last submitted. Each field is JSON under a key of the ConfigMap; an old one has only `spec`."""

    spec: Object
    """The settings that the next job of this name keeps. The checkpoint's `path` is always given."""
    submitter: Submitter | None = None
    labels: dict[str, str] = Field({})
    requirements: Object = Field({})
    """The requirements file from the code's ConfigMap, which is deleted with the job."""
    earlier_runs: list[Object] = Field([])
    """Where the runs before this one are, each as a `claimName` or a `url`, and a `path`."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        runs = [JobSpec.model_validate(self.spec).checkpoint, *map(Checkpoint.model_validate, self.earlier_runs)]
        if not all(run.path and (run.claim_name or run.url) for run in runs):
            raise ValueError("it does not say where a run is")
        return self

    @classmethod
    def of(cls, job: Object, code: Object) -> Self:
        """Makes the record from a job as the API server has it, and its code's ConfigMap."""
        spec = {key: value for key, value in job["spec"].items() if key not in _TAKEN_ANEW}
        checkpoint = {key: value for key, value in spec["checkpoint"].items() if key != "fresh"}
        return cls(
            spec=spec | {"checkpoint": checkpoint | {"path": Owner.of(job).run_path}},
            submitter=submitters.of(job),
            labels=job["metadata"].get("labels", {}),
            requirements=templates.requirements_in(code),
        )

    @property
    def run(self) -> Object:
        return place_of(self.spec["checkpoint"]) | {"path": self.spec["checkpoint"]["path"]}


def given_place(claim: str | None, url: str | None) -> Object:
    """The fields of `spec.checkpoint` that say where a run is, from the user's options."""
    if claim and url:
        raise RerailError("give either --claim or --url")
    return {"url": url} if url else {"claimName": claim} if claim else {}


def place_of(checkpoint: Object) -> Object:
    return {key: checkpoint[key] for key in ("claimName", "url") if key in checkpoint}


def where(run: Object) -> str:
    return f"{run['path']} in {Checkpoint.model_validate(run).place}"


def _name(job: str) -> str:
    return f"rerail-last-run-{job}"


async def read(cluster: Cluster, job: str) -> Record | None:
    if not (item := await cluster.api.find(cluster.path("configmaps", _name(job)))):
        return None
    return _parsed(job, item)


async def read_all(cluster: Cluster) -> dict[str, Record]:
    """All records in the namespace, by the jobs' names."""
    items = {item["metadata"]["labels"][_LABEL]: item for item in await cluster.items("configmaps", _LABEL)}
    return {job: _parsed(job, item) for job, item in items.items()}


async def forget_run(cluster: Cluster, owner: Owner) -> None:
    """Drops a removed run from the job's record. If it was the newest, the one before it takes its place."""
    if not (item := await cluster.api.find(url := cluster.path("configmaps", _name(owner.name)))):
        return
    record = _parsed(owner.name, item)
    removed = place_of(owner.spec.checkpoint.model_dump(exclude_none=True)) | {"path": owner.run_path}
    if runs := [run for run in (*record.earlier_runs, record.run) if run != removed]:
        kept = {key: value for key, value in record.spec["checkpoint"].items() if key not in record.run}
        record.spec["checkpoint"], record.earlier_runs = kept | runs[-1], runs[:-1]
        await write(cluster, owner.name, record)
    else:
        await cluster.api.delete(url, item["metadata"]["uid"])


def _parsed(job: str, item: Object) -> Record:
    try:
        return Record.model_validate({key: json.loads(text) for key, text in item.get("data", {}).items()})
    except ValueError:
        raise RerailError(f"the ConfigMap {_name(job)} is not as rerail wrote it: delete it") from None


async def write(cluster: Cluster, job: str, record: Record) -> None:
    metadata = {"name": _name(job), "labels": {_LABEL: job}}
    data = {key: json.dumps(value) for key, value in record.model_dump(mode="json").items()}
    await cluster.put("configmaps", {"metadata": metadata, "data": data})
