"""A `keras.utils.PyDataset`, or Keras 2's `Sequence`.

A resume calls its hooks again as the journal has them, which brings back whatever they alone have changed, savable or
not. Its saved attributes are then set on top of that.
"""

import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterable
from typing import cast

import keras
import numpy as np

from rerail.aliases import Input, Nest
from rerail.feeds import epoch_hooks, pools, rows
from rerail.feeds.indexed import Indexed
from rerail.feeds.journal import READ, Journal
from rerail.feeds.position import Position
from rerail.feeds.read_ahead import ReadAhead
from rerail.feeds.reader import Reader, seeded
from rerail.frameworks import adapters
from rerail.objects import bulk, randomness
from rerail.objects.attributes import Attributes, Changes

_CALL, _BEGIN, _END = "call", "on_epoch_begin", "on_epoch_end"
_CHEAP_SECONDS, _LOOKS = 0.002, 3


def is_sequence(x: Input) -> bool:
    return isinstance(x, keras.utils.PyDataset) or _is_of_keras_2(x)


def _is_of_keras_2(x: Input) -> bool:
    return "tf_keras" in sys.modules and isinstance(x, sys.modules["tf_keras"].utils.Sequence)


class Sequence(Indexed):
    """Batches by index, and hooks that are called when the Keras that it belongs to would call them."""

    journal: Journal

    def __init__(self, dataset: keras.utils.PyDataset, reader: Reader, *, shuffle: bool) -> None:
        super().__init__(reader)
        self._dataset, self._shuffle, self.of_keras_2 = dataset, shuffle, _is_of_keras_2(dataset)
        self.size = self.length = self._count()
        self.endless = self.length is None
        self._most: int | None = None
        self._order: np.ndarray | None = None
        self._pass_length: int | None = None
        self._reads_change_it = self._end_due = False
        self._read_seconds = 0.0
        self.attributes = Attributes(dataset)
        if self.length != 0:
            self._probe(self.attributes)
        self.journal = Journal(repeats_reads=bool(self.replay_reason))
        self.remarks: list[str] = []
        """What the feed has yet to tell the user. Each continues a sentence that begins with the data's name."""
        self._stop: int | None = None
        self._ahead = self._read_ahead(self.attributes)

    def _read_ahead(self, attributes: Attributes) -> ReadAhead | None:
        """None if batches must be read one by one, or if watching the attributes would cost more than it saves."""
        options = pools.options_of(self._dataset)
        if self._first is None or not (options.parallel or self.reader.group.size > 1):
            return None
        reason = None
        if self._reads_change_it:
            reason = self.replay_reason or "reading a batch changes its PyDataset"
        elif attributes.follow_the_training():
            reason = "its PyDataset uses a model, a variable or a callback, which each step may change"
        elif not options.parallel and self._is_costly_to_watch(attributes):
            reason = "that is quicker than watching its PyDataset's attributes for changes"
        elif self._depends_on_order(attributes):
            reason = "a batch of its PyDataset depends on those that were read before it"
        self.reads_all = next(filter(None, self.reader.gather(reason)), None)
        if not self.reads_all:
            pool = pools.Pool(self._dataset, options, attributes.stamp, self.remarks.append, self._read_seconds)
            return ReadAhead(pool, attributes, self._first, self.reader, self.remarks.append)
        if options.parallel:
            self.remarks.append(f"is read in the training thread, not by its `workers`, because {self.reads_all}")
        return None

    def _is_costly_to_watch(self, attributes: Attributes) -> bool:
        """One slow look proves nothing, since a garbage collection may have fallen into it."""
        for _ in range(_LOOKS):
            started = time.thread_time()
            attributes.stamp(), attributes.stamp_of_named()
            if time.thread_time() - started <= max(self._read_seconds, _CHEAP_SECONDS):
                return False
        return True

    def _depends_on_order(self, attributes: Attributes) -> bool:
        """A dataset may read on in a file that it rewinds for batch 0. So that is read last, as in `_probe`."""
        if self.length == 1:
            return False
        undo = attributes.undoer()
        try:
            differ = rows.fingerprint(self._whole(1)) != rows.fingerprint(self._whole(1))
        except Exception:
            differ = True
        undo()
        self._whole(0)
        return differ

    def _count(self) -> int | None:
        dataset = self._dataset
        return len(dataset) if self.of_keras_2 or not hasattr(type(dataset), "num_batches") else dataset.num_batches

    def _probe(self, attributes: Attributes) -> None:
        """Learns the batches' type, and whether reading has effects that no checkpoint holds.

        It leaves the attributes as Keras does, which learns the type from two batches, or in version 2 from one.
        """
        first = self._first = self._whole(0)
        outside = attributes.stamp_of_named_generators()  # one that each read seeds ends the next read like this
        changes = attributes.changes()
        if changes.saved and not changes.unsaved:
            attributes.restore(Changes({}, {}))
        started = time.monotonic()
        again = self._whole(0)
        self._read_seconds = time.monotonic() - started
        if rows.fingerprint(again) != rows.fingerprint(first):
            self.replay_reason = "its PyDataset gives another batch each time that it is asked for the same one"
        elif attributes.stamp_of_named_generators() != outside:
            self.replay_reason = "its PyDataset draws from a generator that is not among its attributes"
        elif changes.unsaved:
            self.replay_reason = f"its PyDataset changes `{min(changes.unsaved)}`, which cannot be saved"
        elif changes.saved and not self.of_keras_2 and self.length != 1:
            self._whole(1)
        self._reads_change_it = bool(self.replay_reason or changes.saved)

    def batch(self, index: int) -> Nest:
        return cast(Nest, self._dataset[self._request(index).item])

    def _request(self, index: int) -> pools.Request:
        item = index if self._order is None else int(self._order[index])
        return pools.Request(item, randomness.derive(self.seed, index))

    def _call(self, hook: str, seed: int | None = None) -> None:
        seed = randomness.derive(self.reader.seed, hook, len(self.journal.entries)) if seed is None else seed
        self.journal.entries.append([hook, seed])
        seeded(seed, method := getattr(self._dataset, hook, lambda: None))
        if not adapters.is_built_in(method):
            bulk.forget()

    def note_reached_in_steps(self, reached: Iterable[object]) -> None:
        if self._ahead:
            self._ahead.note_reached_in_steps(reached)

    def begin_call(self) -> None:
        """A `fit`, an `evaluate` or a validation begins."""
        if not self.of_keras_2:
            self._most = self._count()  # Keras 3 counts here, and takes no more in an epoch if the data grows
            self.journal.entries.append([_CALL, self._most])
            if epoch_hooks.ends_an_epoch_first():
                self._call(_END)

    def begin_epoch(self) -> None:
        if not self.of_keras_2 and hasattr(keras.utils.PyDataset, _BEGIN):
            self._call(_BEGIN)

    def end_epoch(self, *, callbacks_follow: bool) -> None:
        self._end_due = True
        if not (callbacks_follow and self.of_keras_2):  # which calls the hook after the callbacks
            self.after_callbacks()

    def after_callbacks(self) -> None:
        if self._end_due:
            self._end_due = False
            self.close()
            self._call(_END)

    def _plan_pass(self, length: int | None) -> None:
        """This waits for the first read, because the hooks and callbacks that follow `open` may change the length."""
        self._pass_length = length
        self.length = min(length, self._most) if length and self._most else length
        generator = np.random.default_rng(self.seed)
        self._order = generator.permutation(length) if self._shuffle and length else None

    def advance(self) -> bool:
        if not self._index:
            self._plan_pass(self._count())
        if advanced := super().advance():
            self.journal.note_read(self._number, self._pass_length, self._index - 1)
        return advanced

    def begin_reads(self, count: int | None) -> None:
        """Comes before the first read of an epoch, or of what a resume has left of one: `count` batches at most."""
        self._stop = count and self._index + count
        self.regroup()

    def regroup(self) -> None:
        """Drops what was read ahead, which was cut for the slices that each member had."""
        if self._ahead:
            self._ahead.begin_epoch()

    def share(self, index: int) -> rows.Batch:
        stop = min(filter(None, (self._stop, self.length)), default=sys.maxsize)
        batch = self._ahead and self._ahead.take(range(index, stop), self._request, self._cut)
        if not batch:
            return super().share(index)
        return dataclasses.replace(batch, all_rows=functools.partial(self._whole, index))

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()

    def resume(self, position: Position, state: bytes | None) -> Nest:
        if not position.has_journal:
            return self._resume_without_journal(position.number, position.index)
        for kind, *facts in position.journal or ():
            calls: list[Callable[[], object]] = []
            if kind == _CALL:
                self._most = facts[0]
            elif kind == READ:
                number, length, start, stop = facts
                self.open(number)
                self._plan_pass(length)
                calls = [functools.partial(self._whole, index) for index in range(start, stop) if self.replay_reason]
            else:
                calls = [functools.partial(self._call, kind, *facts)]
            for call in calls:
                # It may need what a callback had set by then. The checks after the restore tell whether that matters.
                with contextlib.suppress(Exception):
                    call()
        self.journal.restore(position)
        return super().resume(position, None)

    def _resume_without_journal(self, number: int, index: int) -> Nest:
        """The hooks are taken to have been called around each pass, as they are in format 1."""
        for earlier in range(number):
            self._redo_pass(earlier, None)
            self._call(_END, self.seed + 1)
        self.open(number)
        return self._redo_pass(number, index) if index else None

    def _redo_pass(self, number: int, count: int | None) -> Nest:
        """Returns the last batch, if only a part of the pass is wanted."""
        self.open(number)
        self._call(_BEGIN, self.seed)
        last = None
        while self._index != count and (count or not self.endless) and self.advance():
            if self._reads_change_it or self._index == count:
                last = self._whole(self._index - 1)
        return last

    def pass_by(self, position: Position) -> None:
        """Resumes, and ends the last epoch where no journal has done so."""
        self.resume(position, None)
        if position.index and not position.has_journal:
            self._call(_END, self.seed + 1)
