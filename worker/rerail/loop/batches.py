"""`rerail.batches`, for hand-written training loops."""

from collections.abc import Iterator

from rerail.aliases import Input, Nest
from rerail.errors import RerailError
from rerail.feeds import arrays, inputs, rows
from rerail.loop import run as runs
from rerail.loop.arguments import opened_feed, plain
from rerail.loop.lockstep import Lockstep
from rerail.loop.placement import Placement
from rerail.loop.resume import Resume
from rerail.loop.stage import Stage
from rerail.objects import randomness
from rerail.rundir.records import Arguments
from rerail.state import discovery
from rerail.state.data_state import DataState
from rerail.state.script_random import ScriptRandom
from rerail.state.state import State
from rerail.state.variable_set import VariableSet
from rerail.step.step import StepResult


def batches(
    data: Input,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    steps_per_epoch: int | None = None,
    shuffle: bool = True,
) -> Iterator[Nest]:
    """This worker's rows of each batch, from wherever the run stands, with checkpoints in between.

    Everything that the loop changes must be built, and given to `track`, before the first batch is asked for. `data`
    is anything that `fit` takes as `x`, with labels included. A worker's part of a short batch can be empty.
    """
    run, epochs, batch_size, steps_per_epoch = runs.current(), plain(epochs), plain(batch_size), plain(steps_per_epoch)
    if not run.tracked:
        raise RerailError("rerail.batches has nothing to checkpoint: pass the model and the optimizer to rerail.track")
    for name, thing in run.tracked.items():
        if getattr(thing, "built", True) is False:
            raise RerailError(f"tracked {name!r} is not built, so it cannot be restored: call its `build` first")
    with ScriptRandom() as script_random, randomness.preserved(), run.collective_call() as stack:
        run.group.require_a_slice_each(reason := "the script has a hand-written loop")
        run.group.rule_out_healing(reason)
        placement = Placement(run, range(epochs))
        placement.find(None, data)
        stack.callback(placement.close)
        data = data if inputs.makes_batches(data) else arrays.indexable(data)
        feed = stack.enter_context(
            opened_feed(run, data, "training data", batch_size=batch_size, steps=steps_per_epoch, shuffle=shuffle)
        )
        variables = VariableSet([*discovery.of_tracked(run.tracked), discovery.keras_seed()], run.group, in_fit=False)
        data_state = DataState(feed, holders=run.tracked.values())
        state = State(variables, run.tracked, None, data_state, script_random)
        arguments: Arguments = {"batch_size": batch_size, "steps_per_epoch": steps_per_epoch}
        stage = Stage(run, resume := Resume.begin(run, state, feed, arguments, placement))
        stack.callback(stage.close)
        stage.enter()
        if stage.saved:
            resume.restore(is_last=True)
        resume.settle_files()
        try:
            yield from () if resume.plan.action == "skip" else _epochs(stage, run)
        except GeneratorExit:
            # A `break`, or an exception in the loop's body: they look alike from here, so nothing is saved.
            run.stages.note_loop_left()
            raise
        stage.finish()


def _epochs(stage: Stage, run: runs.Run) -> Iterator[Nest]:
    group, cursor = run.group, run.cursor
    for _ in stage.remaining_epochs():
        stage.begin_epoch()
        for batch in (lockstep := Lockstep(stage.feed, group, stage, trains=True)):
            ballot = lockstep.ballot()
            data = batch.data if batch.rows else rows.take(batch.data, range(0))
            run.course.in_stage(cursor.stage, f" step {cursor.step}")
            with group.running_step(), run.course.followed():
                yield rows.writable(data)  # the script makes the step
            lockstep.conclude(batch, StepResult({}, group.tally(ballot)))
        stage.feed.end_epoch()
        stage.end_epoch(stage.epoch_logs)
