"""Healing at the level of single collectives, with real links and a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from rerail.agent.ports import Ports
from rerail.exchange import collectives, parcels
from rerail.exchange.group import Group
from rerail.exchange.peer_loss import PeerLost
from rerail.exchange.transcript import Transcript
from rerail.healing import meeting
from rerail.healing.backup import Backup
from rerail.rundir.records import Manifest

MANIFEST = Manifest(session="0001-aaaaaa", step=1, stage=0, epoch=0, batch=1, finished=False, workers=3, created=0)


class Mender:
    def __init__(self, group, peers, *, survivor):
        self.group, self.peers, self.memory = group, peers, meeting.Memory()
        if survivor:
            self.memory.backup, self.memory.since = Backup(MANIFEST, {}, None, [], {}, 0), Transcript(1 << 20)
        group.channel.mender, group.channel.transcript = self, self.memory.since

    def mend(self, lost):
        self.group.relink(self.peers)
        meeting.meet(self.group.channel.links, self.memory)

    def note_healed(self):
        pass

    def give_up(self, reason):
        raise AssertionError(reason)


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
        Mender(group, new, survivor=True)
        return rounds(group, "old")

    def die_and_return():
        lost.gather("first")
        part, others = np.frombuffer(b'"second"', "uint8"), dict.fromkeys(range(lost.rank))
        lost.channel.links.swap(collectives._Purpose.GATHER, {1: part}, others)
        lost.channel.links.swap(collectives._Purpose.GATHER, {}, {1: None})  # rank 1 has begun the third
        lost.close()
        group = Group(lost.rank, new, secret="shared")
        meeting.meet(group.channel.links, memory := Mender(group, new, survivor=False).memory)
        group.channel.transcript, group.channel.steady = memory.since, False
        return rounds(group, "new")

    with ThreadPoolExecutor(workers) as pool:
        futures = [*(pool.submit(survive, it) for it in survivors), pool.submit(die_and_return)]
        results = [it.result(60) for it in futures]
    assert all(it == results[0] for it in results)
    assert [it[-1] for it in results[0]] == ["first", "second", f"new{lost.rank}-2"]
    assert {it.healings for it in survivors} == {1}


def test_without_healing_a_loss_is_raised_even_aside():
    ports = [Ports(), Ports()]
    group = Group(0, [f"127.0.0.1:{it.offered}" for it in ports], secret="shared")
    group.close()
    with pytest.raises(PeerLost), group.aside():
        group.barrier()


def test_a_transcript_grows_past_its_limit_by_what_is_allowed_and_stays_lost_once_it_is():
    transcript = Transcript(10_000)
    for more, whole in ((0, True), (10_000, True), (10_000, True), (5_000, False), (10**9, False)):
        transcript.allow(more)
        transcript.add("sum", [np.zeros(1000)])
        assert (transcript.whole, len(transcript.entries)) == (whole, whole * transcript.position)


def test_a_transcript_that_outgrows_its_limit_frees_its_memory():
    transcript = Transcript(10_000)
    for whole in (True, True, False, False):
        transcript.add("step", [np.zeros(4000, "uint8")])
        assert (transcript.whole, bool(transcript.entries), transcript.has_next) == (whole, whole, False)


def test_a_step_that_computes_in_place_does_not_change_the_transcript():
    survivor, newcomer, result = Transcript(10_000), Transcript(10_000), np.ones(4)
    survivor.add("step", [result])
    result *= 2
    newcomer.extend(survivor.entries)
    newcomer.take_next()[1][0] *= 3
    assert newcomer.entries[0][1][0].tolist() == [1] * 4


def test_a_parcel_keeps_every_kind_of_array():
    arrays = [
        np.array(True),
        np.zeros((0, 3)),
        np.arange(6).reshape(2, 3).T,
        np.array([1.5, np.nan], ml_dtypes.bfloat16),
        np.array([[b"\xff\x00", b""]], object),
    ]
    found = parcels.unpack(parcels.pack({"arrays": arrays, "text": "é"}))
    assert found["text"] == "é"
    assert [(it.dtype, it.shape, repr(it.tolist())) for it in found["arrays"]] == [
        (it.dtype, it.shape, repr(it.tolist())) for it in arrays
    ]
