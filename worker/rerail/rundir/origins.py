"""Choosing the checkpoint that a session resumes from."""

from collections.abc import Callable
from dataclasses import dataclass

from rerail.errors import DamagedError, RerailError, TornError
from rerail.rundir import lineage, stores
from rerail.rundir.directory import MANIFEST, RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import Ancestor, SessionRecord


@dataclass(frozen=True)
class Origin:
    """Where a session resumes from."""

    head: SessionRecord | None
    """The newest earlier session."""
    checkpoint: CheckpointName | None
    ancestors: tuple[Ancestor, ...]
    damage: tuple[str, ...]
    """What was wrong with the newer checkpoints that were passed over."""


def choose(
    directory: RunDirectory,
    *,
    number: int,
    acknowledged: CheckpointName | None,
    verify: Callable[[CheckpointName], object],
) -> Origin:
    """The newest checkpoint before session `number` that `verify` passes without a `DamagedError`.

    A known commit is tried even if no listing shows it. A run that had a checkpoint never starts again from nothing.
    """
    known = [name for name in (acknowledged, directory.pointed_at()) if name]
    head, damage = directory.head(before=number, known=known)
    found = {*directory.found(), *known}
    torn = []
    if head:
        committed = {*known, *(CheckpointName.of(ancestor.step, ancestor.session) for ancestor in head.ancestors)}
        for name in reversed(lineage.line(head, found)):
            if name not in committed and MANIFEST not in directory.store.list(str(name)):
                continue  # a write that was cut off
            try:
                verify(name)
            except DamagedError as error:
                if name not in committed and isinstance(error, TornError):
                    if not stores.read_record(directory.store, f"{name}/{MANIFEST}"):
                        continue  # a kill came between making the file and writing it
                    torn.append(name)
                damage.append(str(error))
            else:
                return Origin(head, name, lineage.descend(head, name, found), tuple(damage))
    # A crash can tear the very first manifest. Then nothing was ever committed, and nothing is lost by starting again.
    if len(damage) > len(torn):
        raise RerailError(
            f"run directory {directory} has no valid checkpoint ({'; '.join(damage[:5])}): "
            "restore it from a copy, or start again with `rerail run --fresh` or another directory"
        )
    return Origin(head, None, (), tuple(damage))
