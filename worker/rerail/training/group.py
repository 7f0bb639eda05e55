"""The ranks of a session, and how they agree. Every rank must make the same calls in the same order."""

import contextlib
import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import tensorflow as tf

from rerail.private import collectives
from rerail.protocol import Exit
from rerail.session.identity import Session

_GROUP_KEY = 7001
_SHORT_WORDS = 64
_SUM = {"merge_op": "Add", "final_op": "Id"}
_PEER_SIGNS = ("collective ops is aborted", "grpc", "/job:worker")


def lost_peer(error: BaseException | None) -> str | None:
    """Says so if `error`, or one that led to it, only shows that another rank has gone."""
    for _ in range(100):  # a chain of exceptions can be a circle
        lost = isinstance(error, (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError))
        if lost and any(sign in str(error).lower() for sign in _PEER_SIGNS):
            return f"lost touch with another rank: {str(error).strip().splitlines()[0][:200]}"
        error = error and (error.__cause__ or error.__context__)
    return None


class Group:
    def __init__(self, session: Session) -> None:
        self.rank, self.workers, self._channel = session.rank, session.workers, session.line
        self._keys = itertools.count(1)
        self._strategy: Any = None

    @property
    def strategy(self) -> Any:
        if self._strategy is None:
            self._strategy = collectives.make_strategy() if self.workers > 1 else tf.distribute.get_strategy()
        return self._strategy

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Around whatever waits for the other ranks. Losing one ends this trainer, out of the script's sight."""
        try:
            with self._channel.waiting_for_peers():
                yield
        except tf.errors.OpError as error:
            if self.workers > 1 and (lost := lost_peer(error)):
                self._channel.end(Exit(kind="peer", message=lost))
            raise

    def _collective(self, op: Any, **arguments: Any) -> np.ndarray:
        with self.together():
            return self._run(op, next(self._keys), **arguments)

    def _run(self, op: Any, key: int, **arguments: Any) -> np.ndarray:
        if op in (tf.raw_ops.CollectiveGatherV2, tf.raw_ops.CollectiveReduceV2):
            arguments["ordering_token"] = []
        with tf.device("CPU:0"):
            return np.asarray(op(group_size=self.workers, group_key=_GROUP_KEY, instance_key=key, **arguments))

    def gather(self, value: Any) -> list[Any]:
        """Each rank's JSON value, by rank. A short one takes one round and a longer one two."""
        if self.workers == 1:
            return [value]
        text = json.dumps(value).encode()
        rounds = self._gather_rows(np.concatenate([np.array([len(text)], "int32"), _words(text, _SHORT_WORDS)]))
        sizes, words = rounds[:, 0], rounds[:, 1:]
        if sizes.max() > 4 * _SHORT_WORDS:
            words = self._gather_rows(_words(text, sizes.max() // 4 + 1))
        return [json.loads(row.tobytes()[:size]) for row, size in zip(words, sizes, strict=True)]

    def _gather_rows(self, row: np.ndarray) -> np.ndarray:
        """TensorFlow orders a group's members by task name, as text (0, 1, 10, 11, 2), so each row names its rank."""
        rows = self._collective(tf.raw_ops.CollectiveGatherV2, input=np.insert(row, 0, self.rank)[None])
        return rows[np.argsort(rows[:, 0]), 1:]

    def barrier(self) -> None:
        self.gather(None)

    def total(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Sums over all ranks, in double precision."""
        flat = np.concatenate([np.zeros(1), *(np.ravel(array).astype("float64") for array in arrays)])
        if self.workers > 1:
            flat = self._collective(tf.raw_ops.CollectiveReduceV2, input=flat, **_SUM)
        parts = np.split(flat, np.cumsum([1, *(array.size for array in arrays)]))[1:-1]
        return [part.reshape(array.shape) for part, array in zip(parts, arrays, strict=True)]

    def count_meanwhile(self, votes: Sequence[int]) -> Future[np.ndarray]:
        """Sums over all ranks in another thread, so that it need not hold a step up."""
        future: Future[np.ndarray] = Future()
        own, key = np.array(votes, "int32"), next(self._keys)

        def count() -> None:
            try:
                future.set_result(self._run(tf.raw_ops.CollectiveReduceV2, key, input=own, **_SUM))
            except Exception as error:
                future.set_exception(error)

        if self.workers == 1:
            future.set_result(own)
        else:
            # Not a pool's thread, which the interpreter would wait for if the script left its loop early.
            threading.Thread(target=count, name="rerail-votes", daemon=True).start()
        return future

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        """Rank 0's array, bit for bit."""
        size = array.nbytes // 4 + 1
        if self.rank == 0:
            self._collective(tf.raw_ops.CollectiveBcastSendV2, input=_words(array.tobytes(), size))
            return array
        words = self._collective(tf.raw_ops.CollectiveBcastRecvV2, shape=[int(size)], T=tf.int32)
        return np.frombuffer(words.tobytes()[: array.nbytes], array.dtype).reshape(array.shape)


def _words(data: bytes, count: int) -> np.ndarray:
    return np.frombuffer(data[: 4 * count].ljust(4 * count, b"\0"), "int32")
