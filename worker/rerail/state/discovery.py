"""Finding every variable that a stage depends on, and its role."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import keras
import tensorflow as tf

from rerail.aliases import AnyVariable
from rerail.private import dataflow, variables
from rerail.private.functions import Traced
from rerail.private.variables import Use

Role = Literal["shared", "statistic", "seed", "metric", "own"]
"""shared: the same on all ranks. statistic: each rank's estimate of one thing, as BatchNorm's. own: anything else."""

_SMALL = 1024


class Entry(NamedTuple):
    """A variable, under the name that it has in a checkpoint."""

    name: str
    variable: AnyVariable
    role: Role


class OwnWrites(NamedTuple):
    """The variables that a step writes by itself: no weight, seed, metric or statistic of BatchNorm's."""

    alike: set[int]
    """The ids of those that it computes from the weights alone, as spectral normalization does."""
    from_rows: list[keras.Variable]
    """Those of the model's that it fills from a rank's own rows."""


def own_writes(model: keras.Model, optimizers: list[keras.Optimizer], step: Traced, used: list[Use]) -> OwnWrites:
    batch_norms = [it for it in variables.layers_of(model) if isinstance(it, keras.layers.BatchNormalization)]
    usual = [*model.trainable_variables, *model.metrics_variables]
    usual += [variable for holder in (*optimizers, *batch_norms) for variable in holder.variables]
    seeds = [use.variable for use in used if variables.is_seed(use.variable)]
    written = {id(use.variable) for use in used if use.written} - {id(variables.local(it)) for it in (*usual, *seeds)}
    differing = written & dataflow.written_from_rows(step, seeds) if written else set()
    return OwnWrites(written - differing, [it for it in model.variables if id(it.value) in differing])


def of_model(
    model: keras.Model, optimizers: list[keras.Optimizer], used: list[Use], alike: set[int]
) -> Iterator[Entry]:
    written = {id(use.variable) for use in used if use.written} - alike
    synchronized = {
        id(v) for layer in variables.layers_of(model) if getattr(layer, "synchronized", False) for v in layer.weights
    }
    for variable in model.variables:
        role: Role = "statistic" if "float" in variable.dtype else "own"
        if variables.is_seed(variable):
            role = "seed"
        elif variable.trainable or id(variable) in synchronized or id(variable.value) not in written:
            role = "shared"
        yield Entry(f"model/{variable.path}", variable, role)
    for optimizer in optimizers:
        yield from (Entry(f"optimizer/{variable.path}", variable, "shared") for variable in optimizer.variables)
    yield from (Entry(f"metrics/{variable.path}", variable, "metric") for variable in model.metrics_variables)
    yield keras_seed()


def keras_seed() -> Entry:
    return Entry("seeds/keras", variables.global_seed(), "seed")


def of_step(used: list[Use]) -> Iterator[Entry]:
    """Those that the traced step touches, which finds variables that the model does not know of."""
    for variable, written in used:
        # One that the step only reads may be set by a callback, as a loss's weight or a target network is.
        role: Role = "own" if written or variable.shape.num_elements() <= _SMALL else "shared"
        name = f"step/{variable.name.removesuffix(':0')}"
        yield Entry(name, variable, "seed" if variables.is_seed(variable) else role)


def of_tracked(tracked: Mapping[str, object]) -> Iterator[Entry]:
    for name, thing in tracked.items():
        if isinstance(thing, (tf.Variable, keras.Variable)):
            yield Entry(f"tracked/{name}", thing, "own")
        elif isinstance(thing, tf.random.Generator):
            yield Entry(f"tracked/{name}", thing.state, "own")
        elif hasattr(thing, "variables") and not hasattr(thing, "get_state"):
            for variable in thing.variables:
                path = getattr(variable, "path", variable.name)
                yield Entry(f"tracked/{name}/{path}", variable, _role_in(thing, variable))


def _role_in(holder: object, variable: AnyVariable) -> Role:
    if variables.is_seed(variable):
        return "seed"
    if isinstance(holder, keras.Metric):
        return "metric"
    return "shared" if isinstance(holder, keras.Optimizer) or variable.trainable else "own"
