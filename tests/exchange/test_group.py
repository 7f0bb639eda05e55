"""The collectives, over real sockets."""

import contextlib
import hmac
import resource
import socket
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from rerail.agent.ports import Ports
from rerail.exchange.group import Group
from rerail.exchange.links import OutOfStepError
from rerail.exchange.peer_loss import PeerLost
from rerail.exchange.rounds import Rounds
from rerail.exchange.sums import Sums
from rerail.split import Combine, Request
from rerail.typed import Typed
from tests.ranks import groups_of, on_each


def values(rank, size, dtype="float32"):
    """Of such different sizes that the order of a sum shows in its bits."""
    random = np.random.default_rng([rank, size])
    return (random.normal(size=size) * 10 ** random.uniform(-3, 3, size)).astype(dtype)


def in_pairs(terms):
    while len(terms) > 1:
        terms = [sum(terms[at + 1 : at + 2], terms[at]) for at in range(0, len(terms), 2)]
    return terms[0]


@pytest.mark.parametrize("size", [5, 300_007])
@pytest.mark.parametrize("workers", [1, 2, 3, 5, 7])
def test_the_sum_of_seven_slices_has_the_same_bits_on_any_number_of_workers(workers, size):
    terms = [values(number, size) for number in range(7)]

    def run(group):
        return Rounds(group)([Request(Combine.SUM, {number: terms[number] for number in group.portion.own})])[
            0
        ].tobytes()

    with groups_of(workers, slices=7) as groups:
        assert on_each(groups, run) == [in_pairs(terms).tobytes()] * workers


@pytest.mark.parametrize("workers", [11, 101])
def test_a_gathered_list_is_in_the_order_of_the_ranks(workers):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with groups_of(workers) as groups:
        found = on_each(groups, lambda group: group.gather([group.rank] * group.rank))
    assert found == [[[rank] * rank for rank in range(workers)]] * workers


@pytest.mark.parametrize(
    ("workers", "sizes"), [(2, [0, 1, 2_200_001]), (3, [2, 20_000, 3_200_000]), (12, [5, 300_007])]
)
def test_a_sum_has_the_bits_of_adding_in_pairs(workers, sizes):
    with groups_of(workers) as groups:
        for size in sizes:
            own = [values(rank, size) for rank in range(workers)]
            found = on_each(groups, lambda group, own=own: Sums(group).total([own[group.rank]])[0].numpy().tobytes())
            assert found == [in_pairs(own).tobytes()] * workers


def test_a_round_sums_joins_and_takes_maxima_with_the_bits_of_the_order_of_the_ranks():
    shapes = [(3, 2), (), (2_200_000,), (200, 1000), (100, 1000), (7,)]
    kinds = ["float32", "float64", *["float32"] * 4]
    own = [
        [values(rank, int(np.prod(shape)), kind).reshape(shape) for shape, kind in zip(shapes, kinds, strict=True)]
        for rank in range(3)
    ]

    def run(group):
        rank = group.rank
        terms = [(Combine.MAX, np.array([rank, -rank])), (1, np.full((2, rank), b"%d" % rank, object))]
        terms += [(Combine.SUM, tf.constant(term)) for term in own[rank]]
        return Rounds(group)([Request(layout, {rank: term}) for layout, term in terms])

    with groups_of(3) as groups:
        for largest, joined, *summed in on_each(groups, run):
            assert (largest.tolist(), joined.tolist()) == ([2, 0], [[b"1", b"2", b"2"]] * 2)
            for found, *terms in zip(summed, *own, strict=True):
                np.testing.assert_array_equal(found, in_pairs(terms), strict=True)


def test_sparse_rows_are_joined_in_the_order_of_the_ranks():
    def gathered(group):
        own = tf.constant([[4, 4], [], [1]][group.rank], tf.int32)
        total = Sums(group).total_rows(tf.IndexedSlices(tf.fill([len(own), 3], group.rank + 1.0), own))
        return total.indices.numpy().tolist(), total.values.numpy()[:, 0].tolist()

    with groups_of(3) as groups:
        assert on_each(groups, gathered) == [([4, 4, 1], [1, 1, 3])] * 3


def test_parts_larger_than_any_buffer_are_dealt_and_rank_zeros_bits_are_broadcast():
    def part(sender, receiver):
        return bytes([sender, receiver]) * (4_000_000 * sender)

    with groups_of(3) as groups:
        dealt = on_each(groups, lambda group: group.deal([part(group.rank, rank) for rank in range(3)]))
        assert dealt == [[part(sender, rank) for sender in range(3)] for rank in range(3)]
        assert on_each(groups, lambda group: group.from_rank_zero(np.array(group.rank + 7)).tolist()) == [7] * 3


def test_every_rank_learns_of_a_loss_even_if_it_waits_for_a_survivor():
    def outcome(group):
        if group.rank == 4:
            return group.channel.links.close()
        with pytest.raises(PeerLost):
            group.total([np.ones(1)])  # which rank 0 alone hears from rank 4
        return "lost"

    with groups_of(5) as groups:
        on_each(groups, Group.barrier)
        assert on_each(groups, outcome) == [*["lost"] * 4, None]


def test_ranks_that_make_different_calls_are_told_so():
    for other in (Group.barrier, lambda group: group.total([np.ones(2)])):
        with groups_of(2) as groups, pytest.raises(OutOfStepError, match=r"ranks 0 and 1 .* same call"):
            on_each(groups, lambda group, other=other: other(group) if group.rank else group.total([np.ones(1)]))


def test_a_rank_that_gathers_records_while_another_gathers_something_else_is_told_so():
    class Count(Typed):
        number: int

    with groups_of(2) as groups, pytest.raises(OutOfStepError, match="ranks 0 and 1"):
        on_each(groups, lambda group: group.barrier() if group.rank else group.gather_records(Count(number=1)))


def test_a_late_rank_is_waited_for_and_a_stranger_is_not_taken_for_one():
    held = [Ports(), Ports()]
    peers = [f"127.0.0.1:{ports.offered}" for ports in held]

    def gather(rank):
        time.sleep(0.1 * (1 - rank))
        group = Group(rank, peers, secret="shared")
        if rank == 0:
            with socket.create_connection(("127.0.0.1", held[0].offered + 1)) as stranger:
                stranger.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        return group.gather(rank)

    assert on_each([0, 1], gather) == [[0, 1]] * 2


@pytest.mark.parametrize("impostor", [0, 1])
def test_knowing_the_addresses_admits_nobody_who_lacks_the_secret(impostor, monkeypatch):
    held, refused = [Ports(), Ports()], threading.Event()
    peers = [f"127.0.0.1:{ports.offered}" for ports in held]
    member, stranger = Group(1 - impostor, peers, secret="shared"), Group(impostor, peers, secret="guessed")
    compare = hmac.compare_digest

    def lenient_for_the_stranger(given, wanted):
        if threading.current_thread() is threads[1]:
            return True
        return compare(given, wanted) or bool(refused.set())

    def meet(group):
        with contextlib.suppress(PeerLost):
            heard.append(group.gather(group.rank))

    monkeypatch.setattr(hmac, "compare_digest", lenient_for_the_stranger)
    heard, threads = [], [threading.Thread(target=meet, args=(group,)) for group in (member, stranger)]
    for thread in threads:
        thread.start()
    assert refused.wait(60)
    stranger.channel.links.close()
    threads[1].join()
    assert heard == []
    meet(Group(impostor, peers, secret="shared"))
    threads[0].join()
    assert heard == [[0, 1]] * 2
