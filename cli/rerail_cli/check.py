"""`rerail check`: three short runs in a temporary folder. `rerail.checks` is the part inside the workers."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Any

import typer

from rerail.checks.findings import FILE, Finding
from rerail.rundir.directory import RunDirectory
from rerail_cli.frameworks import importing_tensorflow, require_tensorflow
from rerail_cli.leftovers import Leftovers
from rerail_cli.output import FAILED, Json, fail, out, print_json, say
from rerail_cli.run import INTERRUPTED
from rerail_cli.scripts import NOTHING_TRAINED, Command, Script, TakeOver, TrialSeed
from rerail_cli.watcher import Watcher
from rerail_controller.spec import Controls
from rerail_controller.status import Status

_WORKERS = 2


def check(command: Command = None, seed: TrialSeed = 0, take_over: TakeOver = None, as_json: Json = False) -> None:
    """Look for mistakes in the data and the resume of a script's first fit."""
    script = Script.parse(command)
    require_tensorflow()
    options = {"seed": seed, "take_over": take_over, "heal": False}  # a survivor that stood in would restore nothing
    with tempfile.TemporaryDirectory(prefix="rerail-check-") as folder:
        say("1/2: reading the data, and planning how the step is split")
        _probe(script, "examine", folder, options)
        if not (file := Path(folder, "examine", "files", FILE)).exists():
            fail(f"{NOTHING_TRAINED}, so there is nothing to check")
        result = json.loads(file.read_bytes())
        findings, notes = [Finding(**fields) for fields in result["findings"]], result["notes"]
        if result["trainable"]:
            say("2/2: training a few steps twice, the second time with a kill")
            _check_resume(script, folder, options, findings, notes)
        else:
            notes.append("the resume was not checked, because the script cannot train as it is")

    if as_json:
        print_json({"passed": not findings, "findings": list(map(dataclasses.asdict, findings)), "notes": notes})
    else:
        for finding in findings:
            out.print(f"{finding.kind}: {finding.evidence}", style="red")
            out.print(f"  mend: {finding.mend}")
        for note in notes:
            say(note)
        out.print(
            f"{len(findings) or 'no'} finding{'' if len(findings) == 1 else 's'}", style=None if findings else "green"
        )
    if findings:
        raise typer.Exit(FAILED)


def _probe(
    script: Script, mode: str, folder: str, options: dict[str, Any], view: Path | None = None
) -> tuple[Status, list[str]]:
    """Returns how the run ended, and its warnings that a resume would not be exact."""
    settings = script.settings(f"{folder}/{mode}", _WORKERS, every="1steps", **options)
    wrapper = {"script": None, "module": "rerail.checks.probe", "args": (mode, settings.to_json())}
    watcher = Watcher(mode, quiet=True)
    controls = Controls(workers=_WORKERS, backoff_limit=2 if mode == "killed" else 1)
    status = watcher.run(script.name, controls, settings.but(**wrapper), view)
    if watcher.interrupted:
        raise typer.Exit(INTERRUPTED)
    if status.phase != "Succeeded":
        fail(f"the script failed: {status.last_failure.message if status.last_failure else status.message}")
    return status, list(dict.fromkeys(event.message for event in watcher.events if event.reason == "Inexact"))


def _check_resume(
    script: Script, folder: str, options: dict[str, Any], findings: list[Finding], notes: list[str]
) -> None:
    leftovers = Leftovers(ignored=Path(folder))
    _probe(script, "calm", folder, options)
    killed, warnings = _probe(script, "killed", folder, options, leftovers.hide(Path(folder, "view")))
    if not (killed.restarts and killed.sessions[-1].resumed_step):
        notes.append("the resume was not checked, because training stops within its first few steps")
        return
    with importing_tensorflow():
        from rerail.inspection import final_state

    runs = [final_state.read(RunDirectory.at(f"{folder}/{mode}")) for mode in ("calm", "killed")]
    if differing := final_state.differences(*runs):
        evidence = (
            f"a run that resumed from step {killed.sessions[-1].resumed_step} ended with {len(differing)} of "
            f"{len(runs[0])} values unlike an undisturbed run's, first {differing[0]}"
        )
        general = (
            "seed every generator that the script makes, and give state that lives outside the model to rerail.track"
        )
        findings.append(Finding("inexact-resume", evidence, "; ".join(warnings) or general))
    else:
        findings += [Finding("inexact-resume", *warning.rpartition(": ")[::2]) for warning in warnings]
