"""A seeded simulation of ranks that follow `Membership`, under losses at any moment and orders that come late."""

import dataclasses
import random

import pytest

from rerail.exchange.membership import ApartError, Membership, catching_up
from rerail.protocol import Assignment


@dataclasses.dataclass
class Rank:
    state: Membership
    inbox: list = dataclasses.field(default_factory=list)
    made: list = dataclasses.field(default_factory=list)
    """For each collective that it has completed, the members that took part."""
    given: tuple | None = None


class Simulation:
    """Each collective stands for a step. Any survivor may be the only one to complete that in which a rank dies."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.size, self.number = self.chance.randint(2, 6), 1
        self.ranks = {rank: Rank(Membership("steady", tuple(range(self.size)))) for rank in range(self.size)}

    def order(self, newcomers=()):
        self.number += 1
        self.ranks = {rank: process for rank, process in self.ranks.items() if process.state.phase != "ahead"}
        session = Assignment(
            session=f"{self.number:04d}-aaaaaa",
            rank=0,
            peers=("",) * self.size,
            survivors=tuple(sorted(self.ranks)),
            absent=tuple(number for number in range(self.size) if number not in (*self.ranks, *newcomers)),
        )
        for survivor in self.ranks.values():
            survivor.inbox.append(session)
        self.ranks |= {rank: Rank(Membership("ahead", (), session)) for rank in newcomers}

    def lose(self):
        joined = [rank for rank, process in self.ranks.items() if process.state.phase != "ahead"]
        if len(joined) > 1:
            self.step(only=self.chance.sample(joined, self.chance.randrange(len(joined))))
            del self.ranks[self.chance.choice(joined)]
            self.order(self.some_absent() if self.chance.random() < 0.3 else ())

    def some_absent(self):
        return [rank for rank in range(self.size) if rank not in self.ranks and self.chance.random() < 0.7]

    def admit(self):
        if newcomers := self.some_absent():
            self.order(newcomers)

    def deliver(self):
        if (rank := self.chance.choice(list(self.ranks.values()))).inbox:
            rank.state = rank.state.order(rank.inbox.pop(0))
            if rank.state.must_break_off and rank.state.phase != "stranded":
                rank.state = rank.state.strand()

    def step(self, only=None):
        """A collective needs all members, and each of them in it."""
        groups = {process.state.members for process in self.ranks.values() if process.state.phase == "steady"}
        for members in groups:
            ranks = [self.ranks.get(rank) for rank in members]
            if not all(
                process and process.state.phase == "steady" and process.state.members == members for process in ranks
            ):
                continue
            if len({len(process.made) for process in ranks}) > 1:
                continue
            has_voted = only is None and all(process.state.votes_to_regroup for process in ranks)
            for rank in members if only is None else set(only) & set(members):
                self.ranks[rank].made.append(members)
                self.ranks[rank].state = self.ranks[rank].state.strand() if has_voted else self.ranks[rank].state

    def mend(self):
        """A rank learns of a loss, or of another's having broken off, from its links."""
        rank = self.chance.choice(list(self.ranks.values()))
        others = [self.ranks.get(number) for number in rank.state.members]
        if rank.state.phase == "steady" and not all(other and other.state.phase != "stranded" for other in others):
            rank.state = rank.state.strand()
        if rank.state.phase == "stranded" and rank.state.ordered:
            rank.state = rank.state.take_order()
        session = rank.state.session
        ranks = [self.ranks.get(number) for number in session.survivors] if session else []
        if ranks and all(
            process
            and (process.state.phase, process.state.session, process.state.ordered) == ("stranded", session, None)
            for process in ranks
        ):
            furthest, behind = catching_up([len(process.made) for process in ranks])
            for seat in behind:
                ranks[seat].made.append(ranks[furthest].made[-1])
            for survivor in ranks:
                survivor.state = survivor.state.regroup().settle()

    def hand_over(self):
        for session in {process.state.session for process in self.ranks.values() if process.state.phase == "awaiting"}:
            ranks = [self.ranks.get(number) for number in session.present]
            if all(
                process and process.state.session == session and process.state.phase in ("awaiting", "ahead")
                for process in ranks
            ):
                for member in ranks:
                    member.state, member.made = member.state.hand_over(), list(self.ranks[session.survivors[0]].made)


@pytest.mark.parametrize("seed", range(300))
def test_all_ranks_make_the_same_steps_and_the_group_is_whole_once_the_faults_stop(seed):
    world = Simulation(seed)
    calm = [world.deliver, world.mend, world.step, world.hand_over]
    for _ in range(400):
        world.chance.choice([*calm * 8, world.lose, world.admit])()
        histories = sorted((process.made for process in world.ranks.values()), key=len)
        assert all(made == histories[-1][: len(made)] for made in histories)
    world.order(
        [rank for rank in range(world.size) if rank not in world.ranks or world.ranks[rank].state.phase == "ahead"]
    )
    for _ in range(3000):
        world.chance.choice(calm)()
    everyone = tuple(range(world.size))
    assert {(process.state.phase, process.state.members, process.made[-1]) for process in world.ranks.values()} == {
        ("steady", everyone, everyone)
    }


def test_survivors_two_collectives_apart_cannot_be_mended():
    with pytest.raises(ApartError):
        catching_up([4, 6, 5])
