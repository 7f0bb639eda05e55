"""Who is in the group, as one rank sees it. It does no I/O.

ahead ───────────────────────────────── handed over ─┐
steady ─ lost, or voted ─► stranded ─ regrouped ─► regrouped ─ settled ─► awaiting ─ handed over ─► steady
                              ▲                                    └─ with no newcomer ──────────► steady
                              └─────────────── lost, from any phase
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from rerail.protocol import Assignment

Phase = Literal["ahead", "steady", "stranded", "regrouped", "awaiting"]
"""ahead: a newcomer that has no state yet. stranded: it has no links, and waits for a session or links up in one.
regrouped: the survivors have new links, and change the members before their next collective or step. awaiting: they go
on to the start of a step, where they hand the state to the newcomers."""


class ApartError(Exception):
    """No survivor holds what another lacks."""


@dataclass(frozen=True)
class Membership:
    phase: Phase
    members: tuple[int, ...]
    session: Assignment | None = None
    """The one that it is carrying out."""
    ordered: Assignment | None = None
    """A newer one, which it has yet to take up."""

    def order(self, session: Assignment) -> Self:
        return replace(self, ordered=session)

    @property
    def must_break_off(self) -> bool:
        """Whether the ordered session lacks a rank that this one may be waiting for."""
        return self.ordered is not None and (self.phase != "steady" or self.ordered.survivors != self.members)

    @property
    def votes_to_regroup(self) -> bool:
        """For a session that loses nobody, the members go on until all have heard of it."""
        return self.ordered is not None and self.phase == "steady"

    def strand(self) -> Self:
        return replace(self, phase="stranded")

    def take_order(self) -> Self:
        assert self.phase == "stranded"
        assert self.ordered
        return replace(self, session=self.ordered, ordered=None)

    def regroup(self) -> Self:
        assert self.phase == "stranded"
        return replace(self, phase="regrouped")

    def settle(self) -> Self:
        assert self.phase == "regrouped"
        assert self.session
        return replace(self, phase="awaiting" if self.session.newcomers else "steady", members=self.session.survivors)

    def hand_over(self) -> Self:
        assert self.phase in ("awaiting", "ahead")
        assert self.session
        return replace(self, phase="steady", members=self.session.present)

    @property
    def must_wait(self) -> bool:
        """Whether the members may do nothing that a newcomer would miss."""
        return self.phase in ("regrouped", "awaiting") and bool(self.session and self.session.waits_because)


def catching_up(counts: Sequence[int]) -> tuple[int, list[int]]:
    """From the survivors' counts of collectives: one that has come furthest, and those that need its last results."""
    if max(counts) - min(counts) > 1:
        raise ApartError
    return counts.index(max(counts)), [seat for seat, count in enumerate(counts) if count < max(counts)]
