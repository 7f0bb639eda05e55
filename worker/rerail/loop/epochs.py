"""The epochs of a `fit`: Keras's callbacks and validation around the lockstep driver, and resuming among them."""

import contextlib
import itertools
import time
from collections.abc import Container, Iterator

import keras

from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch
from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Model
from rerail.loop.callbacks import Callbacks
from rerail.loop.caveats import caveats, unrestorable
from rerail.loop.executions import Executions
from rerail.loop.lockstep import Lockstep
from rerail.loop.placement import Placement
from rerail.loop.resume import Resume
from rerail.loop.run import Run
from rerail.loop.stage import Stage
from rerail.loop.training_step import TrainingStep
from rerail.loop.validation import Validation
from rerail.objects import randomness
from rerail.rundir.records import Arguments
from rerail.state import upgrades
from rerail.state.data_state import DataState
from rerail.state.fit_state import FitState
from rerail.state.script_random import ScriptRandom
from rerail.state.state import State
from rerail.step import logs as step_logs


class EpochLoop:
    """One `fit` that has epochs to train. Making it traces the step, to find the variables to save."""

    def __init__(
        self,
        run: Run,
        model: Model,
        feed: Feed,
        callbacks: Callbacks,
        validation: Validation | None,
        seeds: keras.random.SeedGenerator,
        arguments: Arguments,
        placement: Placement,
        script_random: ScriptRandom,
    ) -> None:
        self._run, self._model, self._feed, self._callbacks, self._validation = run, model, feed, callbacks, validation
        self._adapter = adapter = adapters.of(model)
        self._training = training = TrainingStep(run, model, feed, seeds, script_random)
        step = training.step
        own = [callbacks.may_act_alone, callbacks.of_every_rank, callbacks.saves_models]
        alone, names, saves = zip(*run.course.recalled("callbacks", run.group.gather)(own), strict=True)
        callbacks.shared_logs.is_on = are_same = all(each == names[0] for each in names)
        self._hooks_may_differ = any(alone) or not are_same
        self._saves_models = any(saves)
        parts = [*adapter.layers(model), *adapter.variables(model), *step.own.optimizers]
        inputs = [each.script_objects() for each in (feed, *([validation.feed] if validation else []))]
        of_the_stage = (entry.variable for entry in training.variables.entries)
        callbacks.states.begin(parts, of_the_stage, itertools.chain(*inputs))
        feed.source.note_reached_in_steps(callbacks.reached_in_steps())
        if validation:
            validation.evaluation.design = training.design
        validation_feed = validation.feed if validation else None
        self._fit_state = FitState(model, callbacks.states, validation_feed, training.design.record)
        traces = [step.traced] if step.traced else []
        data = DataState(feed, validation_feed, traces, callbacks.states.watched())
        state = State(training.variables, run.tracked, self._fit_state, data, script_random)

        rates = [rate for rate in map(adapter.learning_rate_variable, step.own.optimizers) if rate is not None]
        self._rates = {f"learning_rate_{n}" if n else "learning_rate": rate for n, rate in enumerate(rates)}
        self._given_rates = {name: float(str(rate.numpy())) for name, rate in self._rates.items()}
        self._resume = Resume.begin(run, state, feed, {**arguments, **self._given_rates}, placement)
        self.stage = Stage(run, self._resume)
        self._unbegun = not self.stage.saved
        self.stage.note_unrestorable(unrestorable(step))

    def run(self, validated: Container[int]) -> None:
        """`validated` has the numbers, from 1, of the epochs that end with a validation."""
        stage = self.stage
        self._enter()
        if self._resume.plan.action == "skip":
            self._run.course.in_stage(stage.cursor.stage)
            self._restore(is_last=True)
            self._model.stop_training = bool(stage.saved and stage.saved.record.stop_training)
            self._resume.settle_files()
        else:
            self._begin_training()
            self._train_epochs(validated)
            self._end_training()
        stage.finish()

    def _enter(self) -> None:
        stage, run = self.stage, self._run
        # Resuming a feed can reseed NumPy, so the training feed must be resumed last.
        if stage.saved and self._validation and (position := stage.saved.record.validation):
            if self._resume.plan.action == "skip":
                self._validation.feed.pass_by(position)
            else:
                self._validation.feed.resume(position, None, rewound=True)
        stage.enter()
        if stage.saved:
            run.course.adopt(upgrades.file_sizes(stage.saved.record, self._callbacks.csv_files()), run.cursor.stage)
            self._callbacks.states.note_input_resumed(in_background=self._feed.source.draws_in_background)
        else:
            self._feed.begin_call()
            # After a restart, a script that skips finished stages would draw other first weights for a new model, and
            # one that resumes by itself from its own files would make another call.
            may_differ = run.cursor.stage or run.session.takes_over or self._saves_models
            if stage.checkpointer and may_differ and self._model is not run.exporter.last_model:
                stage.checkpointer.save_first_step()

    def _follow_hooks(self, batch: Batch) -> None:
        """Before each step."""
        stage, training, session = self.stage, self._training, self._run.session
        if training.follow_hooks(batch, before_first_step=self._unbegun):
            self._follow_new_step()
        if self._unbegun:
            for notice in caveats(training.step, batch.total, per_replica=session.settings.per_replica):
                stage.warn_if_new(notice.reason, notice.message, warning=notice.warning)
        self._unbegun = False

    def _follow_new_step(self) -> None:
        self.stage.note_unrestorable(unrestorable(self._training.step))
        self.stage.state.follow(self._training.variables)

    @contextlib.contextmanager
    def _in_hooks(self, name: str) -> Iterator[None]:
        """`name` tells this call of the hooks from the stage's others. Without one, it counts as before the stage."""
        started, course, cursor = time.monotonic(), self._run.course, self._run.cursor
        if name:
            course.in_stage(cursor.stage, f" {name} {cursor.epoch} {cursor.step}")
        else:
            course.before_stage(cursor.stage)
        yield
        course.flush()
        self.stage.progress.callback_seconds += time.monotonic() - started

    def _follow_rank_zero(self) -> None:
        """After the hooks between two epochs, in which rank 0 alone may have set the weights or the learning rate."""
        if self._hooks_may_differ:
            self._training.variables.align("shared", "seed")

    def _restore(self, *, is_last: bool) -> None:
        """A learning rate that was edited in the script wins over the saved one."""
        assert self.stage.saved
        if self._training.follow_record(self.stage.saved.record.design):
            self._follow_new_step()
        self._resume.restore(is_last=is_last)
        for name in self._resume.plan.edited & self._rates.keys():
            self._rates[name].assign(self._given_rates[name])

    def _begin_training(self) -> None:
        if self._resume.plan.action == "repeat":
            self._callbacks.leave_out_writers()
        self._model.stop_training = False
        self._training.note_count(self.stage.steps_made)
        with self._in_hooks(""):
            self._callbacks.call("on_train_begin", {})
        if saved := self.stage.saved:  # only now, because callbacks reset their state in on_train_begin
            self._restore(is_last=saved.manifest.finished)
        if not saved or saved.manifest.finished or not self.stage.remaining_epochs():
            self._run.course.in_stage(self._run.cursor.stage)
            self._resume.settle_files()

    def _train_epochs(self, validated: Container[int]) -> None:
        stage, model = self.stage, self._model
        mid_epoch = bool(stage.saved and not stage.saved.manifest.finished)
        for epoch in stage.remaining_epochs():
            self._begin_epoch(epoch, resumed=mid_epoch)
            mid_epoch = False
            if not self._train_epoch():
                self._run.session.announce("OutOfData", f"the training data ran out before epoch {epoch + 1}")
                return
            self._end_epoch(epoch, validate=epoch + 1 in validated)
            if any(self._run.group.gather(bool(model.stop_training))):
                model.stop_training = True
                return
            self._feed.after_callbacks()

    def _begin_epoch(self, epoch: int, *, resumed: bool) -> None:
        self._model.reset_metrics()
        if not (resumed or self._feed.source.draws_in_background):
            randomness.reseed(randomness.derive(self._run.seed, self._run.cursor.stage, epoch))
        with self._in_hooks("epoch begin"):
            self._callbacks.call("on_epoch_begin", epoch, {})
        self._callbacks.states.note_opened()
        if resumed:
            self._restore(is_last=True)  # the checkpoint holds on_epoch_begin's effects, which must not count twice
            self._resume.settle_files()
        else:
            self._follow_rank_zero()
        self.stage.begin_epoch()

    def _train_epoch(self) -> bool:
        """Returns whether there was any data. Keras calls the batch hooks around each *execution* of several steps."""
        model, every = self._model, self._adapter.steps_per_execution(self._model)
        lockstep = Lockstep(self._feed, self._run.group, self.stage, trains=True)
        executions, index = Executions(lockstep, self.stage, self._training, self._fit_state), self._feed.batch - 1
        is_joining = self.stage.is_joining  # the others have called the hooks that come before that step
        for batch in lockstep:
            index = self._feed.batch - 1
            begins, ends = index % every == 0, (index + 1) % every == 0
            stopping = begins and bool(model.stop_training)
            if begins and not (stopping or is_joining):
                with self._in_hooks("batch begin"):
                    self._callbacks.call_for_batch("on_train_batch_begin", index, {})
            is_joining = False
            self._follow_hooks(batch)
            executions.add(batch, is_last=ends, stopping=stopping)
            if ends and not executions.tally.all_stop:
                self._end_batch(index)
        executions.flush()
        if self.stage.handover:
            self.stage.handover.end_steps()
        if executions.tally.any_stop:
            model.stop_training = True
        elif (index + 1) % every:
            self._end_batch(index)
        if model.stop_training or self.stage.cursor.epoch + 1 == self.stage.epochs:
            self._feed.source.end_reads()
        self._feed.end_epoch(stopped=bool(model.stop_training), callbacks_follow=True)
        return index >= 0

    def _end_batch(self, index: int) -> None:
        with self._in_hooks("batch end"):
            self._callbacks.call_for_batch("on_train_batch_end", index, self._fit_state.logs)

    def _end_epoch(self, epoch: int, *, validate: bool) -> None:
        stage = self.stage
        if self._hooks_may_differ:
            stage.comparison.diverged()  # or following rank 0 after the hooks would hide a fault
            self._training.variables.align("total")  # a callback of rank 0's alone may have evaluated the model
        logs = step_logs.of_epoch(self._model, self._fit_state.logs)
        if self._validation and validate:
            stage.progress.send(activity="evaluating")
            self._run.course.in_stage(stage.cursor.stage, f" validation {epoch}")
            reseeds, started = self._validation.feed.source.draws_in_background, time.monotonic()
            with randomness.preserved() if reseeds else contextlib.nullcontext():
                logs |= {f"val_{name}": value for name, value in self._validation.run(self._callbacks, stage).items()}
            stage.progress.validation_seconds += time.monotonic() - started
        stage.progress.note_logs(logs)
        stage.progress.send(activity="callbacks")
        with self._in_hooks("epoch end"):
            self._callbacks.call("on_epoch_end", epoch, logs)
        stage.end_epoch(logs)

    def _end_training(self) -> None:
        self.stage.progress.send(activity="callbacks")
        self._adapter.finalize(self._model)
        with self._in_hooks("end"):
            self._callbacks.call("on_train_end", self.stage.epoch_logs)
        self._follow_rank_zero()
