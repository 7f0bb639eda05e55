"""From what a user asks to submit to a `Submission`. It reads their files, and asks no cluster."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rerail_cli import names
from rerail_cli.cluster import config_map, packing, templates
from rerail_cli.cluster.records import given_place
from rerail_cli.cluster.submission import Submission
from rerail_cli.scripts import Script
from rerail_controller.kubernetes.manifests import Object


@dataclass(frozen=True)
class Wish:
    """What a user asks to submit. A setting that is left out keeps the value that a job of this name has."""

    command: Sequence[str]
    """A script, `-m MODULE` or a folder, and then the script's arguments."""
    name: str | None = None
    adopts: bool = False
    spec: Object = field(default_factory=dict)
    """Fields of the TrainingJob's spec, as they are written there."""
    checkpoint: Object = field(default_factory=dict)
    folder: Path | None = None
    include: Sequence[Path] = ()
    requirements: Path | None = None
    secrets: Sequence[str] = ()
    template: Path | None = None

    def packed(self, namespace: str | None) -> tuple[Submission, packing.Packing]:
        command, folder, name = list(self.command), self.folder, self.name
        place = given_place(self.checkpoint.get("claimName"), self.checkpoint.get("url"))
        others = {key: value for key, value in self.checkpoint.items() if key not in ("claimName", "url")}
        if command and command[0] and Path(command[0]).is_dir():
            folder, command = Path(command[0]), [str(packing.entry_of(Path(command[0]))), *command[1:]]
            name = name or _job_name(folder.resolve().name)
        script = Script.parse(command)
        packed = packing.choose(script, folder, list(self.include))
        names.JOB.check(name := name or _job_name(script.name), "name a job")
        listed = self.requirements
        needs = {templates.REQUIREMENTS: listed} if listed and str(listed) != os.devnull else {}
        submission = Submission(
            metadata={"name": name, **({"namespace": namespace} if namespace else {})},
            content=config_map.pack(packed.files | needs),
            spec=self.spec | packed.entry | {"args": list(script.args) or None},
            checkpoint=place | others,
            template=templates.read(self.template) if self.template else None,
            secrets=list(self.secrets) or None,
            keeps_requirements=not listed,
            adopts=self.adopts,
        )
        return submission, packed


def _job_name(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:63].strip("-") or "training"
