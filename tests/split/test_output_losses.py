"""The logged loss of each output is a mean over the rows, although the trace does not know how many a batch has."""

import keras
import numpy as np
import pytest

from rerail.exchange.ballot import Ballot
from rerail.exchange.group import Group
from rerail.feeds.arrays import Arrays
from rerail.feeds.feed import Feed
from rerail.feeds.reader import Reader
from rerail.step.repeated import RepeatedStep
from rerail.step.step import ModelStep, new_seeds
from rerail.step.traced import TracedStep
from tests.split.comparing import ROWS, normal
from tests.split.test_kinds import AVERAGED


@pytest.mark.parametrize(
    ("kind", "slices", "method"),
    [
        (TracedStep, 1, "test_step"),
        (TracedStep, 3, "train_step"),
        (RepeatedStep, 1, "train_step"),
        (AVERAGED, 1, "test_step"),
    ],
    ids=["whole", "split", "repeated", "for each replica"],
)
def test_a_short_last_batch_weighs_by_its_rows(kind, slices, method):
    given = keras.Input([3])
    model = keras.Model(given, [keras.layers.Dense(1, name=name)(given) for name in "ab"])
    model.compile(keras.optimizers.SGD(0.0), ["mse", "mae"])
    x, y = normal(ROWS, 3), np.arange(ROWS, dtype="float32")[:, None] ** 2
    wanted = model.test_on_batch(x, (y, y), return_dict=True)
    model.reset_metrics()
    group = Group(slices=slices)
    source = Arrays((x, (y, y)), Reader(group, 0, gather=group.gather), batch_size=4, shuffle=False)
    feed = Feed(source, name="data", steps=None)
    step = kind(ModelStep(model, method, new_seeds(0)), group, feed)
    step.prepare(feed.example)
    *_, last = (step(feed.next(), Ballot()).logs for _ in range(2))
    assert last == pytest.approx({name: float(value) for name, value in wanted.items()}, rel=1e-5)
