"""Where a stage goes on from, and bringing its input and its state there."""

import contextlib
from dataclasses import dataclass
from typing import Self

from rerail.checkpoint.plan import ResumePlan, StageCall, plan_resume
from rerail.checkpoint.reader import SavedStage, SavedState
from rerail.errors import DamagedError, RerailError
from rerail.feeds.feed import Feed
from rerail.feeds.position import Position
from rerail.feeds.rows import Batch
from rerail.loop import data_edits
from rerail.loop.placement import Placement
from rerail.loop.run import Run
from rerail.recovery.live_stage import LiveStage
from rerail.rundir.records import Arguments
from rerail.state.state import State


@dataclass(frozen=True)
class Resume:
    """A new stage has one too, with nothing `saved`."""

    run: Run
    state: State
    feed: Feed
    saved: SavedState | None
    plan: ResumePlan
    epochs: range
    arguments: Arguments
    """Those whose edit must be noticed, as the stage's checkpoints will hold them."""
    first_step: int | None

    @classmethod
    def begin(cls, run: Run, state: State, feed: Feed, arguments: Arguments, placement: Placement) -> Self:
        """Finds the stage's checkpoint, says what has been edited since, and moves the cursor to where it stands.

        A newcomer waits here for a survivor's state.
        """
        placement.settle()
        stage, epochs, first_step = run.cursor.stage, placement.epochs, run.stages.begin()
        arguments = {**arguments, "epochs": epochs.stop, "initial_epoch": epochs.start, "data_size": feed.source.size}
        if run.stages.is_retry:
            run.past.note_retry(stage, run.cursor.step)
        for newest in run.past.while_waiting(stage):
            _read_ahead_to(newest, state, feed)
        saved, work = run.past.saved(stage), run.stages.calls.get(stage)
        if isinstance(saved, LiveStage):
            if saved.manifest.calls[-1] != work:
                run.session.give_up("the script calls fit with another model, other data or other epochs than before")
            state.variables.rename(saved.names(state.variables))
        if saved and placement.reloaded:  # so its rate is a later one of this stage's, and no edit
            arguments |= {name: saved.manifest.plan.get(name) for name in arguments if name.startswith("learning_rate")}
        if saved and run.stages.shifted and not (saved.resized and run.course.knows_rank):
            state.script_random.take_from(saved.record)
        work, sharded = None if placement.reloaded else work, not feed.source.same_on_all_ranks
        other_data = data_edits.other_data(run, state.data, saved, work)
        call = StageCall(stage, first_step, arguments, run.group.size, sharded, work, other_data)
        plan = plan_resume(call, run.past.manifests(), saved.record.position if saved else None)
        for notice in plan.notices:
            run.session.announce_or_give_up(notice.reason, notice.message)
        if not saved:
            run.stages.move_within(run.cursor.step, epochs.start)
            return cls(run, state, feed, None, plan, epochs, arguments, first_step)
        run.stages.move_within(saved.manifest.step, saved.manifest.epoch)
        return cls(run, state, feed, saved, plan, epochs, arguments, saved.manifest.first_step)

    def move_input(self) -> Batch | None:
        """To its saved position. On a newcomer, returns the batch of the step in which the others wait."""
        feed, saved = self.feed, self.saved
        assert saved
        position = saved.record.position
        self.state.data.before_input(saved.record, saved.arrays)
        if self.plan.action == "skip":
            feed.pass_by(position)
        elif self.plan.restart_input_at:
            feed.resume(self.plan.restart_input_at, None)
        elif isinstance(saved, LiveStage) and saved.shards:
            self._read_own_input_to(position.one_before())
            return feed.next_alone(saved.shards)
        elif not feed.read_on(position, saved.iterator() if position.index else None):
            raise RerailError(
                f"the {feed.name} did not give the same batches again, so the run cannot go on: seed all that it draws"
            )
        elif isinstance(saved, LiveStage):
            return feed.take_whole(saved.batch)
        return None

    def _read_own_input_to(self, position: Position) -> None:
        assert self.run.past.arrival
        if saved := self.run.past.arrival.own_checkpoint(self.run.cursor.stage):
            with contextlib.closing(saved):
                if (start := saved.record.position).number == position.number and start.index:
                    self.feed.resume(start, saved.iterator())
        self.feed.read_on(position, None)

    def restore(self, *, is_last: bool) -> None:
        """Brings the rest of the state to the checkpoint's. Unless `is_last`, hooks and another restore follow."""
        assert self.saved
        self.state.restore(self.saved.snapshot(self.state.variables), is_last=is_last)
        if is_last and (self.saved.manifest.finished or isinstance(self.saved, LiveStage)):
            self.state.data.require_restored()
        if self.saved.resized:
            self.state.variables.spread_seeds()

    def settle_files(self) -> None:
        """Takes the script's files back to the run's newest checkpoint, if the script has now come that far."""
        past, course, cursor = self.run.past, self.run.course, self.run.cursor
        if cursor.stage >= max(past.manifests(), default=0):
            if course.is_catching_up:
                record = self.saved.record if self.saved else past.newest_record()
                course.settle(record and record.files, cursor.step, goes_back=not past.arrival)
            course.sync()


def _read_ahead_to(saved: SavedStage, state: State, feed: Feed) -> None:
    """For a newcomer, so that the others need not wait while it reads its input again."""
    source, position = feed.source, saved.record.position
    is_replayed = source.replay_reason and (position.journal is None or position.raw_batches is not None)
    if is_replayed and source.same_on_all_ranks:
        with contextlib.suppress(DamagedError):  # it has been pruned meanwhile
            state.data.before_input(saved.record, saved.arrays)
            feed.read_on(position, None)
