"""`rerail checkpoints`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rerail.errors import DamagedError, NoSuchStepError
from rerail.rundir import lineage, listing, spoilt
from rerail.rundir.directory import MANIFEST, RunDirectory
from rerail_cli.cluster import live_job
from rerail_cli.cluster.connection import Context, Kubeconfig, Namespace, on_cluster
from rerail_cli.frameworks import importing_tensorflow
from rerail_cli.output import FAILED, WRONG_CALL, Json, as_wrong_call, fail, out, print_json, print_table, say, size

app = typer.Typer(help="Look into a run directory.", no_args_is_help=True, rich_markup_mode=None)

Location = Annotated[str, typer.Argument(metavar="DIR", help="A run directory, or an s3:// or gs:// URL.")]
LocationUnlessJob = Annotated[str | None, typer.Argument(metavar="[DIR]", help="A run directory or URL.")]
Job = Annotated[str | None, typer.Option(help="A job on the cluster, in place of DIR.")]
Step = Annotated[int | None, typer.Option(min=0, help="A kept checkpoint's step.", show_default="the latest")]


def open_run(location: str) -> RunDirectory:
    directory = RunDirectory.at(location)
    if not {"sessions", "files"} & set(directory.store.list("")) and not directory.found():
        fail(f"{location} is not a run directory", WRONG_CALL)
    return directory


@app.command("list")
def list_checkpoints(
    location: LocationUnlessJob = None,
    job: Job = None,
    as_json: Json = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """The checkpoints that the run can resume from, oldest first."""
    if job and not location:
        found = on_cluster(lambda cluster: live_job.checkpoints(cluster, job), namespace, context, kubeconfig)
    elif location and not job:
        found = listing.checkpoints(open_run(location))
    else:
        fail("name either a run directory or a --job", WRONG_CALL)
    if as_json:
        print_json(found)
        return
    rows = [
        (
            checkpoint["step"],
            checkpoint["session"],
            checkpoint["stage"] + 1,
            f"finished after epoch {checkpoint['epoch']}"
            if checkpoint["finished"]
            else f"epoch {checkpoint['epoch'] + 1}, batch {checkpoint['batch']}",
            f"{checkpoint['logs']['loss']:.4g}" if "loss" in checkpoint["logs"] else None,
            "finite" if checkpoint["finite"] else "NOT FINITE",
            size(checkpoint["size"]),
            checkpoint["time"],
        )
        for checkpoint in found
    ]
    print_table(["step", "session", "stage", "position", "loss", "weights", "size", "time"], rows)
    if found and (step := found[-1]["not_finite_from"]) is not None:
        finite = [checkpoint["step"] for checkpoint in found if checkpoint["finite"]]
        say(spoilt.advice(finite, step, spoilt.place(location or "", job and f"{namespace or ''}/{job}")), "red")


@app.command()
def verify(location: Location, as_json: Json = False) -> None:
    """Prove that each checkpoint restores: check every file's checksum, and read every tensor."""
    directory = open_run(location)
    with importing_tensorflow():
        from rerail.checkpoint.stored import StoredCheckpoint

    head, damage = directory.head()
    results: list[dict[str, Any]] = [
        {"step": None, "path": f"{directory}/sessions", "problem": problem} for problem in damage
    ]
    for name in lineage.line(head, directory.found()) if head else []:
        if MANIFEST not in directory.store.list(str(name)) and name != directory.pointed_at():
            continue  # being written, or cut off
        try:
            with StoredCheckpoint(directory, name) as stored:
                stored.verify()
            problem = None
        except DamagedError as error:
            problem = str(error)
        results.append({"step": name.step, "path": f"{directory}/{name}", "problem": problem})
    if as_json:
        print_json(results)
    else:
        print_table(["step", "result"], [(result["step"], result["problem"] or "ok") for result in results])
    if any(result["problem"] for result in results):
        raise typer.Exit(FAILED)


@app.command()
def inspect(
    location: Annotated[str, typer.Argument(metavar="DIR", help="A run directory, or any TensorFlow checkpoint.")],
    step: Step = None,
    tensor: Annotated[str | None, typer.Option(metavar="NAME", help="Print this tensor's values.")] = None,
    as_json: Json = False,
) -> None:
    """A checkpoint's tensors and data position."""
    with importing_tensorflow():
        import numpy as np

        from rerail.checkpoint.stored import StoredCheckpoint
        from rerail.inspection import plain_checkpoints

    directory = RunDirectory.at(location)
    with as_wrong_call(NoSuchStepError):
        name = directory.pick(step) if directory.sessions() else None
    with contextlib.ExitStack() as stack:
        if name:
            stored = stack.enter_context(StoredCheckpoint(directory, name))
            bundle, position = stored.bundle(), vars(stored.record().position)
        else:
            bundle, position = stack.enter_context(plain_checkpoints.opened(Path(location))), None
        if tensor:
            value = bundle.read(tensor)
            if as_json:
                print_json(value.tolist())
            else:
                out.print(np.array2string(value, threshold=1000 if out.is_terminal else sys.maxsize))
            return
        tensors = [{"name": key, "dtype": dtype, "shape": shape} for key, (dtype, shape) in bundle.describe().items()]
    if as_json:
        print_json({"step": name and name.step, "position": position, "tensors": tensors})
        return
    if position:
        out.print(
            f"{name or location}: pass {position['number'] + 1} over the data, after {position['index']} batches\n"
        )
    print_table(["tensor", "dtype", "shape"], [row.values() for row in tensors])  # type: ignore[misc]


@app.command()
def rollback(
    step: Annotated[int, typer.Option(min=0, help="A kept checkpoint's step.")],
    location: LocationUnlessJob = None,
    job: Job = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Make the next session resume from an older checkpoint. The newer ones go once it has one of its own."""
    if job and not location:
        on_cluster(lambda cluster: live_job.roll_back(cluster, job, step), namespace, context, kubeconfig)
    elif location and not job:
        with as_wrong_call(NoSuchStepError):
            open_run(location).roll_back(step)
    else:
        fail("name either a run directory or a --job", WRONG_CALL)
    say(f"{job or location} will resume from step {step}", None)


@app.command()
def export(
    location: Location,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file, folder or prefix to write.")],
    step: Step = None,
    form: Annotated[Literal["keras", "saved-model", "saver"], typer.Option("--format")] = "keras",
) -> None:
    """Write a kept checkpoint as a model, without the script that trained it."""
    directory = open_run(location)
    if form == "keras" and output.suffix != ".keras":
        fail(f"a Keras model's file must end in .keras, unlike {output}", WRONG_CALL)
    saver_files = [Path(f"{output}.{suffix}") for suffix in ("index", "meta", "data-00000-of-00001")]
    if taken := [str(file) for file in (saver_files if form == "saver" else [output]) if os.path.lexists(file)]:
        fail(f"{', '.join(taken)} exists already", WRONG_CALL)
    with as_wrong_call(NoSuchStepError):
        name = directory.pick(step)
    if step is None and (advice := spoilt.of_run(directory)):
        fail(f"{advice}. To export a checkpoint as it is, name its --step")

    with importing_tensorflow():
        from rerail.inspection import models

    models.export(directory, name, output, form)
    say(f"wrote step {name.step} to {output}", None)
