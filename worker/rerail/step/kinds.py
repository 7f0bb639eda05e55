"""Choosing how a model's step is run."""

import keras
import tensorflow as tf

from rerail.errors import RerailError
from rerail.exchange.group import Group
from rerail.feeds import rows
from rerail.feeds.feed import Feed
from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Model
from rerail.step.eager import EagerStep
from rerail.step.repeated import RepeatedStep
from rerail.step.replicas import ReplicaStep
from rerail.step.step import Method, ModelStep, Step
from rerail.step.traced import TracedStep


def step_for(
    model: Model, method: Method, feed: Feed, group: Group, seeds: keras.random.SeedGenerator, *, per_replica: bool
) -> Step:
    """Chooses the kind of step that suits the model, its input and the group. `per_replica` is the run's option."""
    own = ModelStep(model, method, seeds)
    require_usual_function(model, method)
    adds_up = is_written_for_replicas(model, method)
    if (group.size > 1 or (per_replica and group.slices > 1)) and (adds_up or per_replica or feed.own_shapes):
        return ReplicaStep(own, group, feed, adds_up=adds_up)
    repeats = method == "train_step" and group.slices == 1 and _repeats(model, feed)
    return (EagerStep if own.eagerly else RepeatedStep if repeats else TracedStep)(own, group, feed)


def require_usual_function(model: Model, method: Method) -> None:
    name = f"make_{method.removesuffix('_step')}_function"
    if not adapters.is_built_in(getattr(model, name)):
        raise RerailError(
            f"the model has its own {name}, and rerail runs {method} itself: move that work into {method}"
        )


def is_written_for_replicas(model: Model, method: Method) -> bool:
    """Whether the step is the script's own, in a model that was built under a strategy. Keras's own suits either."""
    own_code = not all(adapters.is_built_in(getattr(model, name)) for name in (method, "compute_loss"))
    return own_code and adapters.of(model).was_mirrored(model)


def _repeats(model: Model, feed: Feed) -> bool:
    """Whether several steps can run in one call: the model asks for it, and the batches can be stacked."""
    stacks = feed.source.regular and all(isinstance(spec, tf.TensorSpec) for spec in rows.leaves(feed.spec()))
    return stacks and adapters.of(model).steps_per_execution(model) > 1
