"""Which of a run's recorded stages a call is. A script that skips finished work makes other calls in each session."""

from collections.abc import Callable, Container, Sequence

from rerail.rundir.records import Call


def find_stage(call: Call, recorded: Sequence[Call | None], first: int, statements: Container[int]) -> int | None:
    """The earliest stage from `first` on that is this call, or else None.

    `recorded` is by stage, with None for one whose call is not known. `statements` are those that the script has now.
    """

    def same_place(it: Call) -> bool:
        return it.statements == call.statements

    def same_work(it: Call) -> bool:
        return (it.model, it.data, it.epochs) == (call.model, call.data, call.epochs)

    def continued(it: Call) -> bool:
        """The script has resumed it by itself, perhaps in a branch for that."""
        loaded = call.iterations > it.iterations and it.model == call.model
        return call.initial_epoch > it.initial_epoch and it.epochs == call.epochs and (same_place(it) or loaded)

    def edited(it: Call) -> bool:
        return not all(each in statements for each in it.statements)

    tests: list[Callable[[Call], bool]] = [continued]
    if call.initial_epoch < call.epochs:
        if first < len(recorded) and recorded[first] is None:
            return first
        tests = [lambda it: same_place(it) and same_work(it), same_place, continued]
        tests += [lambda it: edited(it) and it.model == call.model, edited]
    ahead = [(stage, it) for stage, it in enumerate(recorded) if stage >= first and it and it.rounds == call.rounds]
    return next((stage for test in tests for stage, it in ahead if test(it)), None)
