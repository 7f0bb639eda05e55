"""One `fit` call or hand-written loop: where it resumes, and its checkpoints."""

import dataclasses
import math
import time
from typing import NoReturn

from rerail.aliases import Logs
from rerail.checkpoint.checkpointer import Checkpointer
from rerail.checkpoint.plan import StageCall, plan_resume
from rerail.checkpoint.reader import SavedStage
from rerail.feeds.feed import Feed
from rerail.feeds.rows import Shards
from rerail.feeds.source import STATE_LIMIT
from rerail.healing.backup import HeldStage
from rerail.loop import data_edits
from rerail.loop.backups import Backups
from rerail.loop.comparison import Comparison
from rerail.loop.placement import Placement
from rerail.loop.progress import ProgressReporter, StepTime
from rerail.loop.run import Run
from rerail.loop.weight_watch import WeightWatch
from rerail.protocol import Exit
from rerail.rundir.records import Arguments, Manifest
from rerail.state.snapshot import InputPlace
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
        if run.healer and run.open_calls == 1:
            run.healer.close_opening()
        epochs = placement.epochs
        self.cursor, self.state, self.feed, self.epochs = run.cursor, state, feed, epochs.stop
        self._run, self._session = run, run.session
        self._arguments = {**arguments, "epochs": epochs.stop, "initial_epoch": epochs.start}
        self._arguments["data_size"] = feed.source.size

        saved = self.saved = run.saved_stage()
        sharded = not feed.source.same_on_all_ranks
        if saved and placement.reloaded:  # so its rate is a later one of this stage's, and no edit
            self._arguments |= {it: saved.manifest.plan.get(it) for it in arguments if it.startswith("learning_rate")}
        if saved and run.shifted and not saved.resized:
            state.script_random.take_from(saved.record)
        work = None if placement.reloaded else run.calls.get(self.cursor.stage)
        other_data = data_edits.other_data(run, state.data, saved, work)
        call = StageCall(
            self.cursor.stage, self.cursor.step, self._arguments, run.group.workers, sharded, work, other_data
        )
        self.resume_plan = plan_resume(call, run.manifests(), saved.record.position if saved else None)
        for notice in self.resume_plan.notices:
            self._session.announce(notice.reason, notice.message)

        self._first_step = saved.manifest.first_step if saved else self.cursor.step
        self.cursor.step = saved.manifest.step if saved else self.cursor.step
        self.cursor.epoch = saved.manifest.epoch if saved else epochs.start
        self.epoch_logs: Logs = dict(saved.manifest.logs) if saved else {}
        """The last whole epoch's."""
        self._said_slow_replay = False
        self.checkpointer = None
        if run.directory and self.resume_plan.action in ("start", "resume"):
            self.checkpointer = Checkpointer(run.directory, self._session, run.group, self.cursor.step)
        run.checkpointer = self.checkpointer
        self.healer = run.healer if self.checkpointer and run.open_calls == 1 else None
        self.backups = Backups(self.healer, self._session, run.group, state, feed) if self.healer else None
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
        for notice in self.state.data.tables.caveats():
            self.warn_if_new(notice.reason, notice.message)
        self.state.variables.align("shared", "seed")
        self.state.variables.spread_seeds()
        if self.checkpointer:
            self.feed.capture()  # finds out, before step 1, whether it can be saved
            self._announce_replay()
        if self._run.group.workers > 1 and (reason := self.feed.source.reads_all):
            message = f"every worker prepares all rows of the {self.feed.name}, not just its share, because {reason}"
            self.warn_if_new("SlowInput", message, warning=False)

    def _resume_input(self, saved: SavedStage | HeldStage) -> None:
        position = saved.record.position
        self.state.data.before_input(saved.record, saved.arrays)
        if self.resume_plan.action == "skip":
            self.feed.pass_by(position)
        elif self.resume_plan.restart_input_at:
            self.feed.resume(self.resume_plan.restart_input_at, None)
        elif not self.feed.resume(position, saved.iterator() if position.index else None):
            message = "the input did not give the same batches again, so this run is not exact: seed all that it draws"
            self._session.announce("Inexact", message)
        if isinstance(saved, HeldStage):
            self.feed.source.expect(saved.next_shards)

    def restore(self) -> None:
        """Brings the rest of the state to the checkpoint's."""
        assert self.saved
        self.state.restore(self.saved.snapshot(self.state.variables))
        if self.saved.resized:
            self.state.variables.spread_seeds()

    @property
    def steps_made(self) -> int:
        return self.cursor.step - (self._first_step or 0)

    def remaining_epochs(self) -> range:
        return range(self.cursor.epoch, self.epochs)

    def begin_epoch(self) -> None:
        cursor, steps = self.cursor, self.feed.steps
        total = cursor.step + steps * (self.epochs - cursor.epoch) - self.feed.batch if steps else None
        self._session.line.hold_pauses(self.checkpointer is not None)
        if self.healer and isinstance(self.saved, HeldStage):
            self.state.data.warn_of_lost()
            self.saved.close()
            self.healer.begin_replay()
        self.progress.send(
            activity="opening", stage=cursor.stage, epoch=cursor.epoch + 1, epochs=self.epochs, total_steps=total
        )

    def note_step(self, rows: int, took: StepTime, logs: Logs, steps: int = 1) -> None:
        made = range(self.cursor.step, self.cursor.step + steps)
        if (last := self.resume_plan.last_step) is not None and last in made:
            self._session.announce(
                "Inexact",
                f"stage {self.cursor.stage + 1} had stopped or raised by step {last} and now trains on, "
                "unsaved, since a later stage has the newest checkpoint: if that is meant, start a fresh run",
            )
        self.cursor.step += steps
        if self.checkpointer:
            copying = self.checkpointer.start_write_after_step(self.progress.excess_seconds(took.seconds, steps))
            took = dataclasses.replace(took, seconds=took.seconds - copying)
        if not self._session.is_newcomer:
            self.progress.note_step(rows, took, logs, steps)
            self._weights.note_step(logs)
        if self._first_step in [it + 1 - _STEPS_BEFORE_COMPARING for it in made]:
            with self._run.group.aside():
                self.comparison.diverged()

    def end_epoch(self, logs: Logs) -> None:
        self.cursor.epoch += 1
        self.epoch_logs = logs

    def input_place(self) -> InputPlace:
        assert self.checkpointer
        source, size = self.feed.source, self.checkpointer.iterator_bytes
        if size > STATE_LIMIT and not source.replay_reason:
            source.replay_reason = f"its state takes {size >> 20} MB"
            self._announce_replay()
        self._warn_of_slow_replay()
        with self.checkpointer.timing_stall():
            iterator = self.feed.capture()
            return InputPlace(self.feed.position(), self.state.note(), iterator)

    def take_due(self, *, backup: InputPlace | None, checkpoint: InputPlace | None, next_shards: Shards | None) -> None:
        """Takes whichever has a place."""
        diverged = [] if checkpoint is None else self.comparison.diverged()
        if self.backups and backup is not None:
            self.backups.take(backup, self._manifest(backup, finished=False), next_shards)
        if checkpoint is not None:
            self._take_checkpoint(checkpoint, diverged, finished=False)

    def _take_checkpoint(self, place: InputPlace, diverged: list[str], *, finished: bool) -> Manifest:
        assert self.checkpointer
        manifest = self._manifest(place, finished=finished)
        self.checkpointer.take(manifest, lambda: self.state.snapshot(place, finished=finished, diverged=diverged))
        return manifest

    def _manifest(self, place: InputPlace, *, finished: bool) -> Manifest:
        return Manifest(
            session=self._session.id,
            step=self.cursor.step,
            stage=self.cursor.stage,
            first_step=self._first_step,
            epoch=self.cursor.epoch,
            batch=place.position.batch,
            finished=finished,
            workers=self._session.workers,
            created=time.time(),
            spoilt_step=self._weights.since,
            logs={name: value for name, value in scalars(self.epoch_logs).items() if math.isfinite(value)},
            plan=self._arguments,
            earlier=tuple(map(str, self._run.stage_ends)),
            calls=tuple(map(self._run.calls.get, range(self.cursor.stage + 1))),
        )

    def _end_backups(self) -> None:
        """A checkpoint that training waits for cannot be made again with a newcomer."""
        if self.healer:
            self.healer.forget()

    def pause(self) -> NoReturn:
        assert self.checkpointer
        self._end_backups()
        self.progress.send(activity="saving")
        self.checkpointer.flush()
        self.progress.send()
        self._session.line.end(Exit(kind="paused"))

    def let_leave(self) -> None:
        """A rank that was given notice ends where the backup is, so that its newcomer makes no step again."""
        assert self.checkpointer
        self.progress.send(activity="saving")
        self.checkpointer.flush_for_leaving()
        if self._session.line.orders.leave:
            self._session.line.end(Exit(kind="paused"))

    def finish(self) -> None:
        """Saves the state in which the stage ends, and leaves the script the same on every rank.

        A stage that made no step saves nothing, since a checkpoint is named by its step and the stage before has it.
        """
        self._end_backups()
        if self._run.group.rank == 0 and (self.resume_plan.action != "skip" or self._weights.since is not None):
            self._weights.look()
        if isinstance(self.saved, SavedStage) and self.resume_plan.action == "skip":
            self._run.stage_ends.append(self.saved.stored.name)
            self.progress.note_logs(self.epoch_logs)
        elif self.checkpointer and (self.saved or self.cursor.step != self._first_step):
            self.progress.send(activity="saving")
            place = InputPlace(self.feed.position(), self.state.note())
            manifest = self._take_checkpoint(place, self.comparison.diverged(), finished=True)
            self.checkpointer.flush()
            self._run.stage_ends.append(manifest.name)
            self._session.folders.pull_files()
        self._weights.tell()
        self.state.variables.unite_seeds()
        cursor = self.cursor
        self.progress.send(stage=cursor.stage, epoch=cursor.epoch, epochs=self.epochs, total_steps=cursor.step)

    def close(self) -> None:
        """Also after an exception, which the script may catch before it begins another stage."""
        self._weights.tell()
        self.cursor.stage += 1
        self._end_backups()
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
