"""A Dataset of global batches whose maps the workers share between them."""

import dataclasses
import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor

import tensorflow as tf

from rerail.aliases import Leaf, Nest
from rerail.feeds import rows, turns
from rerail.feeds.position import Position
from rerail.feeds.reader import Reader
from rerail.feeds.tfdata.datasets import GlobalDataset
from rerail.feeds.tfdata.mapper import Mapper
from rerail.feeds.tfdata.postponed import Parts
from rerail.objects import randomness

_EARLIER_VERSION = "this stage was saved by a version of rerail, or of the script, in which each did"


class PostponedDataset(GlobalDataset):
    """Every worker reads the raw batches, as they are before the maps, and a thread maps its part of the next few.

    That part is its rows of each, or, where the maps may combine rows, all of every Nth. The position is that of the
    raw batches, so it is the same on all ranks and for any number of them.
    """

    def __init__(self, dataset: tf.data.Dataset, parts: Parts, reader: Reader) -> None:
        assert parts.maps
        super().__init__(dataset, reader, iterated=parts.raw, reads_all=parts.obstacle)
        self._mapper = Mapper(parts.maps, parts.raw.element_spec, dataset.options())
        self._keeps_rows_apart = parts.maps.keep_rows_apart
        self._thread = ThreadPoolExecutor(1, "rerail-maps")
        self._postpones = self._whole_due = True
        self._used = 0
        """The number in its pass of the first raw batch in `_ahead`."""
        self._ended = False
        self._error: tf.errors.OpError | None = None
        """The error of the raw batch after `_ahead`, which training may never come to."""
        self._mapping: dict[int, Future[Nest]] = {}
        self._dealt: dict[int, rows.Batch | None] = {}
        self._portion = reader.portion()
        """The slices for which rows are being mapped."""
        self._raw_seconds = 0.0

    @property
    def _by_rows(self) -> bool:
        return self._keeps_rows_apart or self.reader.group.workers == 1

    @property
    def _depth(self) -> int:
        return 2 if self._by_rows else 2 * self.reader.group.workers

    def open(self, number: int) -> None:
        self._drop_mapped()
        self._used, self._ended, self._error = 0, False, None
        super().open(number)

    def example(self) -> rows.Batch | None:
        self.open(0)
        return super().read()

    def begin_reads(self, count: int | None) -> None:
        """The first batch of all is whole on every rank, for the feed to compare.

        So is a later epoch's, if the raw rows differ. They may still give the same batch, as copies of a file do.
        """
        if self._postpones and not self._whole_due and self.reader.group.workers > 1:
            raw = self._ahead[0] if self._read_ahead(1) else ()
            self._whole_due = len(set(self.reader.gather(rows.fingerprint(rows.each(_shortened, raw))))) > 1

    def regroup(self) -> None:
        """The next batch is whole, since the members may not agree on whether it had to be."""
        self._drop_mapped()
        self._portion, self._whole_due = self.reader.portion(), True

    def _drop_mapped(self) -> None:
        for future in self._mapping.values():
            future.cancel()
        self._mapping, self._dealt = {}, {}

    def read(self) -> rows.Batch | None:
        if not self._postpones:
            return super().read()
        while self._read_ahead(self._depth):
            raw, number = self._ahead[0], self._used
            batch = None if self._whole_due else self._own_rows_of_next() if self._by_rows else self._dealt_share()
            batch = batch or self._cut(self._whole())
            self._drop_first()
            self._read_ahead(self._depth, needed=False)
            self._start_mapping()
            if batch.total:
                self._whole_due = False
                return dataclasses.replace(batch, identity=raw, all_rows=functools.partial(self._map_now, raw, number))
        return None

    def make_up_first_pass(self, most: int | None) -> None:
        super().make_up_first_pass(most and most + self._depth * self._postpones)

    def _map_now(self, raw: Nest, number: int) -> Nest:
        return self._submit(raw, number, 0).result()

    def next_whole(self) -> Nest:
        if not self._postpones:
            return super().next_whole()
        while self._read_ahead(1):
            whole = self._whole()
            self._drop_first()
            if rows.leading(whole):
                return whole
        return None

    def _read_ahead(self, depth: int, *, needed: bool = True) -> bool:
        """Returns whether there is a next batch."""
        started = time.monotonic()
        try:
            while not (self._ended or self._error) and len(self._ahead) < depth:
                self._ahead.append(next(self._iterator))
        except StopIteration:
            self._ended = True
        except tf.errors.OpError as error:
            self._error = error
        self._raw_seconds += time.monotonic() - started
        if self._error and needed and not self._ahead:
            raise self._error
        return bool(self._ahead)

    def _drop_first(self) -> Nest:
        self._mapping.pop(self._used, None)
        self._used += 1
        return self._ahead.popleft()

    def _map(self, number: int, *, whole: bool) -> Future[Nest]:
        raw, first = self._ahead[number - self._used], 0
        if not whole:
            own = self._portion.rows(rows.leading(raw)) or range(1)
            raw, first = rows.take(raw, own), own.start
        return self._submit(raw, number, first)

    def _submit(self, raw: Nest, number: int, first: int) -> Future[Nest]:
        seed = randomness.derive(self.seed, number) << 30 ^ randomness.derive(number, self.seed, "low")
        return self._thread.submit(self._mapper, raw, seed, first)

    def _whole(self) -> Nest:
        whole = self._map(self._used, whole=True).result()
        self._count(whole)
        return whole

    def _start_mapping(self) -> None:
        for number in range(self._used, self._used + len(self._ahead)):
            if number not in self._mapping and (self._by_rows or turns.is_own(number, self.reader)):
                self._mapping[number] = self._map(number, whole=self._portion.is_all or not self._by_rows)

    def _own_rows_of_next(self) -> rows.Batch | None:
        """None if a map has failed on any rank. Each then maps the whole batch, so that all raise the same error."""
        self._start_mapping()
        future, portion = self._mapping[self._used], self._portion
        if portion.is_all:
            return self._cut(future.result())
        if any(self.reader.gather(future.exception() is not None)):
            return None
        total = rows.leading(self._ahead[0])
        own = len(portion.rows(total))
        return rows.Batch(rows.take(future.result(), range(own or 1)), own, total, units=total, portion=portion)

    def _dealt_share(self) -> rows.Batch | None:
        """None if its rank could not map it. Each then does, so that all raise the same error."""
        if self._used not in self._dealt:
            self._start_mapping()
            numbers = range(self._used, self._used + min(len(self._ahead), self.reader.group.workers))
            own = {number: self._mapping[number] for number in numbers if number in self._mapping}
            made = {number: future.result() for number, future in own.items() if future.exception() is None}
            self._dealt = turns.hand_round(numbers, made, self._cut, self._dataset.element_spec, self.reader)
        return self._dealt.pop(self._used)

    def replay_seconds(self, read_seconds: float) -> float:
        """How much of the last read or resume, which took so long, a replay would take again."""
        seconds, self._raw_seconds = self._raw_seconds, 0.0
        return seconds if self._postpones else read_seconds

    def mark(self, position: Position) -> Position:
        """Adds the count of raw batches."""
        return position.with_raw_batches(self._used if position.index else 0) if self._postpones else position

    def capture(self) -> list[tf.Tensor] | None:
        """An iterator that has raised would go on after its error, so a resume then replays."""
        return None if self._error else super().capture()

    def resume(self, position: Position, state: bytes | None) -> Nest:
        """A replay reads only the raw batches, and maps none."""
        if position.journal is None:
            self._postpones, self.reads_all = False, _EARLIER_VERSION
            super().close()
            self._iterate_over(self._dataset)
        if position.raw_batches is None or (self.seeds_when_opened and not position.index):
            return super().resume(position, state)
        self.open(position.number)
        if not self._try_to_restore(state):
            return self.read_on(position, position.index)
        self._used = position.raw_batches
        if self._files_have_moved():
            self.open(position.number)
            self.read_on(position, position.index)
        return None

    def read_on(self, position: Position, count: int) -> Nest:
        if position.raw_batches is None:
            return super().read_on(position, count)
        last = None
        while self._used < position.raw_batches and self._read_ahead(1):
            last = self._drop_first()
        return last

    def _files_have_moved(self) -> bool:
        """Restored raw rows may name files in a temporary folder of the session that saved them."""
        if not (self._ahead and any(leaf.dtype == tf.string for leaf in rows.leaves(self._ahead[0]))):
            return False
        return isinstance(self._map(self._used, whole=True).exception(), tf.errors.NotFoundError)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._mapper.close()
        super().close()


def _shortened(leaf: Leaf) -> Leaf:
    """Raw rows may be whole files, whose fingerprint would take longer than decoding them."""
    return tf.strings.to_hash_bucket_fast(leaf, tf.int64.max) if leaf.dtype == tf.string else leaf
