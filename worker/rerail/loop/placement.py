"""Moving the run's cursor to the stage that a call is."""

from collections.abc import Sequence

from rerail import typed
from rerail.aliases import Input
from rerail.checkpoint.matching import find_stage
from rerail.errors import RerailError
from rerail.exchange.links import OutOfStepError
from rerail.frameworks.interfaces import Model
from rerail.loop import calls
from rerail.loop.run import Run
from rerail.rundir.records import Call
from rerail.session import call_site
from rerail.typed import Typed


class _Choice(Typed):
    """Rank 0's, since a loop's variables may differ between the ranks."""

    call: Call
    stage: int


class Placement:
    """A call's place among the stages. It is found before anything that is seeded by the stage's number."""

    def __init__(self, run: Run, epochs: range) -> None:
        self._run, self._from = run, run.cursor.stage
        self.epochs = epochs
        """The call's own, or the recorded ones if the script has resumed by itself."""
        self.reloaded = False
        """Whether the script has loaded a later state of the optimizer than it first called with."""
        self._choice: _Choice | None = None
        self._settled = False

    def find(self, model: Model | None, data: Input) -> None:
        """Moves the cursor. A newcomer or an understudy has not joined, so it goes by the newest checkpoint so far."""
        run, epochs = self._run, self.epochs
        if not run.session.settings.directory or run.stages.is_retry:
            return
        if run.group.alone or run.session.is_understudy:
            choice = self._choose(calls.describe(model, data, epochs), recorded := run.past.look_at_calls())
            if not run.group.alone:
                run.session.when_ranked(self._confirm)
        else:
            recorded = run.past.calls()
            choice = self._agree(calls.describe(model, data, epochs) if run.group.leads else None, recorded)
        self._choice = choice
        run.stages.move_to(choice.stage)
        self.epochs = range(self._as_first_called(choice, recorded).initial_epoch, epochs.stop)

    def _choose(self, call: Call, recorded: Sequence[Call | None]) -> _Choice:
        if (stage := self._from) < len(recorded):
            found = find_stage(call, recorded, stage, call_site.statements_of_script())
            stage = found if found is not None else len(recorded) if call.initial_epoch < call.epochs else stage
        return _Choice(call=call, stage=stage)

    def _agree(self, call: Call | None, recorded: Sequence[Call | None]) -> _Choice:
        own = self._choose(call, recorded).to_data() if call else None
        told = self._run.group.from_rank_zero(own)
        if not (isinstance(told, dict) and "stage" in told):
            raise OutOfStepError.between(0, self._run.group.rank)
        return typed.read(_Choice, told)

    def _confirm(self) -> None:
        """The choice of a lone worker's understudy, now that it has joined."""
        run, guess = self._run, self._choice
        assert guess
        choice = self._agree(guess.call, recorded := run.past.calls())
        if choice != guess or self._as_first_called(choice, recorded).initial_epoch != self.epochs.start:
            run.session.give_up("the understudy had prepared another stage")

    def _as_first_called(self, choice: _Choice, recorded: Sequence[Call | None]) -> Call:
        call, before = choice.call, recorded[choice.stage] if choice.stage < len(recorded) else None
        if not before or (call.initial_epoch >= call.epochs and find_stage(call, [before], 0, ()) is None):
            return call
        return call.but(initial_epoch=min(call.initial_epoch, before.initial_epoch), iterations=before.iterations)

    def settle(self) -> None:
        """Joins, takes over the records of the stages that the script has passed by, and says so."""
        run, choice = self._run, self._choice
        run.past.join()
        self._settled = True
        if not choice:
            return
        recorded = run.past.calls()
        call = self._as_first_called(choice, recorded)
        self.reloaded = call.iterations != choice.call.iterations
        passed = {stage: past for stage, past in enumerate(recorded) if past and self._from <= stage < choice.stage}
        run.stages.note_calls(passed | {choice.stage: call}, shifted=call != choice.call or choice.stage != self._from)
        if choice.stage != self._from:
            self._pass_by(choice.stage)
        if call.initial_epoch != choice.call.initial_epoch:
            message = (
                f"the script resumes stage {choice.stage + 1} by itself, with initial_epoch="
                f"{choice.call.initial_epoch}: it goes on from rerail's checkpoint instead, which loses no step"
            )
            run.session.announce("OwnResume", message, warning=False)

    def close(self) -> None:
        """A call that has failed before it became a stage, and whose error the script may catch, passes no stage by."""
        if not self._settled:
            self._run.stages.move_to(self._from)

    def _pass_by(self, stage: int) -> None:
        run, saved = self._run, self._run.past.manifests()
        passed = [manifest for number, manifest in sorted(saved.items()) if self._from <= number < stage]
        target = saved.get(stage)
        run.stages.pass_by(passed, target.first_step if target else None)
        names = f"stage {stage}" if stage == self._from + 1 else f"stages {self._from + 1} to {stage}"
        message = f"the script has not called {names} again, and goes on with stage {stage + 1}"
        if passed and not passed[-1].finished:
            raise RerailError(
                f"{message}, although stage {stage} had not finished: if the script skips it because of a file, write "
                "that file after the fit. A loop's variables must be the same in each session"
            )
        if not target:
            message += ", a new one, whose first weights may not be those of an undisturbed run: seed each round"
            run.session.announce_or_give_up("Inexact", message)
        else:
            run.session.announce("Skipped", message, warning=False)
