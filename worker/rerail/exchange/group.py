"""The ranks of a session, and the collectives that they run between steps."""

import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
import tensorflow as tf
from pydantic import BaseModel

from rerail.aliases import Json
from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.peer_loss import LOSS_CODES, PeerLost, peer_loss_behind
from rerail.private import collective_server
from rerail.private.patches import collective_keys
from rerail.private.patches.replacement import replaced

Record = TypeVar("Record", bound=BaseModel)

_GROUP_KEY = 7001
_STRATEGY_KEYS = 1000
"""So that the collectives of a strategy that the script makes itself cannot be taken for this group's."""
_SHORT_WORDS = 64
_GATHER = functools.partial(tf.raw_ops.CollectiveGatherV2, ordering_token=[])
_SUM = functools.partial(tf.raw_ops.CollectiveReduceV2, ordering_token=[], merge_op="Add", final_op="Id")


def listen(peers: Sequence[str], rank: int) -> None:
    """Makes this process reachable for its peers, from the script's first op on."""
    collective_server.configure(peers, rank)


class Group:
    """Every rank must make the same calls in the same order. Each call raises `PeerLost` if one of them is gone."""

    def __init__(
        self,
        rank: int = 0,
        workers: int = 1,
        waiting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """`waiting` is entered around each wait for the other ranks."""
        self.rank, self.workers, self._waiting = rank, workers, waiting
        self._keys = itertools.count(1)

    @functools.cached_property
    def strategy(self) -> tf.distribute.Strategy:
        if self.workers == 1:
            return tf.distribute.get_strategy()
        with replaced([collective_keys.first_key(_STRATEGY_KEYS)]):
            return tf.distribute.MultiWorkerMirroredStrategy()

    @contextlib.contextmanager
    def running_step(self) -> Iterator[None]:
        """Around the script's code, where that runs collectives of the strategy's."""
        try:
            with self._waiting():
                yield
        except tf.errors.OpError as error:
            if self.workers > 1 and (lost := peer_loss_behind(error)):
                raise lost from error
            raise

    def gather(self, value: Json) -> list[Json]:
        """Each rank's value, by rank. A short one takes one round and a longer one two."""
        if self.workers == 1:
            return [value]
        text = json.dumps(value).encode()
        first = self._gather_rows(np.concatenate([np.array([len(text)], "int32"), _words(text, _SHORT_WORDS)]))
        sizes, words = first[:, 0], first[:, 1:]
        if sizes.max() > 4 * _SHORT_WORDS:
            words = self._gather_rows(_words(text, sizes.max() // 4 + 1))
        return [json.loads(row.tobytes()[:size]) for row, size in zip(words, sizes, strict=True)]

    def gather_records(self, record: Record) -> list[Record]:
        return [type(record).model_validate(each) for each in self.gather(record.model_dump())]

    def from_rank_zero(self, value: Json) -> Json:
        return self.gather(None if self.rank else value)[0]

    def barrier(self) -> None:
        self.gather(None)

    def total(self, arrays: list[np.ndarray], dtype: str = "float64") -> list[np.ndarray]:
        """Sums over all ranks."""
        flat = np.concatenate([np.zeros(1), *map(np.ravel, arrays)], dtype=dtype, casting="unsafe")
        if self.workers > 1:
            flat = self._wait_for(_SUM, input=flat)
        parts = np.split(flat, np.cumsum([1, *(array.size for array in arrays)]))[1:-1]
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        """Rank 0's array, bit for bit."""
        size = array.nbytes // 4 + 1
        if self.rank == 0:
            self._wait_for(tf.raw_ops.CollectiveBcastSendV2, input=_words(array.tobytes(), size))
            return array
        words = self._wait_for(tf.raw_ops.CollectiveBcastRecvV2, shape=[int(size)], T=tf.int32)
        return np.frombuffer(words.tobytes()[: array.nbytes], array.dtype).reshape(array.shape)

    def start_tally(self, ballot: Ballot) -> Future[Tally]:
        """Counts ballots in another thread, beside a step that rerail has not traced and so cannot add them to."""
        tally: Future[Tally] = Future()
        key = next(self._keys)

        def count() -> None:
            try:
                sums = self._run(_SUM, key, input=np.array(ballot, "int32"))
                tally.set_result(Tally.of(sums.tolist(), self.workers))
            except Exception as error:
                tally.set_exception(error)

        if self.workers == 1:
            tally.set_result(Tally.of(ballot, 1))
        else:
            # Not a pool's thread, which the interpreter would wait for if the script left its loop early.
            threading.Thread(target=count, name="rerail-votes", daemon=True).start()
        return tally

    def _gather_rows(self, row: np.ndarray) -> np.ndarray:
        """TensorFlow orders a group's members by task name, as text (0, 1, 10, 11, 2), so each row names its rank."""
        rows = self._wait_for(_GATHER, input=np.insert(row, 0, self.rank)[None])
        return rows[np.argsort(rows[:, 0]), 1:]

    def _wait_for(self, op: Callable[..., tf.Tensor], **arguments: object) -> np.ndarray:
        with self._waiting():
            return self._run(op, next(self._keys), **arguments)

    def _run(self, op: Callable[..., tf.Tensor], key: int, **arguments: object) -> np.ndarray:
        try:
            with tf.device("CPU:0"):
                return np.asarray(op(group_size=self.workers, group_key=_GROUP_KEY, instance_key=key, **arguments))
        except LOSS_CODES as error:
            raise PeerLost(error) from error


def _words(data: bytes, count: int) -> np.ndarray:
    """Collectives take numbers, so bytes travel as 32-bit words."""
    return np.frombuffer(data[: 4 * count].ljust(4 * count, b"\0"), "int32")
