"""`rerail submit`."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic.alias_generators import to_camel

from rerail.errors import RerailError
from rerail_cli import documents, scripts
from rerail_cli.client import Client
from rerail_cli.cluster import packing
from rerail_cli.cluster.connection import Context, Kubeconfig, Namespace
from rerail_cli.cluster.deleted_jobs import DEFAULT_IMAGE
from rerail_cli.cluster.submission import HISTORY
from rerail_cli.cluster.wishes import Wish
from rerail_cli.output import WRONG_CALL, Json, as_wrong_call, fail, print_json, say
from rerail_controller.kubernetes.manifests import Object


def submit(
    call: typer.Context,
    command: scripts.Command = None,
    name: Annotated[str | None, typer.Option(help="The job's name.", show_default="the script's")] = None,
    adopt: Annotated[
        str | None, typer.Option(metavar="JOB", help="Make this job yours, if it was submitted from elsewhere.")
    ] = None,
    workers: scripts.Workers = 2,
    min_workers: Annotated[int | None, typer.Option(min=1, help="Train on with this few when room is short.")] = None,
    spares: Annotated[int, typer.Option(min=0, max=64, help="Warm pods without a rank.")] = 0,
    image: Annotated[str, typer.Option(help="Any image with Python and TensorFlow.")] = DEFAULT_IMAGE,
    folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Pack all of this folder, which holds the script.")
    ] = None,
    include: Annotated[
        list[Path] | None, typer.Option(exists=True, help="Also pack this, even if it is ignored by git or is a link.")
    ] = None,
    requirements: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A pip file, installed as each pod starts.")
    ] = None,
    secret: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A Secret's keys as variables.")] = None,
    template: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="A pod template in YAML.")] = None,
    claim: Annotated[str | None, typer.Option(help="The checkpoints' claim.", show_default="a new NAME-runs")] = None,
    url: Annotated[str | None, typer.Option(help="An s3:// or gs:// prefix, in place of a claim.")] = None,
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="Start from nothing, as a new job in a new run directory. The old run stays."),
    ] = False,
    every: scripts.Every = "auto",
    keep: scripts.Keep = 3,
    keep_every: scripts.KeepEvery = None,
    keep_history: scripts.KeepHistory = HISTORY,
    keep_best: scripts.KeepBest = None,
    seed: scripts.Seed = None,
    slices: scripts.Slices = None,
    deterministic: scripts.Deterministic = None,
    heal: scripts.Heal = True,
    understudy: scripts.Understudy = False,
    take_over: scripts.TakeOver = None,
    per_replica: scripts.PerReplica = False,
    exchange: scripts.Exchange = "tcp",
    wait: Annotated[bool, typer.Option("--wait", help="Until the job ends. The status is 1 if it fails.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print a new job's YAML and apply nothing.")] = False,
    as_json: Json = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Pack a script or a small folder into a ConfigMap, and train it on the cluster. Again, it edits what is given."""

    def given(**options: object) -> Object:
        sources = {key: call.get_parameter_source(key) for key in options}
        return {to_camel(key): options[key] for key, source in sources.items() if source and source.name != "DEFAULT"}

    if name and adopt and name != adopt:
        fail("--adopt names the job: leave out --name", WRONG_CALL)
    name = name or adopt
    metric, mode = scripts.best_metric(keep_best)
    best = {"metric": metric, "mode": mode} if metric else None
    checkpoint: Object = {"claimName": claim, "url": url}
    checkpoint |= given(fresh=fresh, every=every, keep=keep, keep_every=keep_every)
    checkpoint |= given(keep_history=keep_history, keep_best=best)
    spec = given(workers=workers, min_workers=min_workers, spares=spares, image=image, slices=slices)
    spec |= given(seed=seed, heal=heal, understudy=understudy, take_over=take_over, per_replica=per_replica)
    spec |= given(exchange=exchange, deterministic=deterministic)
    wish = Wish(
        command or (), name, bool(adopt), spec, checkpoint, folder, include or (), requirements, secret or (), template
    )
    with as_wrong_call(RerailError):
        submission, packed = wish.packed(namespace)
        objects, name = submission.objects(), submission.name

    for note in packed.notes:
        say(note, "yellow")
    client = Client(namespace, context, kubeconfig)
    if not dry_run:
        applied = client.apply(submission, packed.project)
        objects = applied.objects
        say(f"packed {packing.listed(packed.files)}")
        for change in applied.changes:
            say(f"  {change}", None)
        for warning in applied.warnings:
            say(warning, "yellow")
        where = f" -n {namespace}" if namespace else ""
        say(f"{applied.verb} {name}; follow it with: rerail status --watch {name}{where}", None)
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    elif dry_run:
        documents.write(objects)
    if wait and not dry_run:
        ended = client.wait(name)
        model = f"; the model is in {ended.export}" if ended.export else ""
        say(f"{name} has {ended.message}{model}")
