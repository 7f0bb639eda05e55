"""When the ranks take a checkpoint, pause, or let a rank leave. No I/O.

Every rank's policy is told the same events, so all ranks decide the same between the same two steps. What only one
rank knows, such as its clock (`pace.py`) or its agent's orders, comes in as a vote in the tally.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from rerail.exchange.ballot import Tally


class Decision(NamedTuple):
    """What the ranks do before the next step."""

    checkpoint: bool
    pause: bool
    leave: bool
    """A rank that was given notice ends, and the others heal."""


@dataclass(frozen=True)
class Policy:
    """What a stage's decisions depend on. Each event gives a new one."""

    every_steps: int | None
    """N, with `every=Nsteps`."""
    taken_step: int
    """The step of the last checkpoint that was begun, or at which the stage stood when it was entered."""
    tally: Tally = field(default_factory=Tally)
    """The last step's."""
    requested: bool = False
    """A vote for a checkpoint holds until one is taken."""
    urgent: bool = False
    """The checkpoint cannot be left out, so training waits for it, and it for the end of an outage."""
    failing: bool = False
    """Some rank could not write its part of the last checkpoint."""
    unrecorded: bool = False
    """The members have changed, and have yet to learn that their session has its record, which precedes its files."""

    def is_counted(self, step: int) -> bool:
        """Whether `every=Nsteps` wants one at this step, which needs no vote."""
        return self.every_steps is not None and step % self.every_steps == 0

    def decide(self, step: int, *, writing: bool, resizable: bool) -> Decision:
        """`writing`: the last checkpoint is still being written. `resizable`: other workers could go on from here.

        A counted checkpoint is due even during a write, so that training waits for that, which bounds the steps at
        risk. While storage is failing, it is skipped instead.
        """
        pause, leave = self.tally.pause or (self.tally.resize and resizable), self.tally.leave
        counted = self.is_counted(step) and not (self.failing and writing)
        return Decision(step > self.taken_step and (self.requested or counted or pause or leave), pause, leave)

    def after_tally(self, tally: Tally) -> Self:
        return replace(self, tally=tally, requested=self.requested or tally.checkpoint)

    def after_request(self) -> Self:
        return replace(self, requested=True)

    def with_urgency(self, urgent: bool) -> Self:
        return replace(self, urgent=urgent)

    def after_taking(self, step: int) -> Self:
        return replace(self, taken_step=step, requested=False, unrecorded=False)

    def after_writing(self, *, failed: bool) -> Self:
        return replace(self, failing=failed)

    def after_leaving(self) -> Self:
        return replace(self, tally=replace(self.tally, leave=False))

    def after_regrouping(self) -> "Policy":
        """Survivors forget what a newcomer cannot know, so that all decide alike."""
        return Policy(self.every_steps, taken_step=0, unrecorded=True)
