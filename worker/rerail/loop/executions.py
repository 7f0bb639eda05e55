"""Making an epoch's steps: one by one, or several in one call where `steps_per_execution` allows that."""

from rerail.exchange.ballot import Tally
from rerail.feeds.rows import Batch
from rerail.loop.lockstep import Lockstep
from rerail.loop.stage import Stage
from rerail.loop.training_step import TrainingStep
from rerail.state.fit_state import FitState


class Executions:
    """An execution's first step has votes. If the step can be repeated in one call, the later batches are held back."""

    def __init__(self, lockstep: Lockstep, stage: Stage, training: TrainingStep, fit_state: FitState) -> None:
        self._lockstep, self._stage, self._training, self._fit_state = lockstep, stage, training, fit_state
        self.tally = Tally()
        """That of the last step that had votes."""
        self._held: list[Batch] = []
        self._is_holding = False

    def add(self, batch: Batch, *, is_last: bool, stopping: bool) -> None:
        """`is_last` says that the batch ends its execution."""
        if self._is_holding and (repeated := self._training.repeated()):
            self._held.append(batch)
            if is_last or repeated.has_enough(self._held) or self._lockstep.checkpoint_follows(len(self._held)):
                self.flush()
        else:
            self._make_step(batch, stopping=stopping)
            self._is_holding = not (is_last or self.tally.slow)

    def flush(self) -> None:
        held, self._held, self._is_holding = self._held, [], False
        if held and (repeated := self._training.repeated()):
            self._fit_state.logs = self._lockstep.without_votes(held, lambda: repeated.run_all(held)).logs
            self._training.note_count(self._stage.steps_made)

    def _make_step(self, batch: Batch, *, stopping: bool) -> None:
        step = self._training.step.for_batch(batch)
        result = self._lockstep.make(step, batch, self._training.variables.entries, stop=stopping)
        if len(step.own.optimizers) > self._training.saved_optimizers:
            message = "the step uses an optimizer that its first call did not, and that no checkpoint holds"
            self._stage.note_unrestorable(f"{message}: make it an attribute of the model, and build it before fit")
        if not result.tally.all_stop:
            self._fit_state.logs = result.logs
        self._lockstep.conclude(batch, result)
        self._training.note_count(self._stage.steps_made)
        self.tally = result.tally
