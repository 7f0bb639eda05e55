"""tf.data: one Dataset of global batches, or one for each worker."""

import collections
import contextlib
import itertools
import threading
from typing import cast

import tensorflow as tf

from rerail.aliases import Leaf, Nest, NestSpec
from rerail.errors import RerailError
from rerail.feeds import rows
from rerail.feeds.position import Position
from rerail.feeds.reader import Reader
from rerail.feeds.streamed import STATE_LIMIT, Streamed
from rerail.feeds.tfdata import iterators, pipelines
from rerail.feeds.tfdata.cache_files import CacheFiles
from rerail.feeds.tfdata.random_variables import RandomVariables
from rerail.feeds.tfdata.reseeded import Reseeded
from rerail.frameworks import variables
from rerail.objects import randomness

_END_SECONDS = 0.02


class GlobalDataset(Streamed):
    """Every worker reads each batch and takes its share."""

    def __init__(
        self,
        dataset: tf.data.Dataset,
        reader: Reader,
        *,
        iterated: tf.data.Dataset | None = None,
        reads_all: str | None = None,
    ) -> None:
        """`iterated` is what the iterator goes over, for a subclass that makes the batches from that."""
        super().__init__(reader)
        self._dataset, self.reads_all = dataset, reads_all
        # Not the pipeline's counts, nor the names of its files, which may have moved.
        self.held = [part for part in pipelines.constants(dataset) if part.shape.rank and part.dtype != tf.string]
        cardinality = int(dataset.cardinality())
        self.size = self.length = cardinality if cardinality >= 0 else None
        self.endless = cardinality == tf.data.INFINITE_CARDINALITY
        self.regular = all(map(_fixed_row_shape, rows.leaves(dataset.element_spec)))
        sizes = {leaf.shape[0] for leaf in rows.leaves(dataset.element_spec)} if self.regular else set()
        if len(sizes) == 1 and (size := sizes.pop()):
            self.share_rows = self._own_rows(size)
        self.functions = pipelines.functions(dataset)
        self._batched = pipelines.makes_batches(dataset, pipelines.op_types(self.functions))
        self.has_revised_order = pipelines.has_revised_order(dataset, pipelines.op_types(self.functions))
        self._zipped = pipelines.zips_batches(dataset)
        used = [variable for function in self.functions for variable in function.variables]
        # A callback may set a variable before the first batch is read, and a stage that is skipped calls none.
        self.known_by = "first read" if all(map(variables.is_random, used)) else "arrays"
        self._ahead = collections.deque[Nest]()
        """What a subclass has taken from the iterator and not used yet. It is saved with the iterator."""
        self._shares_state = False
        """Whether one pass's iterator could disturb the next one's."""
        self._reseeded: Reseeded | None = None
        self._files = CacheFiles(lambda: reader.group.rank, reader.session)
        self._iterate_over(dataset if iterated is None else iterated)

    def _iterate_over(self, dataset: tf.data.Dataset) -> None:
        self._iterated, functions = dataset, pipelines.functions(dataset)
        nested = pipelines.op_types(functions)
        self.draws_in_background = pipelines.runs_python(nested)
        self.replay_reason = pipelines.hidden_state(nested)
        caches = pipelines.caches(dataset)
        self._writes_files = any(caches)
        if self._writes_files or (caches and not self.endless):
            self.replay_reason = self.replay_reason or "each checkpoint would hold its whole cache"
        if _reads_a_cache_oddly(dataset):
            self.replay_reason = self.replay_reason or "TensorFlow cannot restore a cache that is partly filled"
        # Python's draws for a cache are those of its first reader's first pass, whichever reader comes to fill it.
        first, filled = self.reader.seed_of(0), pipelines.caches_of_python(dataset)
        self._fill_seeds: list[int] = [vars(cache).setdefault("rerail_seed", first) for cache in filled]
        if (buffered := pipelines.buffered_bytes(dataset)) > STATE_LIMIT:
            self.replay_reason = self.replay_reason or f"its shuffle buffers take {buffered >> 20} MB"
        self._random = RandomVariables(dataset, self.reader)
        self.seeds_when_opened = self.draws_in_background or bool(self._random)
        resources = any(tensor.dtype == tf.resource for function in functions for tensor in function.captured_inputs)
        self._shares_state = bool(caches) or resources
        self._reseeded = self._reseed() if pipelines.has_order_of_its_own(dataset, nested) else None
        # After the reseeding, whose order must stay that of stored runs.
        if part := pipelines.misrestored(dataset, nested):
            self.replay_reason = self.replay_reason or f"TensorFlow cannot restore {part}"

    def _reseed(self) -> Reseeded:
        try:
            return Reseeded(self._iterated, unroll_repeats=self.replay_reason is None, files=self._files)
        except tf.errors.OpError as error:
            raise RerailError(
                f"TensorFlow cannot copy this Dataset, so its order cannot be repeated: {error}"
            ) from None

    def spec(self) -> NestSpec:
        if self.regular:
            return cast(NestSpec, self._dataset.element_spec)
        self.prepare_trial()
        self.open(0)
        first = self.next_whole()
        return None if first is None else rows.spec_of(first)

    def prepare_trial(self) -> None:
        """Comes before a batch is read outside training, since that begins a cache's file, which is named by rank."""
        if self._writes_files:
            self.reader.before_writing()

    def _own_rows(self, size: int) -> int | None:
        return None if size % self.reader.group.size else size // self.reader.group.size

    def batches(self) -> tf.data.Iterator:
        return iter(self._reseeded.for_pass(self.seed) if self._reseeded else self._iterated)

    def open(self, number: int) -> None:
        self._end_iterator()
        super().open(number)
        self._ahead.clear()
        self._random.begin_pass(number)
        if self.draws_in_background:
            randomness.reseed(self._fill_seeds[0] if self._fill_seeds and not number else self.seed)
        self._iterator = self.batches()

    def make_up_first_pass(self, most: int | None) -> None:
        """If Python draws numbers for a cache, a later pass would fill it with others. One that the first pass left
        unfilled must stay so, since each pass then draws anew."""
        if not self._fill_seeds:
            return
        with randomness.preserved(), self._random.preserved():
            randomness.reseed(self._fill_seeds[0])
            unused = randomness.capture()
            self.open(0)
            for _ in itertools.islice(self._iterator, most):
                if randomness.is_at(unused):
                    break
            self._end_iterator()

    def keep_files(self) -> None:
        if self.same_on_all_ranks:
            self._files.keep()

    def next_whole(self) -> Nest:
        while (data := next(self._iterator, None)) is not None and not self._count(data):
            pass
        return data

    def _count(self, data: Nest) -> int:
        """The parts of a batch may differ in rows. So may those of a single row, which must be refused."""
        if not self._batched:
            if not self.draws_in_background:
                return rows.count(data)
            rows.require_batch(data)
        return rows.leading(data)

    def _cut(self, whole: Nest, seat: int | None = None) -> rows.Batch:
        return rows.share(whole, self.reader.portion(seat), zipped=self._zipped)

    def capture(self) -> list[tf.Tensor] | None:
        if self.replay_reason is None:
            try:
                return iterators.capture(self._iterator, list(self._ahead))
            except tf.errors.OpError as error:
                self.replay_reason = f"TensorFlow cannot save it ({error.message.splitlines()[0][-200:]})"
        return None

    def _restore(self, state: bytes) -> None:
        self._ahead.extend(iterators.restore(self._iterator, state))

    def _end_iterator(self) -> None:
        """TensorFlow's autotuning thread can miss the signal to end and sleep on, for as long as it has lived or a
        minute. So another thread waits for it, if the iterator has all of its state to itself."""
        held, self._iterator = [self._iterator], None
        if held[0] is not None and not (self._shares_state or self.replay_reason):
            with contextlib.suppress(RuntimeError):  # Python is ending, and starts no more threads
                (ending := threading.Thread(target=held.clear, name="rerail-iterator-end")).start()
                ending.join(_END_SECONDS)

    def close(self) -> None:
        self._end_iterator()
        self._random.close()
        if self._reseeded:
            self._reseeded.close()
        self._files.remove()


