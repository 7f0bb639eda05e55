"""`rerail logs` and `rerail download`."""

import asyncio
import json
import math
import tarfile
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Annotated

import typer

from rerail.rundir import exports
from rerail.rundir.stores import open_store, stays_inside
from rerail.text import Lines
from rerail_cli.cluster.connection import Cluster, Context, JobName, Kubeconfig, Namespace, on_cluster
from rerail_cli.cluster.helper_pod import helper_pod
from rerail_cli.output import WRONG_CALL, Json, fail, print_json, print_lines, say, size

_SENDER = "rerail.rundir.sending"
_LAST_LINES_SECONDS = 4
"""How long after a job's end its agents may still be storing their logs."""


def logs(
    name: JobName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this rank's.", show_default="all")] = None,
    as_json: Json = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """The script's output by session and rank, also after the pods are gone."""

    async def work(cluster: Cluster) -> None:
        job = await cluster.job(name)
        words = [_SENDER, "logs", job.owner.run_directory, *([] if rank is None else [f"--rank={rank}"])]
        async with helper_pod(cluster, job) as run:
            if not follow:
                await _print_lines(run(*words), as_json)
                return

            async def ended() -> None:
                await cluster.until(name, lambda it: it.settled, 1)
                await asyncio.sleep(_LAST_LINES_SECONDS)

            tasks = [asyncio.create_task(it) for it in (_print_lines(run(*words, "--follow"), as_json), ended())]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            done.pop().result()

    on_cluster(work, namespace, context, kubeconfig)


async def _print_lines(chunks: AsyncIterator[bytes], as_json: bool) -> None:
    lines = Lines(longest=math.inf)
    async for chunk in chunks:
        entries = lines.add(chunk)
        if not as_json:
            entries = ["[{session} rank {rank}] {line}".format_map(json.loads(entry)) for entry in entries]
        print_lines(entries)


def download(
    name: JobName,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="DIR", show_default="runs/JOB")] = None,
    everything: Annotated[bool, typer.Option("--all", help="The checkpoints too.")] = False,
    as_json: Json = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Fetch the exported models, the script's files and the logs, also after the pods are gone."""
    target = output or Path("runs", name)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        fail(f"{target} exists already: remove it, or choose another folder with --output", WRONG_CALL)

    async def work(cluster: Cluster) -> tuple[list[str], str]:
        job = await cluster.job(name)
        folders = [] if everything else ["export", "files", "logs", "sessions"]
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=target.parent) as archive:
            async with helper_pod(cluster, job) as run:
                async for chunk in run(_SENDER, "tar", job.owner.run_directory, *folders):
                    archive.write(chunk)
            archive.seek(0)
            return _unpack(archive, target), job.status.export_problem

    files, export_problem = on_cluster(work, namespace, context, kubeconfig)
    if not files:
        fail(f"the job {name} has written nothing yet")
    if as_json:
        print_json({"directory": str(target), "files": files})
    if export_problem:
        model = f"on the cluster, {export_problem}{'' if everything else ' (--all fetches that too)'}"
    elif exports.exported(open_store(str(target)), exports.PUBLISHED):
        model = f"the model is in {target}/export"
    else:
        model = "no model is exported yet"
    say(f"fetched {len(files)} files, {size(sum((target / it).stat().st_size for it in files))}; {model}", None)


def _unpack(file: IO[bytes], target: Path) -> list[str]:
    """Plain files only, and none outside the target: the archive comes from the user's image."""
    with tarfile.open(fileobj=file) as archive:
        members = [member for member in archive if member.isfile() and stays_inside(member.name)]
        for member in members:
            archive.extract(member, target, set_attrs=False)
    return [member.name for member in members]
