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
        self.ranks = {rank: it for rank, it in self.ranks.items() if it.state.phase != "ahead"}
        session = Assignment(
            session=f"{self.number:04d}-aaaaaa",
            rank=0,
            peers=("",) * self.size,
            survivors=tuple(sorted(self.ranks)),
            absent=tuple(it for it in range(self.size) if it not in (*self.ranks, *newcomers)),
        )
        for it in self.ranks.values():
            it.inbox.append(session)
        self.ranks |= {rank: Rank(Membership("ahead", (), session)) for rank in newcomers}

    def lose(self):
        joined = [rank for rank, it in self.ranks.items() if it.state.phase != "ahead"]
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
        groups = {it.state.members for it in self.ranks.values() if it.state.phase == "steady"}
        for members in groups:
            ranks = [self.ranks.get(rank) for rank in members]
            if not all(it and it.state.phase == "steady" and it.state.members == members for it in ranks):
                continue
            if len({len(it.made) for it in ranks}) > 1:
                continue
            has_voted = only is None and all(it.state.votes_to_regroup for it in ranks)
            for rank in members if only is None else set(only) & set(members):
                self.ranks[rank].made.append(members)
                self.ranks[rank].state = self.ranks[rank].state.strand() if has_voted else self.ranks[rank].state

    def mend(self):
        """A rank learns of a loss, or of another's having broken off, from its links."""
        rank = self.chance.choice(list(self.ranks.values()))
        others = [self.ranks.get(it) for it in rank.state.members]
        if rank.state.phase == "steady" and not all(it and it.state.phase != "stranded" for it in others):
            rank.state = rank.state.strand()
        if rank.state.phase == "stranded" and rank.state.ordered:
            rank.state = rank.state.take_order()
        session = rank.state.session
        ranks = [self.ranks.get(it) for it in session.survivors] if session else []
        if ranks and all(
            it and (it.state.phase, it.state.session, it.state.ordered) == ("stranded", session, None) for it in ranks
        ):
            furthest, behind = catching_up([len(it.made) for it in ranks])
            for seat in behind:
                ranks[seat].made.append(ranks[furthest].made[-1])
            for it in ranks:
                it.state = it.state.regroup().settle()

    def hand_over(self):
        for session in {it.state.session for it in self.ranks.values() if it.state.phase == "awaiting"}:
            ranks = [self.ranks.get(it) for it in session.present]
            if all(it and it.state.session == session and it.state.phase in ("awaiting", "ahead") for it in ranks):
                for it in ranks:
                    it.state, it.made = it.state.hand_over(), list(self.ranks[session.survivors[0]].made)


@pytest.mark.parametrize("seed", range(300))
def test_all_ranks_make_the_same_steps_and_the_group_is_whole_once_the_faults_stop(seed):
    world = Simulation(seed)
    calm = [world.deliver, world.mend, world.step, world.hand_over]
    for _ in range(400):
        world.chance.choice([*calm * 8, world.lose, world.admit])()
        histories = sorted((it.made for it in world.ranks.values()), key=len)
        assert all(made == histories[-1][: len(made)] for made in histories)
    world.order(
        [rank for rank in range(world.size) if rank not in world.ranks or world.ranks[rank].state.phase == "ahead"]
    )
    for _ in range(3000):
        world.chance.choice(calm)()
    everyone = tuple(range(world.size))
    assert {(it.state.phase, it.state.members, it.made[-1]) for it in world.ranks.values()} == {
        ("steady", everyone, everyone)
    }


def test_survivors_two_collectives_apart_cannot_be_mended():
    with pytest.raises(ApartError):
        catching_up([4, 6, 5])
