"""Healing at the level of single collectives, with real links and a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from rerail.agent.ports import Ports
from rerail.exchange import collectives, parcels
from rerail.exchange.group import Group
from rerail.exchange.peer_loss import PeerLost
from rerail.healing.membership import catching_up


class Mender:
    def __init__(self, group, peers, survivors):
        self.group, self.peers, self.survivors, self.is_regrouped = group, peers, survivors, False
        group.channel.mender = self

    def mend(self, lost):
        channel = self.group.channel
        channel.links.discard()
        channel.links = self.group.links_to(self.peers, self.survivors)
        counts = [parcels.unpack(it) for it in collectives.gather(channel.links, parcels.pack(channel.count))]
        furthest, behind = catching_up(counts)
        for seat in behind if channel.links.seat == furthest else ():
            parcels.send(channel.links, seat, channel.last)
        if channel.links.seat in behind:
            channel.given = parcels.receive(channel.links, furthest)
        self.is_regrouped = True

    def settle(self):
        if was_regrouped := self.is_regrouped:
            self.is_regrouped = False
            self.group.change_members(self.survivors)
        return was_regrouped


def rounds(group, name):
    return [group.gather(f"{name}{group.rank}-{number}") for number in range(3)]


@pytest.mark.parametrize("workers", [3, 12])
def test_a_collective_that_one_survivor_has_completed_counts_for_all(workers):
    """The last rank's part of the second gather reaches rank 1 alone."""
    ports = [Ports() for _ in range(2 * workers)]
    for it in ports:
        it.address = f"127.0.0.1:{it.offered}"
    old, new = ([it.address for it in ports[start::2]] for start in (0, 1))
    *survivors, lost = (Group(rank, old, secret="shared") for rank in range(workers))

    def survive(group):
        Mender(group, new, range(lost.rank))
        return rounds(group, "old")

    def die():
        lost.gather("first")
        part, others = parcels.pack("second"), dict.fromkeys(range(lost.rank))
        lost.channel.links.swap(collectives._Purpose.GATHER, {1: part}, others)
        lost.channel.links.swap(collectives._Purpose.GATHER, {}, {1: None})  # rank 1 has begun the third
        lost.channel.links.close()

    with ThreadPoolExecutor(workers) as pool:
        futures = [*(pool.submit(survive, it) for it in survivors), pool.submit(die)]
        *results, _ = [it.result(60) for it in futures]
    assert all(it == results[0] for it in results)
    assert [it[-1] for it in results[0]] == ["first", "second", f"old{lost.rank - 1}-2"]
    assert {it.changes for it in survivors} == {1}


def test_without_healing_a_loss_is_raised():
    ports = [Ports(), Ports()]
    group = Group(0, [f"127.0.0.1:{it.offered}" for it in ports], secret="shared")
    group.channel.links.close()
    with pytest.raises(PeerLost):
        group.barrier()


def test_a_parcel_keeps_every_kind_of_array():
    arrays = [
        np.array(True),
        np.zeros((0, 3)),
        np.arange(6).reshape(2, 3).T,
        np.array([1.5, np.nan], ml_dtypes.bfloat16),
        np.array([[b"\xff\x00", b""]], object),
        np.array(b"one", object),
        np.zeros((0, 2), object),
    ]
    found = parcels.unpack(parcels.pack({"arrays": arrays, "text": "é", "bytes": [b"\xff\x00", b""]}))
    assert (found["text"], found["bytes"]) == ("é", [b"\xff\x00", b""])
    assert [(it.dtype, it.shape, repr(it.tolist())) for it in found["arrays"]] == [
        (it.dtype, it.shape, repr(it.tolist())) for it in arrays
    ]
