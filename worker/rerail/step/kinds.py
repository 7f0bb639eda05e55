"""Choosing how a model's step is run."""

import keras
import tensorflow as tf

from rerail.aliases import Model
from rerail.exchange.group import Group
from rerail.feeds.feed import Feed
from rerail.step.eager import EagerStep
from rerail.step.step import Method, Step
from rerail.step.traced import TracedStep


def step_for(model: Model, method: Method, feed: Feed, group: Group, seeds: keras.random.SeedGenerator) -> Step:
    if model.run_eagerly or tf.config.functions_run_eagerly():
        return EagerStep(model, method, group, seeds, own_shapes=feed.own_shapes)
    return TracedStep(model, method, group, seeds, own_shapes=feed.own_shapes, regular=feed.source.regular)
