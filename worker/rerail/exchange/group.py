"""The ranks of a session, and the collectives that they run."""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import tensorflow as tf
from pydantic import BaseModel

from rerail.aliases import Json
from rerail.exchange import collectives, parcels
from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.buffers import Buffers
from rerail.exchange.channel import Channel
from rerail.exchange.links import Links
from rerail.exchange.peer_loss import peer_loss_behind
from rerail.exchange.transcript import Results
from rerail.private import host_calls
from rerail.private.patches import collective_keys
from rerail.private.patches.replacement import replaced

Record = TypeVar("Record", bound=BaseModel)

_STRATEGY_KEYS = 1000
"""So that under NCCL the collectives of a strategy that the script makes cannot be taken for this group's."""


class Group:
    """Every rank must make the same calls in the same order. If one of them is gone, a call waits for the run to
    heal or, where it cannot, raises `PeerLost`."""

    def __init__(
        self,
        rank: int = 0,
        peers: Sequence[str] = (),
        waiting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        *,
        secret: str = "",
        nccl: bool = False,
    ) -> None:
        """`peers` are the ranks' addresses as `TF_CONFIG` has them. The group's links use the next port of each.

        `waiting` is entered around each wait for the other ranks, which must prove that they hold `secret` too.
        With `nccl`, that sums a split step's large tensors.
        """
        self._rank, self.workers, self._waiting, self.nccl = rank, len(peers) or 1, waiting, nccl
        self._secret = secret
        if self.workers > 1:
            self.channel = Channel(_links(peers, rank, secret))
        self._step_error: Exception | None = None
        self._optional = False
        self.seconds = 0.0
        """How long this rank has been in collectives."""

    @property
    def rank(self) -> int:
        return self._rank

    def relink(self, peers: Sequence[str]) -> None:
        """To a group of the same size."""
        self.channel.links.discard()
        self.channel.links = _links(peers, self.rank, self._secret)

    @property
    def steady(self) -> bool:
        """False from a loss until it is healed."""
        return self.workers == 1 or self.channel.steady

    @property
    def healings(self) -> int:
        """It grows at the same place on all ranks."""
        return self.channel.healings if self.workers > 1 else 0

    def aside(self) -> contextlib.AbstractContextManager[None]:
        """Around work that a healing may cut short, and that its newcomer does not make up for."""
        return self.channel.aside() if self.workers > 1 else contextlib.nullcontext()

    @contextlib.contextmanager
    def optional(self) -> Iterator[None]:
        """Around work that the ranks share only to save time. In a healing, `gather` repeats this rank's value."""
        before, self._optional = self._optional, True
        try:
            yield
        finally:
            self._optional = before

    def make(self, kind: str, collective: Callable[[Links], Results]) -> Results:
        with self._waiting():
            return self._run(kind, collective)

    def _run(self, kind: str, collective: Callable[[Links], Results]) -> Results:
        started = time.monotonic()
        try:
            return self.channel.run(kind, collective)
        finally:
            self.seconds += time.monotonic() - started

    @functools.cached_property
    def strategy(self) -> tf.distribute.Strategy:
        if self.workers == 1:
            return tf.distribute.get_strategy()
        options = tf.distribute.experimental.CommunicationOptions(implementation="NCCL" if self.nccl else "AUTO")
        with replaced([collective_keys.first_key(_STRATEGY_KEYS)]):
            return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)

    @contextlib.contextmanager
    def running_step(self) -> Iterator[None]:
        """Around a traced step, or a step that the script makes itself."""
        try:
            with self._waiting():
                yield
        except tf.errors.OpError as error:
            own, self._step_error = self._step_error, None
            if own:
                raise own from None
            if self.workers > 1 and (lost := peer_loss_behind(error)):
                raise lost from error
            raise

    def in_step(self, collective: Callable[..., list[np.ndarray]], tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Has the step call `collective(links, *arrays)`, which returns an array of each one's type."""

        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            try:
                return self._run("step", lambda links: collective(links, *map(np.asarray, arrays)))
            except Exception as error:
                self._step_error = error  # TensorFlow keeps only its text
                raise

        if not tf.executing_eagerly():
            return host_calls.in_program_order(run, tensors)
        return list(map(tf.constant, self.make("step", lambda links: collective(links, *map(np.asarray, tensors)))))

    def gather(self, value: Json) -> list[Json]:
        """Each rank's value, by rank."""
        if self.workers == 1 or (self.channel.alone and not self.channel.transcript):
            return [value] * self.workers
        text = np.frombuffer(json.dumps(value).encode(), "uint8")
        with self.aside() if self._optional else contextlib.nullcontext():
            return [json.loads(it.tobytes()) for it in self.make("gather", lambda it: collectives.gather(it, text))]
        return [value] * self.workers

    def gather_packed(self, value: object) -> list[np.ndarray]:
        """Each rank's value, which may hold arrays, for `parcels.unpack`."""
        return self.make("gather", functools.partial(collectives.gather, own=parcels.pack(value)))

    def gather_records(self, record: Record) -> list[Record]:
        return [type(record).model_validate(each) for each in self.gather(record.model_dump())]

    def from_rank_zero(self, value: Json) -> Json:
        return self.gather(None if self.rank else value)[0]

    def barrier(self) -> None:
        self.gather(None)

    def deal(self, parts: Sequence[bytes]) -> list[bytes]:
        """Sends each rank its part, and returns what each has sent to this one. In a healing that is nothing."""
        if self.workers == 1:
            return list(parts)
        arrays = [np.frombuffer(it, "uint8") for it in parts]
        with self.aside():
            return [it.tobytes() for it in self.make("deal", lambda links: collectives.deal(links, arrays))]
        return []

    def total(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Sums over all ranks, in double precision."""
        flat = np.concatenate([np.zeros(1), *map(np.ravel, arrays)], dtype="float64", casting="unsafe")
        if self.workers > 1:
            (flat,) = self.make("total", lambda links: [collectives.total(links, flat, Buffers())])
        parts = np.split(flat, np.cumsum([1, *(array.size for array in arrays)]))[1:-1]
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        """Rank 0's array, bit for bit."""
        return self.make("broadcast", lambda links: [collectives.broadcast(links, array)])[0]

    def tally(self, ballot: Ballot) -> Tally:
        """Counts ballots after a step that has no exchange for them to travel in."""
        return Tally.of(self.total([ballot.vector(self.rank, self.workers)])[0])

    def close(self) -> None:
        if self.workers > 1:
            self.channel.links.close()


def _links(peers: Sequence[str], rank: int, secret: str) -> Links:
    addresses = [it.rpartition(":") for it in peers]
    return Links([(host.strip("[]"), int(port) + 1) for host, _, port in addresses], rank, secret)
