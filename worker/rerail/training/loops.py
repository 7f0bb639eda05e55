"""`rerail.batches`, for hand-written training loops."""

import contextlib
from collections.abc import Iterator
from typing import Any

from rerail.errors import RerailError
from rerail.feeds import arrays, choosing, randomness, rows
from rerail.private import variables
from rerail.training import run as runs
from rerail.training import state as states
from rerail.training.evaluating import make_feed
from rerail.training.stage import Stage, clocks


def batches(
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    steps_per_epoch: int | None = None,
    shuffle: bool = True,
) -> Iterator[Any]:
    """This worker's rows of each batch, from wherever the run stands, with checkpoints in between.

    Everything that the loop changes must be built, and given to `track`, before the first batch is asked for. `data`
    is anything that `fit` takes as `x`, with labels included. A worker's part of a short batch can be empty.
    """
    run = runs.current()
    if not run.tracked:
        raise RerailError("rerail.batches has nothing to checkpoint: pass the model and the optimizer to rerail.track")
    for name, thing in run.tracked.items():
        if getattr(thing, "built", True) is False:
            raise RerailError(f"tracked {name!r} is not built, so it cannot be restored: call its `build` first")
    with randomness.preserved(), run.call(), contextlib.ExitStack() as stack:
        data = data if choosing.is_stream(data) else arrays.indexable(data)
        feed = make_feed(run, data, "training data", batch_size=batch_size, steps=steps_per_epoch, shuffle=shuffle)
        stack.callback(feed.source.close)
        found = [*states.of_tracked(run.tracked), ("seeds/keras", variables.global_seed(), "seed")]
        plan = {"batch_size": batch_size, "steps_per_epoch": steps_per_epoch}
        stage = Stage(run, state=states.State(found, run.group), feed=feed, plan=dict(plan), epochs=range(epochs))
        stack.callback(stage.close)
        stage.enter()
        if stage.saved:
            stage.restore()
        try:
            yield from () if stage.done else _epochs(stage)
        except GeneratorExit:
            # A `break`, or an exception in the loop's body: they look alike from here, so nothing is saved.
            run.abandoned = True
            raise
        stage.finish()


def _epochs(stage: Stage) -> Iterator[Any]:
    group = stage.run.group
    for epoch in range(stage.epoch, stage.epochs):
        stage.begin_epoch(epoch)
        while batch := stage.next_batch():
            started = clocks()
            counting = group.count_meanwhile([*stage.votes(), stage.feed.source.rows_ahead()])
            with group.together():
                yield batch.data if batch.rows else rows.take(batch.data, range(0))
            with group.together():
                *votes, ahead = counting.result().tolist()
            stage.note_step(batch, started, {})
            stage.feed.source.expect(ahead)
            stage.count(votes)
        stage.epoch = epoch + 1
