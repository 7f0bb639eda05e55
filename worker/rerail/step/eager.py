"""A step that runs as Python code, for `run_eagerly=True`."""

from collections.abc import Callable

from rerail.exchange.ballot import Ballot
from rerail.feeds import rows
from rerail.feeds.rows import Batch
from rerail.step import division, trial
from rerail.step.joined import JoinedStep
from rerail.step.step import StepResult


class EagerStep(JoinedStep):
    """There is no graph to split, so every rank runs it on the whole batch, in the script's own thread."""

    def prepare(self, example: Callable[[], Batch]) -> None:
        if self.own.method == "train_step" or not self.feed.source.same_on_all_ranks:
            self.used = trial.variables_used(self.own, lambda: self(example(), Ballot()))

    def __call__(self, batch: Batch, ballot: Ballot) -> StepResult:
        data, tally = division.whole(batch, ballot, self.group)
        return StepResult(self.own.logs(self.own(rows.as_tensors(data))), tally)
