"""One `fit` call or hand-written loop: its steps' count, and its checkpoints."""

import dataclasses
import math
import time
from typing import NoReturn

from rerail.checkpoint.checkpointer import Checkpointer
from rerail.checkpoint.reader import SavedStage
from rerail.errors import RerailError
from rerail.feeds.position import Position
from rerail.feeds.rows import Batch
from rerail.frameworks.interfaces import Logs
from rerail.loop.comparison import Comparison
from rerail.loop.progress import ProgressReporter, StepTime
from rerail.loop.resume import Resume
from rerail.loop.run import Run
from rerail.loop.weight_watch import WeightWatch
from rerail.protocol import Exit
from rerail.recovery.handover import Handover
from rerail.recovery.live_stage import LiveStage
from rerail.rundir.records import Manifest
from rerail.state.snapshot import InputState, Snapshot
from rerail.step.logs import scalars

_STEPS_BEFORE_COMPARING = 3
_SLOW_REPLAY_SECONDS = 10


class Stage:
    """Its loop calls `enter`, `resume.restore` if it was saved, `finish`, and always `close`."""

    def __init__(self, run: Run, resume: Resume) -> None:
        self._run, self._session, self.cursor = run, run.session, run.cursor
        self.resume, self.saved, self.state, self.feed = resume, resume.saved, resume.state, resume.feed
        self.epochs, self._first_step = resume.epochs.stop, resume.first_step
        saved = self.saved.manifest if self.saved else None
        self.epoch_logs: Logs = dict(saved.logs) if saved else {}
        """The last whole epoch's."""
        self._said_slow_replay = False
        self.checkpointer = self.handover = None
        if run.past.recorder and resume.plan.action in ("start", "resume"):
            self.checkpointer = Checkpointer(run.past.recorder, self._session, run.group, run.course)
        if run.group.healer and self.state.callbacks and self.checkpointer and run.open_calls == 1:
            self.handover = Handover(run.session, run.group, run.course, self.state, self.feed)
        self._joined_batch: Batch | None = None
        self.progress = ProgressReporter(self._session.line, self.cursor, self.checkpointer)
        spoilt_step = saved.spoilt_step if saved else None
        self._weights = WeightWatch(run, self.state.soundness, self.checkpointer, spoilt_step)
        self.comparison = Comparison(run.session, run.group, self.state, self.checkpointer)

    def warn_if_new(self, reason: str, message: str, *, warning: bool = True) -> None:
        """Says something about the script once in a run, not once in a session."""
        if self.resume.plan.action == "start":
            self._session.announce(reason, message, warning=warning)

    def enter(self) -> None:
        """Brings the input to the saved place or, in a new stage, the variables to rank 0's values."""
        if self.saved:
            self._joined_batch = self.resume.move_input()
            return
        self.state.variables.align("shared", "seed")
        self.state.variables.spread_seeds()
        if self.checkpointer:
            self.feed.capture()  # finds out, before step 1, whether it can be saved
            self._announce_replay()
        if self._run.group.size > 1 and (reason := self.feed.source.reads_all):
            message = f"every worker prepares all rows of the {self.feed.name}, not just its share, because {reason}"
            self.warn_if_new("SlowInput", message, warning=False)

    def take_in_newcomers(self, batch: Batch) -> None:
        """Before each attempt at a training step."""
        while self.handover and self.handover.is_due():
            self.handover.give(self._manifest(self.feed.position()), batch)

    def join_step(self) -> Batch | None:
        """On a newcomer, once: takes its place, and returns the batch of the step in which the others wait."""
        batch, self._joined_batch = self._joined_batch, None
        if batch:
            assert isinstance(self.saved, LiveStage)
            assert self.handover
            self.handover.take_over(self.saved)
            self._run.past.note_arrived()
            self.saved.close()
        return batch

    @property
    def is_joining(self) -> bool:
        return self._joined_batch is not None

    @property
    def must_wait(self) -> bool:
        """Whether the members may take no checkpoint, since they cannot stand in for those that are missing."""
        return bool((healer := self._run.group.healer) and healer.state.must_wait)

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
        if (last := self.resume.plan.last_step) is not None and last in made:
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
        if not self.must_wait:
            self._take_checkpoint(inputs, diverged, finished=False)

    def _take_checkpoint(self, inputs: InputState, diverged: list[str], *, finished: bool) -> Manifest:
        assert self.checkpointer
        manifest, state = self._manifest(inputs.position, finished=finished), self.state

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

    def _manifest(self, position: Position, *, finished: bool = False) -> Manifest:
        return Manifest(
            session=self._session.id,
            step=self.cursor.step,
            stage=self.cursor.stage,
            first_step=self._first_step,
            epoch=self.cursor.epoch,
            batch=position.batch,
            finished=finished,
            workers=self._run.group.workers,
            created=time.time(),
            spoilt_step=self._weights.since,
            logs={name: value for name, value in scalars(self.epoch_logs).items() if math.isfinite(value)},
            plan=self.resume.arguments,
            earlier=tuple(map(str, self._run.stages.ends)),
            calls=tuple(map(self._run.stages.calls.get, range(self.cursor.stage + 1))),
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
        if self._run.group.leads and (self.resume.plan.action != "skip" or self._weights.since is not None):
            self._weights.look()
        if isinstance(self.saved, SavedStage) and self.resume.plan.action == "skip":
            self._run.stages.note_end(self.saved.stored.name)
            self.progress.note_logs(self.epoch_logs)
        elif self.checkpointer and (self.saved or self.cursor.step != self._first_step):
            self.progress.send(activity="saving")
            inputs = InputState(self.feed.position(), self.state.note())
            manifest = self._take_checkpoint(inputs, self.comparison.diverged(), finished=True)
            self.checkpointer.flush()
            self._run.stages.note_end(manifest.name)
            self._run.course.pull_files()
            self._run.course.pull_carried()
        self._weights.tell()
        self.state.variables.unite_seeds()
        cursor = self.cursor
        self.progress.send(stage=cursor.stage, epoch=cursor.epoch, epochs=self.epochs, total_steps=cursor.step)

    def close(self) -> None:
        """Also after an exception, which the script may catch before it begins another stage."""
        self._weights.tell()
        self._run.stages.leave()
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
