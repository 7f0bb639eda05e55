"""A fit's training step and the variables that it works on, which are found anew whenever Keras would trace anew."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import numpy as np

from rerail.feeds.feed import Feed
from rerail.feeds.rows import Batch
from rerail.frameworks import adapters, variables
from rerail.frameworks.interfaces import Model
from rerail.loop import summaries
from rerail.loop.run import Run
from rerail.state import discovery, tensors, variable_set
from rerail.state.script_random import ScriptRandom
from rerail.state.snapshot import VariableSpec
from rerail.state.variable_set import VariableSet
from rerail.step.design import Design, DesignRecord, Settings
from rerail.step.kinds import step_for
from rerail.step.repeated import RepeatedStep
from rerail.step.step import Step


class TrainingStep:
    """Keras traces at the first step, after the opening hooks. A resume needs the variables before those, so this
    traces at once, and again if the hooks have changed anything that a trace depends on."""

    def __init__(
        self, run: Run, model: Model, feed: Feed, seeds: keras.random.SeedGenerator, script_random: ScriptRandom
    ) -> None:
        self._run, self._model, self._feed, self._seeds = run, model, feed, seeds
        self._adapter = adapter = adapters.of(model)
        counter = adapter.counters(model).get("train_step")
        self._counter = None if counter is None else variables.local(counter)
        self._unbuild = self._build_ahead()
        is_built = all(layer.built for layer in adapter.layers(model))
        skipped = run.past.skipped_variables(run.cursor.stage)
        if not (is_built and skipped is not None and self._finds_all_untraced(skipped)):
            with contextlib.nullcontext() if is_built else script_random.building():
                self.step = self._traced(feed.example)
        if run.session.is_understudy and skipped is None:
            self.step.optimize_ahead()
        self.design = Design(model)
        self.design.traced["train_step"] = {}
        self._find_variables()

    def follow_hooks(self, batch: Batch, *, before_first_step: bool) -> bool:
        """Returns whether the step, and so its variables, are new. Every rank must call this."""
        stale = self._model.train_function is not self._function
        if before_first_step and self.step.traced:
            own = [stale or self._is_stale(self.design.changes()), self.design.changes(with_globals=False)]
            stales, changes = zip(*self._run.group.gather(own), strict=True)
            if stale := any(stales):
                self.design.restore_settings(changes[0])  # a callback of rank 0's alone may have made them
        if stale:
            self.design.note_compilation()
            self._trace_again(self.design.changes(), lambda: batch, may_rebuild=before_first_step)
        return stale

    def follow_record(self, record: DesignRecord) -> bool:
        """Makes the model and the step what they were in the session that saved `record`, whatever hooks have run.

        Returns as `follow_hooks` does.
        """
        design = self.design
        renewed = design.compile_as(record["compiled"]) or self._model.train_function is not self._function
        design.restore_settings(record["settings"])
        wanted = record["traced"].get("train_step", {})
        if stale := any(self._run.group.gather(renewed or bool(self.step.traced and self._is_stale(wanted)))):
            with design.as_traced(wanted):
                self._trace_again(wanted, self._feed.example, may_rebuild=True)
        design.restore_traced({**record["traced"], "train_step": wanted})
        return stale

    def note_count(self, steps: int) -> None:
        """The stage has made so many."""
        if (counter := self._counter) is not None:
            tensors.assign([counter], [np.array(steps)])

    def repeated(self) -> RepeatedStep | None:
        """The step, if it can be made several times with no Python between."""
        counts = any(use.variable is self._counter for use in self.step.used)
        return self.step if isinstance(self.step, RepeatedStep) and not counts else None

    def _is_stale(self, wanted: Settings) -> bool:
        return wanted != self.design.traced["train_step"] or summaries.writer() is not self._writer

    def _trace_again(self, settings: Settings, example: Callable[[], Batch], *, may_rebuild: bool) -> None:
        if may_rebuild and self._unbuild():
            self._unbuild = self._build_ahead()
        self.step, self.design.traced["train_step"] = self._traced(example), settings
        self._find_variables()

    def _finds_all_untraced(self, saved: list[VariableSpec]) -> bool:
        """A stage that is skipped needs only its variables. Most models show them all without a trace."""
        model = self._model
        if type(model).train_step is not self._adapter.keras.Model.train_step:
            return False
        with contextlib.suppress(Exception):  # the trace will raise it again, if it is the script's fault
            self._adapter.build_metrics(model, self._feed.spec())
        self.step = self._untraced()
        self.step.own.optimizers.append(model.optimizer)
        return [spec[1:] for spec in variable_set.specs_of(self._entries())] == [spec[1:] for spec in saved]

    def _traced(self, example: Callable[[], Batch]) -> Step:
        step = self._untraced()
        step.prepare(example)
        self._adapter.show_step(self._model, step.traced)
        return step

    def _untraced(self) -> Step:
        run, model = self._run, self._model
        per_replica = run.session.settings.per_replica
        step = step_for(model, "train_step", self._feed, run.group, self._seeds, per_replica=per_replica)
        model.make_train_function()  # which traces nothing, and tells whether a callback asks for a new one
        self._function, self._writer = model.train_function, summaries.writer()
        return step

    def _entries(self) -> Iterator[discovery.Entry]:
        step = self.step
        return discovery.of_fit(self._model, step.own.optimizers, step.used, self._seeds.state, self._run.tracked)

    def _find_variables(self) -> None:
        self.variables = VariableSet(self._entries(), self._run.group, in_fit=True)
        self.saved_optimizers = len(self.step.own.optimizers)

    def _build_ahead(self) -> Callable[[], bool]:
        """Saves tracing the step twice, where it is plain what the first trace would build.

        Returns what undoes that if a hook has thawed more variables, for which Keras would have built the optimizer.
        """
        variables.global_seed()
        model, adapter, optimizer = self._model, self._adapter, self._model.optimizer
        usual = type(model).train_step is adapter.keras.Model.train_step and all(
            layer.built for layer in adapter.layers(model)
        )
        if not (usual and optimizer and model.trainable_variables) or adapter.is_built(optimizer):
            return lambda: False
        undo, built_for = adapter.undoer(optimizer), set(map(id, model.trainable_variables))
        adapter.build_optimizer(model)

        def unbuild() -> bool:
            if thawed := model.optimizer is optimizer and not built_for.issuperset(map(id, model.trainable_variables)):
                undo()
            return thawed

        return unbuild
