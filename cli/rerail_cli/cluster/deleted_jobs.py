"""Finding the run that a deleted job has left, by the record that `submit` keeps or by the user's hints."""

import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rerail.errors import RerailError
from rerail_cli import documents, names
from rerail_cli.cluster import records, templates
from rerail_cli.cluster.connection import Cluster
from rerail_cli.cluster.records import given_place, place_of
from rerail_cli.cluster.remote import Run, output
from rerail_cli.output import say
from rerail_controller.kubernetes.kits import Kit
from rerail_controller.kubernetes.manifests import Owner
from rerail_controller.spec import JobSpec

DEFAULT_IMAGE = "rerail-worker:dev"


def default_claim(name: str) -> str:
    return f"{name}-runs"


@dataclass(frozen=True)
class Hints:
    """What the user says about a deleted job's run, in place of the spec that has gone."""

    claim: str | None = None
    url: str | None = None
    path: str | None = None
    image: str | None = None
    secret: Sequence[str] = ()
    template: Path | None = None

    def __post_init__(self) -> None:
        given_place(self.claim, self.url)  # so that naming both is refused before the cluster is asked

    @property
    def given(self) -> str:
        return ", ".join(f"--{flag}" for flag, value in vars(self).items() if value)


async def stand_in(cluster: Cluster, name: str, hints: Hints) -> Owner:
    """Rebuilds enough of a deleted job to make a helper pod from. The result has no UID."""
    names.JOB.check(name, "name a job")
    last = await records.read(cluster, name)
    spec = last.spec if last else {}
    checkpoint = spec.get("checkpoint", {})
    place = given_place(hints.claim, hints.url)
    if place and place != place_of(checkpoint):
        checkpoint = place
    if not checkpoint:
        if not await cluster.api.find(cluster.path("persistentvolumeclaims", default_claim(name))):
            raise RerailError(f"{await cluster.no_such_job(name)}. For a deleted job's run, give --claim or --url")
        checkpoint = {"claimName": default_claim(name)}
    template = templates.read(hints.template) if hints.template else spec.get("template", {})
    spec = {
        "image": hints.image or spec.get("image") or (await Kit.noted(cluster.api, cluster.namespace)).image,
        "checkpoint": checkpoint | ({"path": hints.path} if hints.path else {}),
        "template": templates.with_secrets(template, list(hints.secret)),
    }
    return Owner(cluster.namespace, name, "", JobSpec.model_validate(documents.training_job({}, spec)["spec"]))


async def run_directory(owner: Owner, run: Run) -> str:
    """The deleted job's run directory. Each fresh start has left one, so the user may have to choose by path."""
    directory, place = owner.run_directory, owner.spec.checkpoint.place
    path = owner.run_path
    if not owner.spec.checkpoint.path:
        found = json.loads(await output(run("names", parent := posixpath.dirname(directory))))
        runs = sorted(name for name in found if re.fullmatch(rf"{re.escape(owner.name)}(_[0-9a-f]{{8}})?", name))
        if len(runs) != 1:
            paths = ", ".join(f"{owner.namespace}/{name}" for name in runs) or f"no run of {owner.name}"
            raise RerailError(f"{place} has {paths}: name one with --path")
        directory, path = f"{parent}/{runs[0]}", f"{owner.namespace}/{runs[0]}"
    say(f"there is no job {owner.name} any more; fetching {path} from {place}")
    return directory
