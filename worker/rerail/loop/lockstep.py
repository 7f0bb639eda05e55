"""The driver that keeps the ranks in step, for `fit`, `evaluate` and `batches` alike:

    for batch in lockstep:                        # first takes the checkpoint, or makes the pause, that was agreed
        result = step(batch, lockstep.ballot())   # every rank's ballot is counted within the step
        lockstep.conclude(batch, result)          # all ranks act on the same tally

So whatever needs every rank happens on all of them between the same two steps.
"""

import time
from collections.abc import Callable, Iterator

from rerail.exchange.ballot import Ballot
from rerail.exchange.group import Group
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch, Shards
from rerail.loop.progress import StepTime
from rerail.loop.stage import Stage
from rerail.step.step import StepResult

_SLOW_SECONDS = 0.02


class Lockstep:
    """One epoch of a feed.

    A stage's validation exchanges ballots too, so that a checkpoint in flight can finish. But it does not train, so
    it neither counts steps nor begins a checkpoint.
    """

    def __init__(
        self, feed: Feed, group: Group, stage: Stage | None, *, trains: bool, steps_per_execution: int = 1
    ) -> None:
        self._feed, self._group, self._stage, self._trains = feed, group, stage, trains
        self._steps_per_execution = steps_per_execution
        self._checkpointer = stage.checkpointer if stage else None
        self._backups = stage.backups if stage else None
        self._stopped, self._slow = False, True
        self._input_seconds = self._started = self._cpu_started = self._exchanged = 0.0

    def __iter__(self) -> Iterator[Batch]:
        while not self._stopped and (batch := self._next_batch()):
            yield batch
        if self._stopped:
            self._feed.rewind()

    def ballot(self, *, stop: bool = False) -> Ballot:
        """This rank's votes in the step that begins now."""
        self._begin_timing()
        ballot = self._checkpointer.ballot() if self._checkpointer else Ballot()
        backup = bool(self._backups and self._backups.vote())
        rows, uneven = self._feed.source.rows_ahead()
        return ballot._replace(stop=stop, backup=backup, slow=self._slow, next_rows=rows, next_uneven=uneven)

    def conclude(self, batch: Batch, result: StepResult) -> None:
        """A step in which all ranks voted to stop does not count."""
        tally = result.tally
        self._stopped = tally.any_stop
        self._feed.source.expect(Shards(tally.next_rows, tally.next_uneven))
        if self._stage and self._trains and not tally.all_stop:
            self._stage.note_step(batch.total, self._took(1), result.logs)
        elif self._stage:
            self._stage.progress.send_if_due()
        if self._backups:
            self._backups.note_tally(tally)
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
        self._stage.note_step(sum(it.total for it in batches), self._took(len(batches)), result.logs, len(batches))
        return result

    def _begin_timing(self) -> None:
        self._started, self._cpu_started, self._exchanged = time.monotonic(), time.process_time(), self._group.seconds

    def _took(self, steps: int) -> StepTime:
        seconds, cpu_seconds = time.monotonic() - self._started, time.process_time() - self._cpu_started
        took = StepTime(seconds, cpu_seconds, self._input_seconds, self._group.seconds - self._exchanged)
        self._slow, self._input_seconds = took.seconds + took.input_seconds > steps * _SLOW_SECONDS, 0.0
        return took

    def _next_batch(self) -> Batch | None:
        """Notes the input's place before reading on, but takes a checkpoint or a backup only if there is a next batch.

        So one that falls due at an epoch's end waits for the next epoch, after validation and callbacks.
        """
        stage, checkpointer, group = self._stage, self._checkpointer, self._group
        if not (self._trains and stage and checkpointer and group.steady):
            return self._read()
        pausing, healings = checkpointer.pause_due(resizable=self._feed.resizable), group.healings
        leaving = checkpointer.leave_due()
        place = stage.input_place() if checkpointer.due(stage.cursor.step, pausing=pausing or leaving) else None
        backup_place = self._backups.place_if_due(place, self._steps_per_execution) if self._backups else None
        batch = self._read()
        if batch and group.steady and group.healings == healings:
            with group.aside():
                if place is not None or backup_place is not None:
                    stage.take_due(backup=backup_place, checkpoint=place, next_shards=batch.shards)
                if leaving and not pausing:
                    stage.let_leave()
            if pausing and group.steady:
                stage.pause()
        return batch

    def _read(self) -> Batch | None:
        started = time.monotonic()
        batch = self._feed.next()
        self._input_seconds += time.monotonic() - started
        return batch
