"""Python's streams as input: a generator, a torch DataLoader, and Grain.

Neither library is imported here. A script that passes one of their objects has done that.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rerail.aliases import Input, Nest
from rerail.feeds import rows
from rerail.feeds.journal import READ, Journal
from rerail.feeds.position import Position
from rerail.feeds.reader import Reader, Result, seeded
from rerail.feeds.streamed import Streamed
from rerail.objects import digests, randomness
from rerail.objects.attributes import Attributes


def _derives_from(x: Input, library: str, *names: str) -> bool:
    return any(base.__name__ in names and digests.package_of(base) == library for base in type(x).__mro__)


def is_torch(x: Input) -> bool:
    return _derives_from(x, "torch", "DataLoader")


def is_grain(x: Input) -> bool:
    return _derives_from(x, "grain", "MapDataset", "IterDataset", "DataLoader")


class Generator(Streamed):
    """A generator can be read only once, so it has one pass."""

    rewinds = False
    replay_reason = reads_all = "it is a generator"

    def __init__(self, generator: Iterator[Nest], reader: Reader) -> None:
        super().__init__(reader)
        self._generator = generator
        self._first = super().next_whole()

    def batches(self) -> Iterator[Nest]:
        return self._generator

    def open(self, number: int) -> None:
        """The generator goes on from where it is."""

    def next_whole(self) -> Nest:
        return super().next_whole() if self._index else self._first

    def call_seeded(self, index: int, function: Callable[[], Result]) -> Result:
        return seeded(self.reader.seed_of(index + 1), function)


class _Loader(Streamed):
    """An object that gives a new iterator for each pass."""

    journal: Journal

    def __init__(self, loader: Any, reader: Reader) -> None:
        super().__init__(reader)
        self._loader: Iterable[Nest] = loader
        self.journal = Journal()

    def batches(self) -> Iterator[Nest]:
        return iter(self._loader)

    def _first_batch_repeats(self, *, reseeded: bool = False) -> bool:
        """Whether two passes begin alike. This also keeps a first batch, which tells the batches' type."""
        seen = set()
        for number in (-1, -2 if reseeded else -1):
            self.open(number)
            if (first := self.next_whole()) is not None:
                self._first = first
                seen.add(rows.fingerprint(first))
        self.close()
        return len(seen) < 2

    def open(self, number: int) -> None:
        self.close()
        super().open(number)

    def read(self) -> rows.Batch | None:
        batch = super().read()
        self.journal.note_read(self._number, None, self._index - 1)
        return batch

    def resume(self, position: Position, state: bytes | None) -> Nest:
        if not position.has_journal:
            return super().resume(position, None)
        reads = [entry for entry in position.journal or () if entry[0] == READ and self.journal.repeats_reads]
        for _, number, _, start, stop in reads:
            if not start:
                self.open(number)
            self.read_on(position, stop - start)
        if self._number != position.number:
            self.open(position.number)
        self._try_to_restore(state)
        self._index = position.index
        self.journal.restore(position)
        return None

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if hasattr(iterator, "close"):
            iterator.close()


class TorchLoader(_Loader):
    """All its generators are seeded for each pass, so that it shuffles alike on every rank and in every session."""

    replay_reason = reads_all = "it is a torch DataLoader"

    def __init__(self, loader: Any, reader: Reader) -> None:
        super().__init__(loader, reader)
        with contextlib.suppress(TypeError):  # an IterableDataset need not have a length
            self.size = self.length = len(loader)
        self.attributes = Attributes(loader)
        self.journal.repeats_reads = not self._first_batch_repeats() or any(self.attributes.changes())

    def batches(self) -> Iterator[Nest]:
        return iter(copy.copy(self._loader))  # or persistent workers would carry their generators into the next pass

    def call_seeded(self, index: int, function: Callable[[], Result]) -> Result:
        loader: Any = self._loader
        samplers = loader.sampler, loader.batch_sampler
        holders = loader, *samplers, *(getattr(sampler, "sampler", None) for sampler in samplers)
        torch = sys.modules["torch"]
        found = [torch.default_generator, *(getattr(holder, "generator", None) for holder in holders)]
        states = {generator: generator.get_state() for generator in found if isinstance(generator, torch.Generator)}
        for number, generator in enumerate(states):
            generator.manual_seed(randomness.derive(self.seed, index, number))
        try:
            return super().call_seeded(index, function)
        finally:
            for generator, state in states.items():
                generator.set_state(state)


class Grain(_Loader):
    """A Grain pipeline, whose iterators can save their state."""

    replay_reason = None
    reads_all = "it is a Grain pipeline"

    def __init__(self, loader: Any, reader: Reader) -> None:
        super().__init__(loader, reader)
        if _derives_from(loader, "grain", "MapDataset"):
            self.endless = len(loader) == sys.maxsize
            self.size = None if self.endless else len(loader)  # not the length, since a filter leaves some out
            # Threads would draw from the script's random generators in any order, so they read only what draws nothing.
            options = sys.modules.get("grain.python", sys.modules["grain"]).ReadOptions
            self._loader = loader.to_iter_dataset(options(num_threads=0, prefetch_buffer_size=0))
            if self._first_batch_repeats(reseeded=True):
                self._loader = loader
                return
        if not self._first_batch_repeats():
            self.journal.repeats_reads = True
            self.replay_reason = "its Grain pipeline gives other batches each time that it is read"