class WorkerDataset(GlobalDataset):
    """Each worker reads a shard of its own. One that runs out first keeps in step with stand-in rows.

    It reads one batch ahead, so that the count of the next batch's rows can travel with this step's votes.
    At the end of its shard that batch is None.
    """

    same_on_all_ranks = False

    def __init__(self, dataset: tf.data.Dataset, reader: Reader, remark: str | None = None) -> None:
        """`remark` tells the user how it is read. It continues a sentence that begins with the data's name."""
        super().__init__(dataset, reader)
        self.remark = remark
        self._stand_in: Nest = None
        self._expected: rows.Shards | None = None
        """The next batch's counts, if the last step's votes have brought them."""
        lengths, endless = zip(*reader.gather([self.length, self.endless]), strict=True)
        self.size = self.length = None if None in lengths else max(lengths)
        self.endless = any(endless)

    def spec(self) -> NestSpec:
        own = super().spec() or rows.spec_of(self._zeros())
        return own if self.reader.group.size == 1 else rows.with_rows(own, None)

    def _own_rows(self, size: int) -> int:
        return size

    def open(self, number: int) -> None:
        super().open(number)
        self._expected = None

    def make_up_first_pass(self, most: int | None) -> None:
        super().make_up_first_pass(most and most + 1)

    def _advance(self) -> Nest:
        data = self._ahead.pop() if self._ahead else self.next_whole()
        self._ahead.append(None if data is None else self.next_whole())
        return data

    def read(self) -> rows.Batch | None:
        data = self._advance()
        shards, self._expected = self._expected, None
        if shards is None:
            counts, uneven = zip(*self.reader.gather(_shard(data)), strict=True)
            shards = rows.Shards(counts, any(uneven))
        if not any(shards.rows):
            return None
        if data is not None:
            self._stand_in = data
        elif self._stand_in is None:
            self._stand_in = self._zeros()
        return rows.Batch(self._stand_in, _shard(data)[0], sum(shards.rows), data, shards=shards)

    def expect(self, shards: rows.Shards) -> None:
        self._expected = shards

    def rows_ahead(self) -> tuple[int, bool]:
        return _shard(self._ahead[0] if self._ahead else None)

    def _restore(self, state: bytes) -> None:
        self._ahead.extend(iterators.restore(self._iterator, state)[:1] or [None])

    def read_on(self, position: Position, count: int) -> Nest:
        """Unlike `read`, this makes no collective, because one rank may replay while another restores."""
        data = None
        for _ in range(count):
            data = self._advance()
        return data

    def _zeros(self) -> Nest:
        def zeros(leaf: Leaf) -> rows.Array:
            dense = tf.zeros([1 if size is None else size for size in leaf.shape], leaf.dtype)
            if isinstance(leaf, tf.RaggedTensorSpec):
                return tf.RaggedTensor.from_tensor(dense, ragged_rank=leaf.ragged_rank)
            return tf.sparse.from_dense(dense) if isinstance(leaf, tf.SparseTensorSpec) else dense

        return rows.each(zeros, self._dataset.element_spec)


def _reads_a_cache_oddly(dataset: tf.data.Dataset) -> bool:
    """Whether a shuffled cache is cut, so that another reader may fill it, or is filled from a `repeat`."""
    cuts = (*pipelines.named(dataset, "TakeDataset"), *pipelines.named(dataset, "SkipDataset"))
    repeats = (pipelines.named(cache, "RepeatDataset") for cache in pipelines.unsteady_caches(dataset))
    return any(map(pipelines.unsteady_caches, cuts)) or any(repeats)


def _shard(data: Nest) -> tuple[int, bool]:
    return (0, False) if data is None else (rows.leading(data), len(set(rows.sizes(data))) > 1)


def _fixed_row_shape(spec: tf.TypeSpec) -> bool:
    shape = getattr(spec, "shape", None)
    return bool(shape is not None and shape.rank and shape[1:].is_fully_defined())
