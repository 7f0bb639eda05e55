"""Healing at the level of single collectives, with real links and a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from rerail.agent.ports import Ports
from rerail.exchange import collectives, parcels
from rerail.exchange.group import Group
from rerail.exchange.peer_loss import PeerLost
from rerail.messages import Heal, Launch, Stranded
from rerail.protocol import Assignment, Settings
from rerail.session.identity import Session


def healing_group(rank, peers):
    assignment = Assignment(session="0001-aaaaaa", rank=rank, peers=tuple(peers))
    launch = Launch(
        settings=Settings(directory=""),
        assignment=assignment,
        secret="shared",
        backend_is_set=False,
        scratch="",
        temporary="",
    )
    group = Group.of(session := Session(launch))
    group.healer.set_obstacle(None)
    return group, session


def rounds(group, name):
    return [group.gather(f"{name}{group.rank}-{number}") for number in range(3)]


@pytest.mark.parametrize("workers", [3, 12])
def test_a_collective_that_one_survivor_has_completed_counts_for_all(workers, monkeypatch):
    """The last rank's part of the second gather reaches rank 1 alone."""
    ports = [Ports() for _ in range(2 * workers)]
    for port in ports:
        port.address = f"127.0.0.1:{port.offered}"
    old, new = ([own.address for own in ports[start::2]] for start in (0, 1))
    *survivors, (lost, _) = (healing_group(rank, old) for rank in range(workers))
    monkeypatch.setenv("RERAIL_SESSION", "")

    def survive(group, session):
        def order_healing(message):
            if isinstance(message, Stranded):
                healing = {"peers": tuple(new), "survivors": tuple(range(lost.rank)), "absent": (lost.rank,)}
                session.line.orders.add(Heal(assignment=session.assignment.but(session="0002-bbbbbb", **healing)))

        session.line.send = order_healing
        return rounds(group, "old")

    def die():
        lost.gather("first")
        part, others = parcels.pack("second"), dict.fromkeys(range(lost.rank))
        lost.channel.links.swap(collectives._Purpose.GATHER, {1: part}, others)
        lost.channel.links.swap(collectives._Purpose.GATHER, {}, {1: None})  # rank 1 has begun the third
        lost.channel.links.close()

    with ThreadPoolExecutor(workers) as pool:
        futures = [*(pool.submit(survive, *survivor) for survivor in survivors), pool.submit(die)]
        *results, _ = [future.result(60) for future in futures]
    assert all(result == results[0] for result in results)
    assert [gathered[-1] for gathered in results[0]] == ["first", "second", f"old{lost.rank - 1}-2"]
    assert {group.changes for group, _ in survivors} == {1}


def test_without_healing_a_loss_is_raised():
    ports = [Ports(), Ports()]
    group = Group(0, [f"127.0.0.1:{port.offered}" for port in ports], secret="shared")
    group.channel.links.close()
    with pytest.raises(PeerLost):
        group.barrier()


def test_a_parcel_keeps_the_values_of_an_array_in_the_other_byte_order():
    swapped = np.array([1.5, -2], np.dtype("float32").newbyteorder())
    assert parcels.unpack(parcels.pack(swapped)).tolist() == [1.5, -2]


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
    assert [(array.dtype, array.shape, repr(array.tolist())) for array in found["arrays"]] == [
        (array.dtype, array.shape, repr(array.tolist())) for array in arrays
    ]
