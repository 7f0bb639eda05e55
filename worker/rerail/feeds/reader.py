"""The worker that reads an input: its group, and the seeds that it reads with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from rerail.aliases import Gather
from rerail.objects import randomness
from rerail.split.slices import Portion

Result = TypeVar("Result")


class Seating(Protocol):
    """What an input needs to know of the group."""

    size: int
    """The number of ranks, with those that are absent."""
    workers: int
    """The number of ranks that are present."""
    seat: int
    """This worker's number among those that are present."""
    slices: int
    changes: int
    """How often the members have changed."""

    @property
    def rank(self) -> int: ...


@dataclass
class FixedSeating:
    """The seating of a group whose members never change."""

    rank: int = 0
    size: int = 1
    changes = 0

    def __post_init__(self) -> None:
        self.seat, self.workers, self.slices = self.rank, self.size, self.size


@dataclass(frozen=True)
class Reader:
    """One worker's view of one input. The default functions are those of a worker that reads alone."""

    group: Seating
    seed: int
    session: str = ""
    gather: Gather = lambda value: [value]
    deal: Callable[[list[bytes]], Sequence[bytes]] = lambda parts: parts
    """Sends each rank its part, and returns what each has sent to this one."""
    before_writing: Callable[[], None] = lambda: None
    """Is called before a first batch is read on trial, if reading it writes files."""
    note_rank_asked: Callable[[], None] = lambda: None
    """Is called when an input function learns the rank."""

    def portion(self, seat: int | None = None) -> Portion:
        """The slices of that seat, or of this worker's."""
        group = self.group
        return Portion.of(group.seat if seat is None else seat, group.workers, group.slices)

    def seed_of(self, number: int) -> int:
        """The seed of a pass."""
        return randomness.derive(self.seed, number)


def seeded(seed: int, function: Callable[[], Result]) -> Result:
    """Calls the script's code with global random generators of its own, so that no callback's draws affect it."""
    with randomness.preserved():
        randomness.reseed(seed)
        return function()
