"""What in a model keeps rerail from a promise. Each is said once, before step 1, with its mend."""

from collections.abc import Iterator
from typing import Any

import keras

from rerail.private import pipelines, variables


def caveats(model: Any, step: Any, workers: int) -> Iterator[tuple[str, str, bool]]:
    """(reason, message, whether it is a warning), for a model and its traced training step."""
    for op in sorted(filter(pipelines.is_random, pipelines.op_types([step]))):
        yield (
            "Inexact",
            f"the step draws from {op}, whose state no checkpoint can hold, so a resumed run will differ: "
            "use keras.random with a SeedGenerator",
            True,
        )
    if model.jit_compile:
        yield (
            "NoXLA",
            "the step runs without XLA (jit_compile), which cannot compile the exchange between workers",
            False,
        )
    batch_norms = [it for it in variables.layers_of(model) if isinstance(it, keras.layers.BatchNormalization)]
    if workers > 1 and (alone := [it.name for it in batch_norms if it.trainable and not it.synchronized]):
        yield (
            "Unfaithful",
            f"{alone[0]} normalizes each worker's rows by themselves, unlike one process: "
            "pass synchronized=True to BatchNormalization if that matters",
            False,
        )
