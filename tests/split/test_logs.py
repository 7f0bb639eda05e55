"""Each kind of step gives the logs that `train_step` returns, whether or not the trace knows their shapes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from rerail.exchange.ballot import Ballot
from rerail.exchange.group import Group
from rerail.feeds.arrays import Arrays
from rerail.feeds.feed import Feed
from rerail.feeds.reader import Reader
from rerail.step.eager import EagerStep
from rerail.step.repeated import RepeatedStep
from rerail.step.step import ModelStep, new_seeds
from rerail.step.traced import TracedStep
from tests.split.comparing import ROWS, normal
from tests.split.test_kinds import AVERAGED


class Logging(keras.Model):
    def train_step(self, data):
        x, _ = data
        return {
            "rows": x[:, :2],
            "median": tf.numpy_function(np.median, [x], tf.float32),
            "finite": tf.reduce_all(tf.math.is_finite(x)),
            "columns": tf.reduce_sum(x, 0),
        }


class KnowingItsRows(keras.Model):
    def train_step(self, data):
        x, _ = data
        return {"rows": x[:, 0] / float(x.shape[0]), "sum": tf.reduce_sum(x)}


def assert_logs_of_two_epochs(model, kind, slices):
    model.compile(run_eagerly=kind is EagerStep)
    group, x = Group(slices=slices), normal(ROWS, 3)
    source = Arrays((x, x), Reader(group, 0, gather=group.gather), batch_size=4, shuffle=False)
    feed = Feed(source, name="data", steps=None)
    step = kind(ModelStep(model, "train_step", new_seeds(0)), group, feed)
    step.prepare(feed.example)
    step.optimize_ahead()
    for _ in range(2):
        for rows in (x[:4], x[4:]):
            found, wanted = step(feed.next(), Ballot()).logs, model.train_step((tf.constant(rows), None))
            assert list(found) == list(wanted)
            for name, value in wanted.items():
                assert np.shape(found[name]) == np.shape(value)
                np.testing.assert_allclose(found[name], np.asarray(value, "float32"), atol=1e-6)
        assert feed.next() is None


@pytest.mark.parametrize(
    ("kind", "slices"),
    [(TracedStep, 1), (TracedStep, 3), (RepeatedStep, 1), (EagerStep, 1), (AVERAGED, 1)],
    ids=["whole", "split", "repeated", "eager", "for each replica"],
)
def test_logs_of_open_shapes(kind, slices):
    assert_logs_of_two_epochs(Logging(), kind, slices)


@pytest.mark.parametrize("slices", [1, 3])
def test_logs_whose_shapes_differ_between_the_traces(slices):
    assert_logs_of_two_epochs(KnowingItsRows(), TracedStep, slices)
