"""A newcomer makes its first step on a batch that a survivor has read."""

import numpy as np
import pytest
import tensorflow as tf

from rerail.feeds import inputs, turns
from rerail.feeds.feed import Feed
from rerail.feeds.reader import FixedSeating, Reader
from rerail.split.slices import Portion

X, Y = np.arange(24, dtype="float32").reshape(12, 2), np.arange(12) % 3
INPUTS = {
    "arrays": lambda: ((X, Y), 6),
    "a dict of arrays": lambda: (({"a": X, "b": -X}, Y), 6),
    "a Dataset": lambda: (tf.data.Dataset.from_tensor_slices((X, Y)).batch(6), None),
}


def feed_of(kind, rank, class_weight):
    data, batch_size = INPUTS[kind]()
    reader = Reader(FixedSeating(rank, 2), 0)
    source = inputs.source_for(data, reader, batch_size=batch_size, steps=None, shuffle=False)
    return Feed(source, name="training data", steps=None, class_weight=class_weight)


@pytest.mark.parametrize("class_weight", [None, {0: 1.0, 1: 2.0, 2: 5.0}], ids=["plain", "class weights"])
@pytest.mark.parametrize("kind", INPUTS)
def test_the_newcomer_gets_the_share_that_it_would_have_read(kind, class_weight):
    sent, newcomer = turns.encode_whole(feed_of(kind, 0, class_weight).next()), feed_of(kind, 1, class_weight)
    found = newcomer.cut_for(newcomer.take_whole(sent), Portion.of(1, 2, 2))
    wanted = feed_of(kind, 1, class_weight).next()
    assert (len(found.data), found.rows, found.total) == (3 if class_weight else 2, 3, 6)
    tf.nest.map_structure(np.testing.assert_array_equal, found.data, wanted.data)
