"""The driver that keeps the ranks in step, for `fit`, `evaluate` and `batches` alike:

    for batch in lockstep:                        # first takes the checkpoint, or makes the pause, that was agreed
        result = lockstep.make(step, batch, ...)  # every rank's ballot is counted within the step
        lockstep.conclude(batch, result)          # all ranks act on the same tally

So whatever needs every rank happens on all of them between the same two steps.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator

from rerail.exchange.ballot import Ballot
from rerail.exchange.channel import Regrouped
from rerail.exchange.group import Group
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch, Shards
from rerail.frameworks import variables
from rerail.loop.progress import StepTime
from rerail.loop.stage import Stage
from rerail.state import tensors
from rerail.state.discovery import Entry
from rerail.step.step import Step, StepResult

_SLOW_SECONDS = 0.02


class Lockstep:
    """One epoch of a feed.

    A stage's validation exchanges ballots too, so that a checkpoint in flight can finish. But it does not train, so
    it neither counts steps nor begins a checkpoint.
    """

    def __init__(self, feed: Feed, group: Group, stage: Stage | None, *, trains: bool) -> None:
        self._feed, self._group, self._stage, self._trains = feed, group, stage, trains
        self._checkpointer = stage.checkpointer if stage else None
        self._handover = stage.handover if stage and trains else None
        self._stopped, self._slow = False, True
        self._input_seconds = self._started = self._cpu_started = self._exchanged = 0.0

    def __iter__(self) -> Iterator[Batch]:
        if self._trains and self._stage and (batch := self._stage.join_step()):
            yield batch
        while not self._stopped and (batch := self._next_batch()):
            yield batch
        if self._stopped:
            self._feed.rewind()

    def make(self, step: Step, batch: Batch, entries: Iterable[Entry], *, stop: bool) -> StepResult:
        """A rank that wants to stop learns only from this step's tally whether the others do too.

        So it makes the step, and puts `entries` back if every rank voted to stop, which leaves what Keras would.
        """
        everything = [variables.local(entry.variable) for entry in entries] if stop else []
        before = tensors.read(everything)
        result = self._make_with_any_members(step, batch, stop=stop)
        if result.tally.all_stop:
            tensors.assign(everything, before)
        return result

    def _make_with_any_members(self, step: Step, batch: Batch, *, stop: bool) -> StepResult:
        """If the members change in a step, what it has written is put back, and it is made again with their slices."""
        while True:
            if self._trains and self._stage:
                self._stage.take_in_newcomers(batch)
            batch = self._feed.cut_for(batch, self._group.portion)
            with contextlib.suppress(Regrouped):
                return step(batch, self.ballot(stop=stop))

    def ballot(self, *, stop: bool = False) -> Ballot:
        """This rank's votes in the step that begins now."""
        self._begin_timing()
        ballot = self._checkpointer.ballot() if self._checkpointer else Ballot()
        regroup = bool(self._handover and self._handover.vote())
        rows, uneven = self._feed.rows_ahead()
        return ballot._replace(stop=stop, regroup=regroup, slow=self._slow, next_rows=rows, next_uneven=uneven)

    def conclude(self, batch: Batch, result: StepResult) -> None:
        """A step in which all ranks voted to stop does not count."""
        tally = result.tally
        self._stopped = tally.any_stop
        self._feed.expect(Shards(tally.next_rows, tally.next_uneven))
        if self._handover:
            self._handover.note_tally(tally)
        if self._stage and self._trains and not tally.all_stop:
            self._stage.note_step(batch.total, self._took(1), result.logs)
        elif self._stage:
            self._stage.progress.send_if_due()
        if self._checkpointer:
            self._checkpointer.note_tally(tally)

    def checkpoint_follows(self, steps: int) -> bool:
        """Whether one is due after this many more steps without a vote."""
        assert self._stage
        return bool(self._checkpointer and self._checkpointer.due_by_count(self._stage.cursor.step + steps))

    def without_votes(self, batches: list[Batch], make_steps: Callable[[], StepResult]) -> StepResult:
        """For batches that were held back, to be trained on together. Every rank must have held the same."""
        assert self._stage
        self._begin_timing()
        result = make_steps()
        rows, steps = sum(batch.total for batch in batches), len(batches)
        self._stage.note_step(rows, self._took(steps), result.logs, steps)
        return result

    def _begin_timing(self) -> None:
        self._started, self._cpu_started, self._exchanged = time.monotonic(), time.process_time(), self._group.seconds

    def _took(self, steps: int) -> StepTime:
        seconds, cpu_seconds = time.monotonic() - self._started, time.process_time() - self._cpu_started
        took = StepTime(seconds, cpu_seconds, self._input_seconds, self._group.seconds - self._exchanged)
        self._slow, self._input_seconds = took.seconds + took.input_seconds > steps * _SLOW_SECONDS, 0.0
        return took

    def _next_batch(self) -> Batch | None:
        """Notes the input's state before reading on, but takes a checkpoint only if there is a next batch.

        So one that falls due at an epoch's end waits for the next epoch, after validation and callbacks.
        """
        stage, checkpointer, group = self._stage, self._checkpointer, self._group
        if not (self._trains and stage and checkpointer) or stage.must_wait:
            return self._read()
        due, changes = checkpointer.decide(stage.cursor.step, resizable=self._feed.resizable), group.changes
        inputs = stage.input_state() if due.checkpoint else None
        batch = self._read()
        if batch and inputs and group.changes == changes:
            stage.take_checkpoint(inputs)
        if batch and (due.pause or due.leave) and group.changes == changes:
            stage.pause() if due.pause else stage.let_leave()
        return batch

    def _read(self) -> Batch | None:
        started = time.monotonic()
        batch = self._feed.next()
        self._input_seconds += time.monotonic() - started
        return batch
