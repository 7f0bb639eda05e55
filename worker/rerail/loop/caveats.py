"""What in a model keeps rerail from a promise. Each is said once, before step 1, with its mend."""

from collections.abc import Iterator

import keras

from rerail.private import pipelines, variables
from rerail.private.functions import Traced
from rerail.protocol import Notice


def caveats(model: keras.Model, step: Traced, workers: int) -> Iterator[Notice]:
    for op in sorted(filter(pipelines.is_random, pipelines.op_types([step]))):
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
