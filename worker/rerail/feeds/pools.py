"""Reading a PyDataset's batches with its `workers`: threads, or processes that are forked for each epoch."""

import contextlib
import contextvars
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing.process import BaseProcess
from operator import getitem
from typing import Any, NamedTuple

import keras

from rerail.feeds.reader import seeded
from rerail.objects import randomness

_STUCK_SECONDS, _STUCK_READS = 30, 100
_given = contextvars.ContextVar[Mapping[str, Any]]("given")
_forked: tuple[keras.utils.PyDataset, Callable[[], object], object]
"""In a reading process: the dataset, the function that stamps its attributes, and the stamp at the fork."""


class Options(NamedTuple):
    """How a PyDataset wants to be read, under Keras's names."""

    workers: int = 1
    use_multiprocessing: bool = False
    max_queue_size: int = 10

    @property
    def parallel(self) -> bool:
        return self.workers > 1 or (self.workers > 0 and self.use_multiprocessing)


class Request(NamedTuple):
    """A batch to read: its index in the dataset, and the seed of the global generators meanwhile."""

    item: int
    seed: int


@contextlib.contextmanager
def given_to_call(options: Mapping[str, Any]) -> Iterator[None]:
    """In Keras 2 the options are arguments of `fit` and `evaluate`."""
    token = _given.set(options)
    try:
        yield
    finally:
        _given.reset(token)


def options_of(dataset: keras.utils.PyDataset) -> Options:
    """A PyDataset that has not called its base's `__init__` has the defaults. Asking it would make Keras warn."""
    own = {name: vars(dataset)[f"_{name}"] for name in Options._fields if f"_{name}" in vars(dataset)}
    return Options(**(own if hasattr(type(dataset), "workers") else _given.get({})))


def read(dataset: keras.utils.PyDataset, request: Request) -> object:
    return seeded(request.seed, lambda: dataset[request.item])


class Pool:
    """Gives what reading each batch alone, with its own seed, would give.

    A process seeds its own generators, and reads on during the steps. Threads share the global ones, with each other
    and with the callbacks. So they read only while the training thread waits, and not at all once they have drawn.
    """

    def __init__(
        self,
        dataset: keras.utils.PyDataset,
        options: Options,
        stamp: Callable[[], object],
        remark: Callable[[str], None],
        read_seconds: float,
    ):
        """`read_seconds` is what one read has taken."""
        self._patience = max(_STUCK_SECONDS, _STUCK_READS * read_seconds)
        self._dataset, self._options, self._stamp, self._remark = dataset, options, stamp, remark
        self._forks = options.parallel and options.use_multiprocessing
        self._threaded = options.parallel and not self._forks
        self._processes: ProcessPoolExecutor | None = None
        self._children: set[BaseProcess] = set()
        self._reading: dict[Request, Future[tuple[object, bool]]] = {}
        self.changed_a_copy = False
        """Whether a read has changed the attributes in its process, where no later read can be trusted."""

    @property
    def at_once(self) -> int:
        """How many batches `read` should be asked for. All ranks must agree, also where one has lost its processes."""
        return 1 if self._options.use_multiprocessing else self.ahead

    @property
    def ahead(self) -> int:
        return max(1, self._options.max_queue_size) if self._options.parallel else 1

    def read(self, wanted: list[Request], later: list[Request]) -> list[object]:
        """None for a batch whose read has failed. `later` will be wanted next."""
        if self._forks:
            return self._from_processes(wanted, later)
        if self._threaded:
            with randomness.preserved(), ThreadPoolExecutor(self._options.workers, "rerail-reads") as threads:
                before = randomness.capture()
                batches = list(threads.map(lambda request: _or_none(getitem, self._dataset, request.item), wanted))
                if randomness.is_at(before):
                    return batches
            self._threaded = False
            self._remark(
                "draws from NumPy's or Python's global generator, which threads would share in any order, so one "
                "thread reads it: set use_multiprocessing=True for its `workers` to read at once"
            )
        return [_or_none(read, self._dataset, request) for request in wanted]

    def _from_processes(self, wanted: list[Request], later: list[Request]) -> list[object]:
        if wanted and not self._processes:
            context = multiprocessing.get_context("fork")
            self._processes = ProcessPoolExecutor(self._options.workers, context, _begin, (self._dataset, self._stamp))
        others = set(multiprocessing.active_children())
        with contextlib.suppress(BrokenExecutor):
            for request in (*wanted, *later):
                if self._processes and request not in self._reading:
                    self._reading[request] = self._processes.submit(_read_forked, request)
        futures = [self._reading.pop(request, None) for request in wanted]
        self._children |= set(multiprocessing.active_children()) - others
        stuck = wait(list(filter(None, futures)), self._patience).not_done
        if stuck or any(future is None or isinstance(future.exception(), BrokenExecutor) for future in futures):
            self.close()
            self._forks = False
            self._remark(
                "has lost a reading process, perhaps for lack of memory or to TensorFlow ops, which hang after a fork, "
                "so the training thread reads it"
            )
            return [None] * len(wanted)
        results = [future.result() if future and not future.exception() else (None, False) for future in futures]
        self.changed_a_copy |= any(changed for _, changed in results)
        return [batch for batch, _ in results]

    def close(self) -> None:
        """The next read forks new processes, which see the dataset as it is then."""
        processes, self._processes, self._reading, self.changed_a_copy = self._processes, None, {}, False
        while self._children:
            self._children.pop().kill()
        if processes:
            processes.shutdown(cancel_futures=True)


def _or_none(function: Callable[..., object], *arguments: object) -> object:
    try:
        return function(*arguments)
    except Exception:
        return None


def _begin(dataset: keras.utils.PyDataset, stamp: Callable[[], object]) -> None:
    global _forked
    _forked = dataset, stamp, stamp()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """This process holds copies of the trainer's sockets, whose closing tells the peers that the trainer is gone."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _read_forked(request: Request) -> tuple[object, bool]:
    dataset, stamp, first = _forked
    return read(dataset, request), stamp() != first
