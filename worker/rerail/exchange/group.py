"""The ranks of a session, and the collectives that they run."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self, TypeVar, overload

import numpy as np
import tensorflow as tf

from rerail import typed
from rerail.aliases import Intact, Parsed
from rerail.errors import RerailError
from rerail.exchange import collective_keys, collectives, host_calls, parcels
from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.buffers import Buffers
from rerail.exchange.channel import Channel, Regrouped, Results
from rerail.exchange.healer import Healer
from rerail.exchange.links import Links, OutOfStepError
from rerail.exchange.notes import Notes
from rerail.exchange.peer_loss import PeerLost, peer_loss_behind
from rerail.frameworks.replacement import replaced
from rerail.session.identity import Session
from rerail.split.slices import Portion
from rerail.typed import Typed

T = TypeVar("T")
Record = TypeVar("Record", bound=Typed)

_STRATEGY_KEYS = 1000
"""So that under NCCL the collectives of a strategy that the script makes cannot be taken for this group's."""


class Group:
    """Every member must make the same calls in the same order. If one of them is gone, the others go on without it or,
    where they cannot, raise `PeerLost`.

    A member's *seat* is its place among those that are present. A newcomer is the only member until it has joined.
    """

    def __init__(
        self,
        rank: int | Callable[[], int] = 0,
        peers: Sequence[str] = (),
        waiting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        *,
        secret: str = "",
        nccl: bool = False,
        slices: int | None = None,
    ) -> None:
        """`peers` are the ranks' addresses as `TF_CONFIG` has them. A newcomer gives a function for its `rank`.

        `waiting` is entered around each wait for the other ranks, which must prove that they hold `secret` too.
        With `nccl`, that sums a split step's large tensors.
        """
        self._rank, self.size, self.waiting, self.nccl = rank, len(peers) or 1, waiting, nccl
        self.slices = slices or self.size
        links = Links() if callable(rank) or not peers else Links.between(peers, range(self.size), rank, secret)
        self.channel = Channel(links)
        self.notes = Notes(self.channel)
        self.healer: Healer | None = None
        self.changes = 0
        """How often the members have changed. It grows at the same place on all of them."""
        self._deal(() if callable(rank) else range(self.size))
        self._step_error: Exception | None = None
        self.seconds = 0.0
        """How long this rank has been in collectives."""

    @classmethod
    def of(cls, session: Session) -> Self:
        """A trainer's group, which heals if the run's settings allow that."""
        group = cls(
            (lambda: session.rank) if session.is_newcomer else session.rank,
            session.assignment.peers if session.assignment else (),
            session.line.waiting_for_peers,
            secret=session.secret,
            nccl=session.settings.exchange == "nccl",
            slices=session.slices,
        )
        if group.size > 1 and session.settings.heal:
            group.healer = Healer(session, group.channel, group.notes, group.members)
            session.line.orders.pass_healings_to(group.healer.hear)
        elif group.size > 1:
            session.line.report(no_healing="healing is off")
        if group.nccl:
            group.rule_out_healing("NCCL cannot take in a new rank")
        return group

    @property
    def rank(self) -> int:
        return self._rank() if callable(self._rank) else self._rank

    @property
    def alone(self) -> bool:
        """Whether this is a newcomer that has not joined."""
        return not self.members

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, and has joined."""
        return not self.alone and self.rank == 0

    def cut_into(self, slices: int | None) -> None:
        """For a process that learns of its run only at its first `fit`."""
        self.slices = slices or self.size
        self._deal(self.members)

    def _deal(self, ranks: Sequence[int]) -> None:
        self.members, self.workers, self.seat = ranks, len(ranks) or 1, ranks.index(self.rank) if ranks else 0
        portions = [Portion.of(seat, self.workers, self.slices) for seat in range(self.workers)]
        self.portion, self.blocks = portions[self.seat], [portion.blocks() for portion in portions]

    def require_a_slice_each(self, reason: str) -> None:
        """For work that is defined by the ranks, and not by the slices."""
        if self.slices != self.size:
            raise RerailError(f"{reason}, so the run cannot have {self.slices} slices on {self.size} workers")

    def require_all(self, reason: str) -> None:
        """From now on no rank can stand in for another."""
        if self.healer:
            self.healer.require_all(reason)

    def rule_out_healing(self, reason: str) -> None:
        """From now on any loss means a restart."""
        if self.healer:
            self.healer.rule_out(reason)

    def make(self, collective: Callable[[Links], Results], *, heals: bool = True) -> Results:
        """Raises `Regrouped` if the members have changed."""

        def attempt() -> Results:
            if heals and not self.channel.has_caught_up and self._settle():
                raise Regrouped
            return self.channel.run(collective, keep=heals and bool(self.healer))

        started = time.monotonic()
        try:
            return self.mending(attempt, heals=heals)
        finally:
            self.seconds += time.monotonic() - started

    def mending(self, action: Callable[[], T], *, heals: bool = True) -> T:
        """Runs an action that uses the links. If a rank is lost meanwhile, it runs again on the survivors' new ones."""
        with self.waiting(), self.channel.in_use():
            while True:
                try:
                    return action()
                except PeerLost as lost:
                    if not (heals and self.healer):
                        raise
                    self.healer.mend(lost)

    def awaits_newcomers(self) -> bool:
        """At the start of a step: whether the survivors must now `take_in` newcomers."""
        self._settle()
        return bool(self.healer and self.healer.state.phase == "awaiting")

    def take_in(self, parcel: Mapping[str, object] | None) -> None:
        """Every survivor calls this. The first gives the `parcel` with its state."""
        assert self.healer
        if self.healer.hand_over(parcel):
            self._change_members(self.healer.state.members)

    def take_place(self) -> None:
        """Makes a newcomer a member."""
        assert self.healer
        self.healer.take_place()
        self._change_members(self.healer.state.members)

    def _settle(self) -> bool:
        if not (self.healer and self.healer.settle()):
            return False
        self._change_members(self.healer.state.members)
        return True

    def _change_members(self, ranks: Sequence[int]) -> None:
        self.changes += 1
        self._deal(ranks)

    def _with_any_members(self, collective: Callable[[Links], Results]) -> Results:
        while True:
            with contextlib.suppress(Regrouped):
                return self.make(collective)

    @functools.cached_property
    def strategy(self) -> tf.distribute.Strategy:
        if self.size == 1:
            return tf.distribute.get_strategy()
        options = tf.distribute.experimental.CommunicationOptions(implementation="NCCL" if self.nccl else "AUTO")
        with replaced([collective_keys.first_key(_STRATEGY_KEYS)]):
            return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)

    @contextlib.contextmanager
    def running_step(self) -> Iterator[None]:
        """Around a traced step, or a step that the script makes itself."""
        try:
            with self.waiting():
                yield
        except tf.errors.OpError as error:
            own, self._step_error = self._step_error, None
            if own:
                raise own from None
            if self.size > 1 and (lost := peer_loss_behind(error)):
                raise lost from error
            raise

    def in_step(self, collective: Callable[..., list[np.ndarray]], tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Has the step call `collective(links, *arrays)`, which returns an array of each one's type."""

        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            try:
                return self.make(lambda links: collective(links, *map(np.asarray, arrays)), heals=False)
            except Exception as error:
                self._step_error = error  # TensorFlow keeps only its text
                raise

        if not tf.executing_eagerly():
            return host_calls.in_program_order(run, tensors)
        return list(map(tf.constant, run(*tensors)))

    @overload
    def gather(self, value: Intact) -> list[Intact]: ...
    @overload
    def gather(self, value: object) -> list[Parsed]: ...
    def gather(self, value: object) -> list[Parsed]:
        """Each member's value, by seat."""
        return [value] if self.size == 1 else list(map(parcels.unpack, self.gather_packed(value)))

    def gather_packed(self, value: object) -> list[np.ndarray]:
        """Each member's value, which may hold arrays, for `parcels.unpack`."""
        return self._with_any_members(functools.partial(collectives.gather, own=parcels.pack(value)))

    def gather_records(self, record: Record) -> list[Record]:
        records = []
        for seat, each in enumerate(self.gather(record)):
            if not isinstance(each, dict) and seat != self.seat:
                raise OutOfStepError.between(*sorted((seat, self.seat)))
            records.append(typed.read(type(record), each))
        return records

    def from_rank_zero(self, value: object) -> Parsed:
        return self.gather(None if self.seat else value)[0]

    def barrier(self) -> None:
        self.gather(None)

    def deal(self, parts: Sequence[bytes]) -> list[bytes]:
        """Sends each member its part, and returns what each has sent to this one. That is nothing if they change.

        Each gets something else, so a survivor cannot take it from another. It counts once all have got theirs.
        """
        if self.size == 1:
            return list(parts)
        arrays, received, changes = [np.frombuffer(part, "uint8") for part in parts], Results(), self.changes

        def swap(links: Links) -> Results:
            received[:] = collectives.deal(links, arrays)
            collectives.barrier(links)
            return []

        with contextlib.suppress(Regrouped):
            self.make(swap)
        return [part.tobytes() for part in received] if changes == self.changes else []

    def total(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Sums over all members, in double precision."""
        flat = np.concatenate([np.zeros(1), *map(np.ravel, arrays)], dtype="float64", casting="unsafe")
        if self.size > 1:
            (flat,) = self.make(lambda links: [collectives.total(links, flat, Buffers())])
        parts = np.split(flat, np.cumsum([1, *(array.size for array in arrays)]))[1:-1]
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def tally(self, ballot: Ballot) -> Tally:
        """Counts ballots after a step that has no exchange for them to travel in."""
        return Tally.of(self.total([ballot.vector(self.seat, self.workers)])[0])
