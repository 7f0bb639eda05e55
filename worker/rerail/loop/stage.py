"""One `fit` call or hand-written loop: where it resumes, and its checkpoints."""

import contextlib
import dataclasses
import math
import time
from typing import NoReturn

from rerail.aliases import Logs
from rerail.checkpoint.checkpointer import Checkpointer
from rerail.checkpoint.plan import StageCall, plan_resume
from rerail.checkpoint.reader import SavedStage
from rerail.errors import RerailError
from rerail.feeds.feed import Feed
from rerail.feeds.position import Position
from rerail.feeds.rows import Batch
from rerail.healing.live_stage import LiveStage
from rerail.loop import data_edits
from rerail.loop.comparison import Comparison
from rerail.loop.handover import Handover
from rerail.loop.placement import Placement
from rerail.loop.progress import ProgressReporter, StepTime
from rerail.loop.run import Run
from rerail.loop.weight_watch import WeightWatch
from rerail.protocol import Exit
from rerail.rundir.records import Arguments, Manifest
from rerail.state.snapshot import InputState, Snapshot
from rerail.state.state import State
from rerail.step.logs import scalars

_STEPS_BEFORE_COMPARING = 3
_SLOW_REPLAY_SECONDS = 10


class Stage:
    """A stage in this session. Its loop calls `enter`, `restore` if it was saved, `finish`, and always `close`."""

    def __init__(self, run: Run, state: State, feed: Feed, arguments: Arguments, placement: Placement) -> None:
        """Finds the stage's checkpoint, plans the resume, and moves the run's cursor to where the stage stands.

        `arguments` are those whose edit must be noticed.
        """
        placement.settle()
        epochs = placement.epochs
        self.cursor, self.state, self.feed, self.epochs = run.cursor, state, feed, epochs.stop
        self._run, self._session = run, run.session
        self._arguments = {**arguments, "epochs": epochs.stop, "initial_epoch": epochs.start}
        self._arguments["data_size"] = feed.source.size

        saved = self.saved = run.saved_stage(self._read_ahead_to)
        if isinstance(saved, LiveStage):
            if saved.manifest.calls[-1] != run.calls.get(self.cursor.stage):
                run.give_up("the script calls fit with another model, other data or other epochs than before")
            state.variables.rename(saved.names(state.variables))
        sharded = not feed.source.same_on_all_ranks
        if saved and placement.reloaded:  # so its rate is a later one of this stage's, and no edit
            rates = [name for name in arguments if name.startswith("learning_rate")]
            self._arguments |= {name: saved.manifest.plan.get(name) for name in rates}
        if saved and run.shifted and not (saved.resized and run.course.knows_rank):
            state.script_random.take_from(saved.record)
        work = None if placement.reloaded else run.calls.get(self.cursor.stage)
        other_data = data_edits.other_data(run, state.data, saved, work)
        call = StageCall(self.cursor.stage, run.first_step, self._arguments, run.group.size, sharded, work, other_data)
        self.resume_plan = plan_resume(call, run.manifests(), saved.record.position if saved else None)
        for notice in self.resume_plan.notices:
            self._session.announce(notice.reason, notice.message)

        self._first_step = saved.manifest.first_step if saved else run.first_step
        self.cursor.step = saved.manifest.step if saved else self.cursor.step
        self.cursor.epoch = saved.manifest.epoch if saved else epochs.start
        self.epoch_logs: Logs = dict(saved.manifest.logs) if saved else {}
        """The last whole epoch's."""
        self._said_slow_replay = False
        self.checkpointer = None
        if run.directory and self.resume_plan.action in ("start", "resume"):
            self.checkpointer = Checkpointer(
                run.directory, self._session, run.group, self.cursor.step, run.record_session
            )
        self.handover = None
        if run.healer and state.callbacks and self.checkpointer and run.open_calls == 1:
            self.handover = Handover(run, run.healer, state, feed, self._manifest)
        self._joined_batch: Batch | None = None
        self.progress = ProgressReporter(self._session.line, self.cursor, self.checkpointer)
        spoilt_step = saved.manifest.spoilt_step if saved else None
        self._weights = WeightWatch(run, state.soundness, self.checkpointer, spoilt_step)
        self.comparison = Comparison(run, state, self.checkpointer)

    def warn_if_new(self, reason: str, message: str, *, warning: bool = True) -> None:
        """Says something about the script once in a run, not once in a session."""
        if self.resume_plan.action == "start":
            self._session.announce(reason, message, warning=warning)

    def enter(self) -> None:
        """Brings the input to the saved place or, with nothing saved, the variables to rank 0's values."""
        if self.saved:
            self._resume_input(self.saved)
            return
        self.state.variables.align("shared", "seed")
        self.state.variables.spread_seeds()
        if self.checkpointer:
            self.feed.capture()  # finds out, before step 1, whether it can be saved
            self._announce_replay()
        if self._run.group.size > 1 and (reason := self.feed.source.reads_all):
            message = f"every worker prepares all rows of the {self.feed.name}, not just its share, because {reason}"
            self.warn_if_new("SlowInput", message, warning=False)

    def _read_ahead_to(self, saved: SavedStage) -> None:
        """For a newcomer, so that the others need not wait while it reads its input again."""
        source, position = self.feed.source, saved.record.position
        is_replayed = source.replay_reason and (position.journal is None or position.raw_batches is not None)
        if is_replayed and source.same_on_all_ranks:
            self.state.data.before_input(saved.record, saved.arrays)
            self.feed.read_on(position, None)

    def _resume_input(self, saved: SavedStage | LiveStage) -> None:
        feed, position = self.feed, saved.record.position
        self.state.data.before_input(saved.record, saved.arrays)
        if self.resume_plan.action == "skip":
            feed.pass_by(position)
        elif self.resume_plan.restart_input_at:
            feed.resume(self.resume_plan.restart_input_at, None)
        elif isinstance(saved, LiveStage) and saved.shards:
            self._read_own_input_to(position.one_before())
            self._joined_batch = feed.next_alone(saved.shards)
        elif not feed.read_on(position, saved.iterator() if position.index else None):
            raise RerailError(
                f"the {feed.name} did not give the same batches again, so the run cannot go on: seed all that it draws"
            )
        elif isinstance(saved, LiveStage):
            self._joined_batch = saved.whole_batch(feed.spec())

    def _read_own_input_to(self, position: Position) -> None:
        assert self._run.arrival
        if saved := self._run.arrival.own_checkpoint(self.cursor.stage):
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
        run = self._run
        if self.cursor.stage >= max(run.manifests(), default=0):
            if run.course.is_catching_up:
                record = self.saved.record if self.saved else run.newest_record()
                run.course.settle(record and record.files, self.cursor.step, goes_back=not run.arrival)
            run.course.sync()

    def join_step(self) -> Batch | None:
        """On a newcomer, once: takes its place, and returns the batch of the step in which the others wait."""
        batch, self._joined_batch = self._joined_batch, None
        if batch:
            assert isinstance(self.saved, LiveStage)
            assert self.handover
            self.handover.take_over(self.saved)
            self._run.arrival = None
            self.saved.close()
        return batch

    @property
    def is_joining(self) -> bool:
        return self._joined_batch is not None

    @property
    def awaits_newcomers(self) -> bool:
        """Whether the members may take no checkpoint, since they cannot stand in for those that are missing."""
        return bool(self._run.healer and self._run.healer.state.must_wait)

    def note_unrestorable(self, reason: str | None) -> None:
        self.state.unrestorable = self.state.unrestorable or reason

    @property
    def steps_made(self) -> int:
        return self.cursor.step - (self._first_step or 0)

    def remaining_epochs(self) -> range:
        return range(self.cursor.epoch, self.epochs)

    def begin_epoch(self) -> None:
        cursor, steps = self.cursor, self.feed.steps
        total = cursor.step + steps * (self.epochs - cursor.epoch) - self.feed.batch if steps else None
        self._session.line.hold_pauses(self.checkpointer is not None)
        if self.handover and not self.is_joining:
            self.handover.compare()
        self.progress.send(
            activity="opening", stage=cursor.stage, epoch=cursor.epoch + 1, epochs=self.epochs, total_steps=total
        )

    def note_step(self, rows: int, took: StepTime, logs: Logs, steps: int = 1) -> None:
        made = range(self.cursor.step, self.cursor.step + steps)
        if (last := self.resume_plan.last_step) is not None and last in made:
            raise RerailError(
                f"stage {self.cursor.stage + 1} had stopped or raised by step {last} and would now train on, "
                "although a later stage has the newest checkpoint: if that is meant, start a fresh run"
            )
        self.cursor.step += steps
        if self.checkpointer:
            copying = self.checkpointer.start_write_after_step(self.progress.excess_seconds(took.seconds, steps))
            took = dataclasses.replace(took, seconds=took.seconds - copying)
        if not self._session.is_newcomer:
            self.progress.note_step(rows, took, logs, steps)
            self._weights.note_step(logs)
        if self._first_step in [step + 1 - _STEPS_BEFORE_COMPARING for step in made]:
            self.comparison.diverged()
            if self.handover:
                self.handover.compare()

    def end_epoch(self, logs: Logs) -> None:
        self.cursor.epoch += 1
        self.epoch_logs = logs

    def input_state(self) -> InputState:
        assert self.checkpointer
        if self.feed.limit_state(self.checkpointer.iterator_bytes):
            self._announce_replay()
        self._warn_of_slow_replay()
        with self.checkpointer.timing_stall():
            iterator = self.feed.capture()
            return InputState(self.feed.position(), self.state.note(), iterator)

    def take_checkpoint(self, inputs: InputState) -> None:
        diverged = self.comparison.diverged()
        if self.handover:
            self.handover.compare()
        if not self.awaits_newcomers:
            self._take_checkpoint(inputs, diverged, finished=False)

    def _take_checkpoint(self, inputs: InputState, diverged: list[str], *, finished: bool) -> Manifest:
        assert self.checkpointer
        manifest, state = self._manifest(inputs, finished=finished), self.state

        def snapshot() -> Snapshot:
            taken = state.snapshot(inputs, finished=finished, diverged=diverged)
            record = dataclasses.replace(taken.record, files=self._run.course.marks(manifest.step))
            return dataclasses.replace(taken, record=record)

        self.checkpointer.take(manifest, snapshot)
        if state.unrestorable and not finished:
            self._session.announce("NotSaved", f"a resume within this stage will stop, because {state.unrestorable}")
        for message in state.callbacks.unsaved() if state.callbacks else ():
            self._session.announce("NotSaved", message)
        return manifest

    def _manifest(self, inputs: InputState, *, finished: bool = False) -> Manifest:
        return Manifest(
            session=self._session.id,
            step=self.cursor.step,
            stage=self.cursor.stage,
            first_step=self._first_step,
            epoch=self.cursor.epoch,
            batch=inputs.position.batch,
            finished=finished,
            workers=self._run.group.workers,
            created=time.time(),
            spoilt_step=self._weights.since,
            logs={name: value for name, value in scalars(self.epoch_logs).items() if math.isfinite(value)},
            plan=self._arguments,
            earlier=tuple(map(str, self._run.stage_ends)),
            calls=tuple(map(self._run.calls.get, range(self.cursor.stage + 1))),
        )

    def _end_healings(self) -> None:
        if self.handover:
            self.handover.close()

    def pause(self) -> NoReturn:
        assert self.checkpointer
        self._end_healings()
        self.progress.send(activity="saving")
        self.checkpointer.flush()
        self.progress.send()
        self._session.line.end(Exit(kind="paused"))

    def let_leave(self) -> None:
        """A rank that was given notice ends after a checkpoint, from which its newcomer need not read far."""
        assert self.checkpointer
        self.progress.send(activity="saving")
        self.checkpointer.flush_for_leaving()
        if self._session.line.orders.leave:
            self._session.line.end(Exit(kind="paused"))

    def finish(self) -> None:
        """Saves the state in which the stage ends, and leaves the script the same on every rank.

        A stage that made no step saves nothing, since a checkpoint is named by its step and the stage before has it.
        """
        self._end_healings()
        if self._run.group.leads and (self.resume_plan.action != "skip" or self._weights.since is not None):
            self._weights.look()
        if isinstance(self.saved, SavedStage) and self.resume_plan.action == "skip":
            self._run.stage_ends.append(self.saved.stored.name)
            self.progress.note_logs(self.epoch_logs)
        elif self.checkpointer and (self.saved or self.cursor.step != self._first_step):
            self.progress.send(activity="saving")
            inputs = InputState(self.feed.position(), self.state.note())
            manifest = self._take_checkpoint(inputs, self.comparison.diverged(), finished=True)
            self.checkpointer.flush()
            self._run.stage_ends.append(manifest.name)
            self._session.folders.pull_files()
            self._run.course.pull_files()
        self._weights.tell()
        self.state.variables.unite_seeds()
        cursor = self.cursor
        self.progress.send(stage=cursor.stage, epoch=cursor.epoch, epochs=self.epochs, total_steps=cursor.step)

    def close(self) -> None:
        """Also after an exception, which the script may catch before it begins another stage."""
        self._weights.tell()
        self.cursor.stage += 1
        self._end_healings()
        self._session.line.hold_pauses(False)
        if self.checkpointer:
            self.checkpointer.close()
        if self.saved:
            self.saved.close()

    def _announce_replay(self) -> None:
        if reason := self.feed.source.replay_reason:
            message = f"a resume will read the input again up to its position, because {reason}"
            self._session.announce("ResumesByReplay", message, warning=False)

    def _warn_of_slow_replay(self) -> None:
        reason, seconds = self.feed.source.replay_reason, self.feed.replay_seconds
        if reason and seconds > _SLOW_REPLAY_SECONDS and not self._said_slow_replay:
            self._said_slow_replay = True
            self._session.announce(
                "SlowReplay",
                f"a resume from step {self.cursor.step} would read the {self.feed.name} again for {seconds:.0f} s or "
                f"more, and a later one for longer, because {reason}: a PyDataset, or a Dataset that reads files and "
                "leaves its random draws to its last maps, resumes at once",
            )
