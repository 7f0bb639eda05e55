"""`rerail logs` and `rerail download`."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

import typer

from rerail.errors import RerailError
from rerail.rundir import exports
from rerail.rundir.stores import open_store
from rerail_cli.client import Client
from rerail_cli.cluster.connection import Context, JobName, Kubeconfig, Namespace
from rerail_cli.cluster.deleted_jobs import Hints
from rerail_cli.cluster.runs import Line
from rerail_cli.output import WRONG_CALL, Json, as_wrong_call, fail, print_json, print_lines, say, size

Claim = Annotated[str | None, typer.Option(help="A deleted job's claim.")]
Url = Annotated[str | None, typer.Option(help="A deleted job's s3:// or gs:// prefix.")]
RunPath = Annotated[str | None, typer.Option(help="A deleted job's run directory under either.")]
Image = Annotated[str | None, typer.Option(help="For a deleted job, any image with rerail installed.")]
Secret = Annotated[list[str] | None, typer.Option(metavar="NAME", help="For a deleted job, credentials.")]
Template = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="For a deleted job, a pod template in YAML.")
]


def logs(
    name: JobName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's.", show_default="all")] = None,
    claim: Claim = None,
    url: Url = None,
    path: RunPath = None,
    image: Image = None,
    secret: Secret = None,
    template: Template = None,
    as_json: Json = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """The script's output by session and rank, also of a job that has been deleted."""

    def show(lines: list[Line]) -> None:
        form = "[{session} rank {rank}] {line}"
        print_lines([json.dumps(vars(line)) if as_json else form.format_map(vars(line)) for line in lines])

    with as_wrong_call(RerailError):
        hints = Hints(claim, url, path, image, secret or (), template)
    Client(namespace, context, kubeconfig).stream_logs(name, show, rank=rank, follow=follow, hints=hints)


def download(
    name: JobName,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", show_default="runs/JOB")] = None,
    everything: Annotated[bool, typer.Option("--all", help="The checkpoints too.")] = False,
    claim: Claim = None,
    url: Url = None,
    path: RunPath = None,
    image: Image = None,
    secret: Secret = None,
    template: Template = None,
    as_json: Json = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Fetch the exported models, the script's files and the logs, also of a job that has been deleted."""
    with as_wrong_call(RerailError):
        hints = Hints(claim, url, path, image, secret or (), template)
    client, target = Client(namespace, context, kubeconfig), output or Path("runs", name)
    export_problem = ""
    try:
        files = client.download(name, target, everything=everything, hints=hints)
    except FileExistsError as error:
        fail(f"{error} with --output", WRONG_CALL)
    with contextlib.suppress(RerailError):  # the job has been deleted
        export_problem = client.status(name).export_problem
    if as_json:
        print_json({"directory": str(target), "files": files})
    if export_problem:
        model = f"on the cluster, {export_problem}{'' if everything else ' (--all fetches that too)'}"
    elif exports.exported(open_store(str(target)), exports.PUBLISHED):
        model = f"the model is in {target}/export"
    else:
        model = "no model is exported yet"
    say(f"fetched {len(files)} files, {size(sum((target / file).stat().st_size for file in files))}; {model}", None)
