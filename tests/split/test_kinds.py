"""Each kind of step, on a lone worker, makes plain Keras's update and counts its ballot."""

import functools

import keras
import numpy as np
import pytest
import tf_keras

from rerail.exchange.ballot import Ballot
from rerail.exchange.group import Group
from rerail.feeds.arrays import Arrays
from rerail.feeds.feed import Feed
from rerail.feeds.reader import Reader
from rerail.step.eager import EagerStep
from rerail.step.repeated import RepeatedStep
from rerail.step.replicas import ReplicaStep
from rerail.step.step import ModelStep, new_seeds
from rerail.step.traced import TracedStep
from tests.split.comparing import ROWS, normal

DATA = normal(ROWS, 3), normal(ROWS, 2)
AVERAGED = functools.partial(ReplicaStep, adds_up=False)


def compiled(line, eagerly):
    dense = line.layers.Dense(2, kernel_initializer=line.initializers.RandomNormal(seed=1))
    model = line.Sequential([line.Input((3,)), dense, line.layers.BatchNormalization()])
    model.compile(line.optimizers.SGD(0.1), "mse", run_eagerly=eagerly)
    return model


@pytest.mark.parametrize(
    ("kind", "slices", "line", "eagerly"),
    [
        pytest.param(TracedStep, 1, keras, False, id="whole"),
        pytest.param(TracedStep, 4, keras, False, id="split"),
        pytest.param(TracedStep, 4, tf_keras, False, id="split, Keras 2"),
        pytest.param(RepeatedStep, 1, keras, False, id="repeated"),
        pytest.param(EagerStep, 4, keras, True, id="eager"),
        pytest.param(AVERAGED, 1, keras, False, id="for each replica"),
        pytest.param(AVERAGED, 1, keras, True, id="for each replica, eager"),
    ],
)
def test_a_step_that_is_prepared_and_optimized_ahead(kind, slices, line, eagerly):
    plain, model, group = compiled(line, eagerly=True), compiled(line, eagerly), Group(slices=slices)
    source = Arrays(DATA, Reader(group, 0, gather=group.gather), batch_size=ROWS, shuffle=False)
    feed = Feed(source, name="data", steps=None)
    step = kind(ModelStep(model, "train_step", new_seeds(0)), group, feed)
    step.prepare(feed.example)
    step.optimize_ahead()
    result = step(feed.example(), Ballot(stop=True))
    assert result.tally.all_stop
    assert result.logs["loss"] == pytest.approx(plain.train_on_batch(*DATA), rel=1e-5)
    for found, wanted in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
