"""Finding every variable that a stage depends on, and its role."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import tensorflow as tf

from rerail.aliases import AnyVariable, Model, Optimizer
from rerail.private import adapters, dataflow, variables
from rerail.private.functions import Traced
from rerail.private.variables import Use

Role = Literal["shared", "statistic", "seed", "total", "metric", "own"]
"""shared: the same on all ranks. statistic: each rank's estimate of one thing, as BatchNorm's. total: a metric's, over
all ranks' rows. metric: a metric's in a hand-written loop, over one rank's rows. own: anything else."""

_SMALL = 1024


class Entry(NamedTuple):
    """A variable, under the name that it has in a checkpoint."""

    name: str
    variable: AnyVariable
    role: Role
    is_weight: bool = False
    """Whether it is a part of the model that would be exported."""


class OwnWrites(NamedTuple):
    """The variables that a step writes by itself: no weight, seed, metric or statistic of BatchNorm's."""

    alike: set[int]
    """The ids of those that it computes from the weights alone, as spectral normalization does."""
    from_rows: list[AnyVariable]
    """Those of the model's that it fills from a rank's own rows."""


def own_writes(
    model: Model, optimizers: list[Optimizer], step: Traced | None, used: list[Use], alike: set[int]
) -> OwnWrites:
    """Of a step that has no graph, all that are not known to be `alike` count as filled from the rows."""
    adapter = adapters.of(model)
    usual = [*model.trainable_variables, *adapter.metric_variables(model)]
    usual += [variable for each in optimizers for variable in adapters.of(each).optimizer_variables(each)]
    usual += [variable for layer in adapter.batch_norms(model) for variable in layer.variables]
    seeds = [use.variable for use in used if variables.is_random(use.variable)]
    written = {id(use.variable) for use in used if use.written} - {id(variables.local(it)) for it in (*usual, *seeds)}
    differing = written & dataflow.written_from_rows(step, seeds) if written and step else written - alike
    return OwnWrites(
        written - differing, [it for it in adapter.variables(model) if id(variables.local(it)) in differing]
    )


def of_model(model: Model, optimizers: list[Optimizer], used: list[Use], alike: set[int]) -> Iterator[Entry]:
    adapter = adapters.of(model)
    written = {id(use.variable) for use in used if use.written} - alike
    synchronized = {id(v) for it in adapter.layers(model) if getattr(it, "synchronized", False) for v in it.weights}
    for variable in adapter.variables(model):
        own = variables.local(variable)
        role: Role = "statistic" if own.dtype.is_floating else "own"
        if variables.is_random(variable):
            role = "seed"
        elif variable.trainable or id(variable) in synchronized or id(own) not in written:
            role = "shared"
        yield Entry(f"model/{variables.path(variable)}", variable, role, is_weight=True)
    for optimizer in optimizers:
        for variable in adapters.of(optimizer).optimizer_variables(optimizer):
            yield Entry(f"optimizer/{variables.path(variable)}", variable, "shared")
    yield from (Entry(f"metrics/{variables.path(it)}", it, "total") for it in adapter.metric_variables(model))
    yield keras_seed()


def keras_seed() -> Entry:
    return Entry("seeds/keras", variables.global_seed(), "seed")


def of_step(used: list[Use]) -> Iterator[Entry]:
    """Those that the traced step touches, which finds variables that the model does not know of."""
    for variable, written, _ in used:
        # One that the step only reads may be set by a callback, as a loss's weight or a target network is.
        role: Role = "own" if written or variable.shape.num_elements() <= _SMALL else "shared"
        name = f"step/{variable.name.removesuffix(':0')}"
        yield Entry(name, variable, "seed" if variables.is_random(variable) else role)


def of_tracked(tracked: Mapping[str, object]) -> Iterator[Entry]:
    for name, thing in tracked.items():
        if variables.is_variable(thing):
            yield Entry(f"tracked/{name}", thing, "own", is_weight=getattr(thing, "trainable", False))
        elif isinstance(thing, tf.random.Generator):
            yield Entry(f"tracked/{name}", thing.state, "own")
        elif hasattr(thing, "variables") and not hasattr(thing, "get_state"):
            adapter = adapters.of(thing)
            is_optimizer = isinstance(thing, adapter.optimizer_classes)
            for variable in adapter.optimizer_variables(thing) if is_optimizer else thing.variables:
                path = getattr(variable, "path", variable.name)
                role = _role_in(thing, variable)
                yield Entry(f"tracked/{name}/{path}", variable, role, is_weight=role != "metric" and not is_optimizer)


def _role_in(holder: object, variable: AnyVariable) -> Role:
    if variables.is_seed(variable):
        return "seed"
    if isinstance(holder, adapters.classes("metrics.Metric")):
        return "metric"
    return "shared" if isinstance(holder, adapters.of(holder).optimizer_classes) or variable.trainable else "own"
