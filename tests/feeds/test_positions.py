"""Every position of every pipeline resumes exactly, in a Dataset that was built anew."""

import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from rerail.errors import RerailError
from rerail.feeds import inputs
from rerail.feeds.feed import Feed
from rerail.feeds.reader import FixedSeating, Reader
from rerail.feeds.tfdata import iterators, pipelines

D = tf.data.Dataset


def records(folder):
    for part in range(3):
        with tf.io.TFRecordWriter(str(folder / f"{part}.tfrecord")) as writer:
            for value in range(4):
                writer.write(str(4 * part + value))
    return D.list_files(str(folder / "*.tfrecord")).interleave(tf.data.TFRecordDataset, 2).map(tf.strings.to_number)


def brightened(_):
    layer = keras.layers.RandomBrightness(0.5)
    return D.range(12).map(lambda i: tf.reduce_sum(layer(tf.fill([1, 1, 3], 100.0))))


def looked_up(_):
    table = keras.layers.IntegerLookup(vocabulary=list(range(100, 112)))
    return D.range(100, 112).shuffle(12).map(table)


def drawn():
    yield from np.random.permutation(12)


DRAWING = {
    "tf.random": lambda _: D.range(12).map(lambda _: tf.random.uniform([]), 2),
    "tf.random in a branch": lambda _: D.range(12).map(
        lambda i: tf.cond(i >= 0, lambda: tf.random.normal([]), lambda: 0.0)
    ),
    "keras layer": brightened,
}
SAVED = {
    "shuffle": lambda _: D.range(12).shuffle(5),
    "two shuffles": lambda _: D.range(12).shuffle(12, seed=1).map(tf.identity, 2).shuffle(7, seed=2),
    "concatenated": lambda _: D.range(4).shuffle(4).concatenate(D.range(4, 12).shuffle(8)),
    "window": lambda _: (
        D.range(13).window(2, 1, drop_remainder=True).flat_map(lambda window: window.batch(2)).shuffle(4)
    ),
    "zip": lambda _: D.zip(D.range(12), D.range(12)).shuffle(6).map(lambda a, b: a + b),
    "records": lambda folder: records(folder).shuffle(5),
    "records, endless": lambda folder: records(folder).shuffle(5).repeat(),
    "repeated twice": lambda _: D.range(6).shuffle(6).repeat(2),
    "cached, endless": lambda _: D.range(12).cache().shuffle(12).repeat(),
    "ragged source": lambda _: D.from_tensor_slices(tf.ragged.range(range(12))).shuffle(12).map(tf.size),
    "sampled, endless": lambda _: D.sample_from_datasets([D.range(6), D.counter(6)], rerandomize_each_iteration=True),
    "lookup table": looked_up,
    **DRAWING,
}
REPLAYED = {
    **{
        f"{name}, filtered": lambda folder, make=make: make(folder).filter(tf.math.is_finite)
        for name, make in DRAWING.items()
    },
    "cache": lambda _: D.range(12).cache().shuffle(12),
    "file cache": lambda folder: D.range(12).cache(str(folder / "cache")).shuffle(12),
    "sampled": lambda _: D.sample_from_datasets([D.range(6), D.range(6, 12)], rerandomize_each_iteration=True),
    "py_function": lambda _: D.range(12).shuffle(12).map(lambda i: tf.py_function(lambda j: j, [i], tf.int64)),
    "from_generator": lambda _: D.from_generator(drawn, output_signature=tf.TensorSpec([], tf.int64)),
    "shuffle in flat_map": lambda _: D.range(3).shuffle(3).flat_map(lambda i: D.range(4 * i, 4 * i + 4).shuffle(4)),
}


def test_only_a_zip_of_batches_is_known_to_have_rows_in_every_part():
    small, large, table = D.range(8).batch(2), D.range(16).batch(4), D.from_tensors([1, 2, 3, 4]).repeat()
    assert pipelines.zips_batches(D.zip(small, large.prefetch(1), D.counter()).map(lambda a, b, _: (a, b)))
    assert not pipelines.zips_batches(D.zip(small, table))
    assert not pipelines.zips_batches(D.zip(D.zip(small, large), table))
    assert not pipelines.zips_batches(D.zip(D.range(8), D.range(8)).batch(2))


