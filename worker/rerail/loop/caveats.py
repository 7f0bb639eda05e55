"""What in a model keeps rerail from a promise. Each is said once, before step 1, with its mend."""

from collections.abc import Iterator

import keras

from rerail.private import dataflow, pipelines, variables
from rerail.private.functions import Traced
from rerail.protocol import Notice
from rerail.step.step import Step


def caveats(
    model: keras.Model, step: Step, traced: Traced, from_rows: list[keras.Variable], workers: int
) -> Iterator[Notice]:
    for op in sorted(filter(pipelines.is_random, pipelines.op_types([traced]))):
        message = (
            f"the step draws from {op}, whose state no checkpoint can hold, so a resumed run will differ: "
            "use keras.random with a SeedGenerator"
        )
        yield Notice(reason="Inexact", message=message)
    if model.jit_compile:
        message = "the step runs without XLA (jit_compile), which cannot compile the exchange between workers"
        yield Notice(reason="NoXLA", message=message, warning=False)
    batch_norms = [it for it in variables.layers_of(model) if isinstance(it, keras.layers.BatchNormalization)]
    if workers > 1 and (alone := [it.name for it in batch_norms if it.trainable and not it.synchronized]):
        message = (
            f"{alone[0]} normalizes each worker's rows by themselves, unlike one process: "
            "pass synchronized=True to BatchNormalization if that matters"
        )
        yield Notice(reason="Unfaithful", message=message, warning=False)
    if workers > 1 and from_rows:
        message = (
            f"the step writes {', '.join(it.path for it in from_rows[:5])} from each worker's own rows, unlike one "
            "process: the workers' values are only averaged at each epoch's end. Use one worker if that matters"
        )
        yield Notice(reason="Unfaithful", message=message)
    if workers > 1 and (names := _metrics_that_are_no_sums(model, traced)):
        message = (
            f"the metric {names[0]} assigns to its variable, and the workers' variables are added up, so its value "
            "will be wrong: keep sums, or make the variable with aggregation='mean' if a mean of the workers' is right"
        )
        yield Notice(reason="Unfaithful", message=message)
    clipping = [
        it for it in ("clipnorm", "global_clipnorm", "clipvalue") for each in step.optimizers if getattr(each, it)
    ]
    if step.densified and clipping:
        message = (
            f"{clipping[0]} sees an embedding's gradient after the rows of equal ids are added up, and in one process "
            "it sees them before, so it clips at another size"
        )
        yield Notice(reason="Unfaithful", message=message)


def _metrics_that_are_no_sums(model: keras.Model, traced: Traced) -> list[str]:
    """Keras's own are all sums."""
    metrics = [inner for metric in model.metrics for inner in (metric, *getattr(metric, "metrics", ()))]
    own = [it for it in metrics if not type(it).__module__.startswith("keras.")]
    assigned = dataflow.overwritten(traced) if own else set()
    return [
        metric.name
        for metric in own
        if any(id(variables.local(it)) in assigned and it.aggregation in ("sum", "none") for it in metric.variables)
    ]
