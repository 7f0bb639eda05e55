"""A new kind of input that writes only what its contract asks for is shared between workers, and resumes."""

import numpy as np
import pytest

from rerail.feeds import inputs
from rerail.feeds.indexed import Indexed
from rerail.feeds.streamed import STATE_LIMIT, Streamed
from rerail.feeds.tfdata import iterators
from tests.feeds.ranks import joined, on_ranks, reading


def noise(seed, index):
    return np.random.default_rng([seed, index]).normal(size=(5, 2)) + np.random.normal()


class ByIndex(Indexed):
    length, made = 4, 0

    def batch(self, index):
        self.made += 1
        return noise(self.seed, index)


class InOrder(Streamed):
    made = 0

    def batches(self):
        for index in range(4):
            self.made += 1
            yield noise(self.seed, index)


class WithState(Streamed):
    replay_reason, made = None, 0

    def batches(self):
        self.done = 0
        return self

    def __next__(self):
        if self.done == 4:
            raise StopIteration
        self.done, self.made = self.done + 1, self.made + 1
        return noise(self.seed, self.done)

    def get_state(self):
        return self.done

    def set_state(self, state):
        self.done = state


@pytest.mark.parametrize(("kind", "replayed"), [(ByIndex, 0), (InOrder, 2), (WithState, 0)])
def test_three_workers_go_on_from_where_two_have_stopped(monkeypatch, kind, replayed):
    monkeypatch.setattr(inputs, "source_for", lambda _, reader, **options: kind(reader))
    whole = joined(on_ranks(1, lambda _: None, reading(15)))
    assert whole[4::5] == [None] * 3
    assert len({repr(batch) for batch in whole if batch}) == 12

    def stopping(feed, rank):
        reading(7)(feed, rank)
        state = feed.capture()
        return feed.position(), state and iterators.encode(state)

    saved, _ = on_ranks(2, lambda _: None, stopping)

    def resuming(feed, rank):
        before = feed.source.made
        assert feed.resume(*saved)
        assert feed.source.made - before == replayed
        return reading(8)(feed, rank)

    assert joined(on_ranks(3, lambda _: None, resuming)) == whole[7:]


def test_a_state_that_is_too_large_is_given_up_for_a_replay(monkeypatch):
    monkeypatch.setattr(inputs, "source_for", lambda _, reader, **options: WithState(reader))

    def limiting(feed, rank):
        feed.next()
        sizes = STATE_LIMIT, STATE_LIMIT + 1, STATE_LIMIT + 1
        return [(feed.limit_state(size), feed.capture() is not None) for size in sizes]

    assert on_ranks(1, lambda _: None, limiting) == [[(False, True), (True, False), (False, False)]]
