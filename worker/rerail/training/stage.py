"""One `fit` call or hand-written loop: where it resumes, when it is saved, and when it pauses."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rerail.errors import RerailError
from rerail.feeds import randomness
from rerail.feeds.feed import Feed, Position
from rerail.feeds.rows import Batch
from rerail.feeds.source import STATE_LIMIT
from rerail.protocol import Exit
from rerail.rundir.records import Manifest
from rerail.training import tensors, values
from rerail.training.checkpointer import Checkpointer
from rerail.training.reading import Saved
from rerail.training.reporting import Reporter, scalars
from rerail.training.run import Run
from rerail.training.state import State
from rerail.training.writing import Snapshot

Plan = dict[str, float | int | str | None]


class Stage:
    def __init__(
        self,
        run: Run,
        *,
        state: State,
        feed: Feed,
        plan: Plan,
        epochs: range,
        describe: Callable[[dict[str, np.ndarray]], dict[str, Any]] = lambda _: {},
    ) -> None:
        """`describe` adds the caller's own state to each checkpoint's record."""
        self.run, self.state, self.feed, self._describe = run, state, feed, describe
        self.plan: Plan = {**plan, "epochs": epochs.stop, "initial_epoch": epochs.start, "data_size": feed.source.size}
        self.epoch, self.epochs = epochs.start, epochs.stop
        self.epoch_logs: dict[str, Any] = {}
        self.input_seconds = 0.0
        self.changed: set[str] = set()
        self.done = False
        """Whether an earlier session finished this stage."""
        self._first_step: int | None = run.step
        self.saved = self._find_saved()
        self.repeated = not self.saved and run.repeating
        """A stage that made no step, or that an exception ended, has no last checkpoint. It runs again, unsaved."""
        self._checkpointer = Checkpointer(run) if run.directory and not (self.done or self.repeated) else None
        self.reporter = Reporter(run, self._checkpointer)
        self._pausing = self._resizing = self._just_saved = False

    def _find_saved(self) -> Saved | None:
        if not (found := self.run.saved_stage()):
            return None
        stored, latest = found
        name, manifest = stored.name, stored.manifest
        self.changed = {key for key in self.plan if self.plan[key] != manifest.plan.get(key)}
        if manifest.workers != self.run.group.workers and not self.feed.source.same_on_all_ranks:
            self.changed.discard("data_size")
        edits = ", ".join(f"{key} {manifest.plan.get(key)} -> {self.plan[key]}" for key in sorted(self.changed))
        longer = latest and self.epochs > int(manifest.plan.get("epochs") or 0)
        self.done = manifest.finished and not longer
        if self.done and edits:
            raise RerailError(
                f"stage {self.run.stage + 1} has finished, and its arguments have changed since ({edits}): "
                "undo the edit, or start again with `rerail run --fresh` or another directory"
            )
        if edits:
            self.run.session.announce("Edited", f"resuming with {edits}")
        if manifest.first_step not in (None, self.run.step):
            self.run.session.announce(
                "Inexact",
                f"a stage with no checkpoint ran again and ended at step {self.run.step}, not {manifest.first_step}; "
                f"stage {self.run.stage + 1} goes on from its own checkpoint, without that change",
            )
        self._first_step = manifest.first_step
        self.run.step, self.epoch, self.epoch_logs = name.step, manifest.epoch, dict(manifest.logs)
        return Saved(stored, self.run.group)

    def warn(self, reason: str, message: str, *, warning: bool = True) -> None:
        """Says something about the script once in a run, not once in a session."""
        if not (self.saved or self.repeated):
            self.run.session.announce(reason, message, warning=warning)

    def enter(self) -> None:
        """Brings the input to where the stage stands, or a new stage's variables to rank 0's values."""
        if self.saved:
            self._resume_input(self.saved)
        else:
            self.state.align("shared", "statistic", "seed")
            self.state.spread_seeds()
            if self._checkpointer:
                self.feed.capture()  # finds out, before step 1, whether it can be saved
                self._announce_replay()

    def _announce_replay(self) -> None:
        if reason := self.feed.source.replay_reason:
            message = f"a resume will read the input again up to its position, because {reason}"
            self.run.session.announce("ResumesByReplay", message, warning=False)

    def _resume_input(self, saved: Saved) -> None:
        position = Position(**saved.record["position"])
        if self.done:
            self.feed.source.pass_by(position.number, position.index)
            return
        if saved.resized and position.index and not self.feed.source.same_on_all_ranks:
            lost = f", and epoch {self.epoch + 1} starts again" if position.batch else ""
            self.run.session.announce("Edited", f"the shards have changed, so a new pass over them begins{lost}")
            self.feed.resume(Position(position.number + 1), None)
        elif self.changed & {"batch_size", "data_size", "steps_per_epoch"}:
            self.run.session.announce("Edited", f"the input has changed, so epoch {self.epoch + 1} starts again")
            self.feed.resume(Position(position.number), None)
        elif not self.feed.resume(position, saved.iterator() if position.index else None):
            self.run.session.announce(
                "Inexact",
                "the input did not give the same batches again, so this run is not exact: seed all that it draws",
            )

    def restore(self) -> None:
        """Brings every variable and tracked object to where the stage stands."""
        assert self.saved
        self.saved.restore(self.state)
        for name, state in self.saved.value("tracked").items():
            if hasattr(self.run.tracked.get(name), "set_state"):
                self.run.tracked[name].set_state(state)
        if not self.feed.source.draws_in_background:
            randomness.restore(self.saved.value("random"))

    def begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        steps = self.feed.steps
        total = self.run.step + steps * (self.epochs - epoch) - self.feed.batch if steps else None
        self.run.channel.hold_pauses(self._checkpointer is not None)
        self.reporter.send(
            activity="opening", stage=self.run.stage, epoch=epoch + 1, epochs=self.epochs, total_steps=total
        )

    def next_batch(self) -> Batch | None:
        """Takes any checkpoint that is due first. It is written only once a step has followed it.

        So a checkpoint that falls due on an epoch's last step comes after the epoch's callbacks, and none can have
        the same step, and so the same name, as the one that ends the stage.
        """
        saver, started = self._checkpointer, time.monotonic()
        pausing = self._pausing or (self._resizing and (self.feed.source.same_on_all_ranks or not self.feed.batch))
        mark = None
        if saver and (saver.due() or (pausing and saver.behind())):
            if saver.iterator_bytes > STATE_LIMIT and not self.feed.source.replay_reason:
                self.feed.source.replay_reason = f"its state takes {saver.iterator_bytes >> 20} MB"
                self._announce_replay()
            iterator = self.feed.capture()
            mark = self.feed.position(), iterator
            saver.charge(time.monotonic() - started)
            started = time.monotonic()
        batch = self.feed.next()
        self.input_seconds = time.monotonic() - started
        if batch is None or not saver:
            return batch
        if mark:
            saver.take(lambda: self._snapshot(*mark, finished=False))
            self._just_saved = True
        if pausing:
            self.reporter.send(activity="saving")
            saver.confirm()
            self.reporter.send()
            self.run.channel.end(Exit(kind="paused"))
        return batch

    def votes(self) -> list[bool]:
        wanted, written = self._checkpointer.votes() if self._checkpointer else (False, False)
        return [wanted, written, self.run.channel.orders.pause, self.run.channel.orders.resize]

    def count(self, votes: Sequence[int]) -> None:
        self._pausing, self._resizing = votes[2] > 0, votes[3] > 0
        if self._checkpointer:
            self._checkpointer.count(votes[0], votes[1])

    def note_step(self, batch: Batch, started: tuple[float, float], logs: dict[str, Any]) -> None:
        """`started` is what `clocks` gave before the step."""
        seconds, cpu = (now - then for now, then in zip(clocks(), started, strict=True))
        self.run.step += 1
        if self._checkpointer:
            self._checkpointer.release()
        if self._just_saved and self._checkpointer:  # this step copied the variables that the snapshot holds
            excess = min(seconds, max(0.0, seconds - (self.reporter.usual_step_seconds or seconds)))
            self._checkpointer.charge(excess)
            seconds -= excess
        self._just_saved = False
        self.reporter.note_step(
            rows=batch.total, step_seconds=seconds, cpu_seconds=cpu, input_seconds=self.input_seconds, logs=logs
        )

    def finish(self) -> None:
        """Saves the state in which the stage ends, and leaves the script the same on every rank."""
        if self.done:
            assert self.saved
            self.run.finals.append(self.saved.name)
            self.reporter.note_logs(self.epoch_logs)
        elif self._checkpointer and (self.saved or self.run.step != self._first_step):
            self.reporter.send(activity="saving")
            self._checkpointer.take(lambda: self._snapshot(self.feed.position(), None, finished=True))
            self.run.finals.append(self._checkpointer.confirm())
            self.run.session.folders.pull_files()
        self.state.spread_seeds(-1)
        self.state.align("seed")
        self.reporter.send(stage=self.run.stage, epoch=self.epoch, epochs=self.epochs, total_steps=self.run.step)

    def close(self) -> None:
        self.run.stage += 1
        self.run.channel.hold_pauses(False)
        if self._checkpointer:
            self._checkpointer.close()
        if self.saved:
            self.saved.close()

    def _snapshot(self, position: Position, iterator: Any, *, finished: bool) -> Snapshot:
        arrays: dict[str, np.ndarray] = {}
        tracked = {}
        for name, thing in self.run.tracked.items():
            if hasattr(thing, "get_state"):
                try:
                    tracked[name] = values.encode(thing.get_state(), arrays)
                except TypeError as error:
                    raise RerailError(f"the state of tracked {name!r} holds {error}, which cannot be saved") from None
        part, own = self.state.part(), self.state.unshared()
        record = {
            "position": dataclasses.asdict(position),
            "variables": [entry.describe() for entry in self.state.entries],
            "own": [entry.name for entry in own],
            "random": values.encode(randomness.capture(), arrays),
            "tracked": {"dict": list(tracked.items())},
            **self._describe(arrays),
        }
        manifest = Manifest(
            session=self.run.identity,
            step=self.run.step,
            stage=self.run.stage,
            first_step=self._first_step,
            epoch=self.epoch,
            batch=position.batch,
            finished=finished,
            workers=self.run.group.workers,
            created=time.time(),
            logs={name: value for name, value in scalars(self.epoch_logs).items() if math.isfinite(value)},
            plan=self.plan,
            earlier=tuple(map(str, self.run.finals)),
        )
        return Snapshot(manifest, _read(part), {**_read(own), **arrays}, record, iterator)


def clocks() -> tuple[float, float]:
    return time.monotonic(), time.process_time()


def _read(entries: list[Any]) -> dict[str, Any]:
    return dict(zip((it.name for it in entries), tensors.snapshot(it.variable for it in entries), strict=True))
