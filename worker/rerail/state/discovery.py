"""Finding every variable that a stage depends on, and its role."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, cast

import tensorflow as tf

from rerail.frameworks import adapters, variables
from rerail.frameworks.interfaces import AnyVariable, Model, Optimizer
from rerail.frameworks.variables import Use

Role = Literal["shared", "seed", "total", "metric", "own"]
"""shared: the same on all ranks, or else a fault. seed and total: a step keeps these alike too, a total being a
metric's. But one rank's callback may draw or evaluate, so each rank saves its own. metric: a metric's over one rank's
rows, as in a hand-written loop. own: anything else that is tracked, and that no step of a `fit` uses."""


class Entry(NamedTuple):
    """A variable, under the name that it has in a checkpoint."""

    name: str
    variable: tf.Variable
    """An `AnyVariable`, until a `VariableSet` puts the local one in its place."""
    role: Role
    is_weight: bool = False
    """Whether it is a part of the model that would be exported."""


def having(entries: dict[str, Entry], *roles: Role) -> dict[str, Entry]:
    return {name: entry for name, entry in entries.items() if entry.role in roles}


def of_fit(
    model: Model, optimizers: list[Optimizer], used: list[Use], seeds: AnyVariable, tracked: Mapping[str, object]
) -> Iterator[Entry]:
    """`used` are the variables that the step touches, some of which the model may not know of."""
    adapter = adapters.of(model)
    for variable in adapter.variables(model):
        yield Entry(f"model/{variables.path(variable)}", variable, _role_in_step(variable), is_weight=True)
    for optimizer in optimizers:
        for variable in adapters.of(optimizer).optimizer_variables(optimizer):
            yield Entry(f"optimizer/{variables.path(variable)}", variable, "shared")
    yield from (Entry(f"metrics/{variables.path(total)}", total, "total") for total in adapter.metric_variables(model))
    yield keras_seed()
    yield Entry("seeds/tensorflow", seeds, "seed")
    counters = {id(variables.local(counter)) for counter in adapter.counters(model).values()}
    of_step = {id(use.variable): use.variable for use in used if id(use.variable) not in counters}
    for entry in of_tracked(tracked):
        if id(variables.local(entry.variable)) in of_step:
            entry = entry._replace(role="total" if entry.role == "metric" else _role_in_step(entry.variable))
        yield entry
    yield from (Entry(f"step/{used.name.removesuffix(':0')}", used, _role_in_step(used)) for used in of_step.values())


def _role_in_step(variable: AnyVariable) -> Role:
    return "seed" if variables.is_random(variable) else "shared"


def keras_seed() -> Entry:
    return Entry("seeds/keras", variables.global_seed(), "seed")


def of_tracked(tracked: Mapping[str, object]) -> Iterator[Entry]:
    for name, thing in tracked.items():
        if variables.is_variable(thing):
            yield Entry(f"tracked/{name}", thing, "own", is_weight=getattr(thing, "trainable", False))
        elif isinstance(thing, tf.random.Generator):
            yield Entry(f"tracked/{name}", thing.state, "own")
        elif hasattr(thing, "variables") and not hasattr(thing, "get_state"):
            adapter = adapters.of(thing)
            is_optimizer = isinstance(thing, adapter.optimizer_classes)
            for variable in adapter.optimizer_variables(cast(Optimizer, thing)) if is_optimizer else thing.variables:
                path = getattr(variable, "path", variable.name)
                role = _role_in(thing, variable)
                yield Entry(f"tracked/{name}/{path}", variable, role, is_weight=role != "metric" and not is_optimizer)


def _role_in(holder: object, variable: AnyVariable) -> Role:
    if variables.is_seed(variable):
        return "seed"
    if isinstance(holder, adapters.classes("metrics.Metric")):
        return "metric"
    return "shared" if isinstance(holder, adapters.of(holder).optimizer_classes) or variable.trainable else "own"