def feed_of(dataset, steps=None, session="a"):
    source = inputs.source_for(
        dataset, Reader(FixedSeating(0, 1), 7, session), batch_size=None, steps=steps, shuffle=True
    )
    return Feed(source, name="training data", steps=steps)


def read(feed):
    batch = feed.next()
    return batch and np.asarray(batch.data).tolist()


@pytest.mark.parametrize("name", SAVED | REPLAYED)
def test_each_epoch_has_a_new_order_and_resumes_from_anywhere(name, tmp_path):
    def build(session, preview=False):
        keras.utils.set_random_seed(0)
        dataset = (SAVED | REPLAYED)[name](tmp_path).batch(5).prefetch(2)
        if preview and name != "file cache":
            list(dataset.take(1))
        return feed_of(dataset, 3 if "endless" in name else None, session)

    feed, marks, stream = build("a"), [], []
    for _ in range(16):
        state = feed.capture()
        marks.append((feed.position(), None if state is None else iterators.encode(state)))
        stream.append(read(feed))
    assert (feed.source.replay_reason is None) == (name in SAVED)
    assert len({repr(stream[start : start + 3]) for start in (0, 4, 8, 12)}) > 2
    assert stream[3::4] == [None] * 4

    for start in range(4, 10):
        resumed = build(f"s{start}", preview=True)
        assert resumed.resume(*marks[start])
        assert [read(resumed) for _ in stream[start:]] == stream[start:]


def test_a_cache_is_filled_once_for_all_epochs():
    calls = []
    data = D.range(6).map(lambda i: tf.ensure_shape(tf.py_function(lambda j: calls.append(1) or j, [i], tf.int64), []))
    feed = feed_of(data.cache().shuffle(6).batch(6))
    assert sum(read(feed) is not None for _ in range(6)) == 3
    assert len(calls) == 6


def test_a_fixed_shuffle_keeps_the_order_that_plain_tensorflow_gives_it():
    fixed = D.range(20).shuffle(20, seed=3, reshuffle_each_iteration=False).take(8)
    feed = feed_of(fixed.shuffle(8).batch(8))
    assert [sorted(read(feed) or []) for _ in range(3)][::2] == [sorted(fixed.as_numpy_iterator())] * 2


def test_a_replay_that_comes_to_another_batch_is_noticed():
    feed = feed_of(iter([np.arange(3), np.arange(3)]))
    read(feed)
    assert not feed_of(iter([np.ones(3, "int64")])).resume(feed.position(), None)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (lambda: D.range(0).batch(2), "training data is empty"),
        (lambda: D.range(4).filter(lambda _: False).shuffle(2, seed=1).repeat().batch(2), "training data is empty"),
        (lambda: np.zeros((0, 3)), "training data is empty"),
        (lambda: iter([]), "training data is empty"),
        (lambda: D.range(4), r"add `\.batch\(size\)`"),
        (lambda: (np.zeros(3), np.zeros(4)), "same number of rows"),
    ],
)
def test_unusable_input_gets_a_clear_error(data, words):
    with pytest.raises(RerailError, match=words):
        read(feed_of(data()))


@pytest.mark.parametrize("kind", ["plain", "cached", "calling Python", "counting"])
def test_an_iterator_that_is_slow_to_end_holds_up_only_a_pass_that_shares_something_with_it(kind):
    may_end, ended = threading.Event(), threading.Event()

    class Slow:
        def __del__(self):
            may_end.wait(60 if kind == "plain" else 0.3)
            ended.set()

    rows = D.range(4).batch(2)
    python = rows.map(lambda row: tf.ensure_shape(tf.numpy_function(abs, [row], tf.int64), [None]))
    count = tf.Variable(0, dtype=tf.int64)
    counting = D.range(4).filter(lambda number: count.assign_add(number) >= 0).batch(2)
    source = feed_of(
        {"plain": rows, "cached": rows.cache(), "calling Python": python, "counting": counting}[kind]
    ).source
    source._iterator = Slow()
    source.open(1)
    assert ended.is_set() == (kind != "plain")
    may_end.set()
    assert ended.wait(60)
