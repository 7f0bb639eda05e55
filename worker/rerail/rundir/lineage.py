"""Which checkpoints count: those on the line of descent of the newest session."""

from collections.abc import Collection, Iterable

from rerail.protocol import session_number
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import Ancestor, SessionRecord

# Ancestors whose checkpoints are all pruned leave the record, but not the newest few: a listing may be stale.
_ALWAYS_REMEMBERED = 20


def line(head: SessionRecord, found: Iterable[CheckpointName]) -> list[CheckpointName]:
    """The checkpoints that `head` made or descends from, oldest first."""
    limits = {ancestor.session: ancestor.step for ancestor in head.ancestors}
    # The record proves that its parent existed, whatever a listing says.
    parent = [CheckpointName.of(first.step, first.session) for first in head.ancestors[:1]]
    return sorted(
        name for name in {*found, *parent} if name.session == head.session or name.step <= limits.get(name.session, -1)
    )


def descend(head: SessionRecord, parent: CheckpointName, found: Collection[CheckpointName]) -> tuple[Ancestor, ...]:
    """The ancestors of a session that resumes from `parent`, a checkpoint on `head`'s line."""
    older = [ancestor for ancestor in head.ancestors if session_number(ancestor.session) < parent.number]
    stored = {name.session for name in found}
    return (
        Ancestor(session=parent.session, step=parent.step),
        *(each for index, each in enumerate(older) if index < _ALWAYS_REMEMBERED or each.session in stored),
    )
