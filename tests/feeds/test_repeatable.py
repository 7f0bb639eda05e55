"""A pass over a Dataset depends neither on what its process has read before, nor on which thread is quicker."""

import contextlib
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from rerail.step import determinism
from tests.feeds.interrupted import X, Y, calm_and_resumed, linear
from tests.feeds.test_positions import feed_of, read

D = tf.data.Dataset


def layer():
    noise = keras.layers.GaussianNoise(1.0)
    return lambda row: noise(row, training=True)


def generator():
    noise = tf.random.Generator.from_seed(1)
    return lambda row: row + noise.normal([1])


def floats():
    return D.from_tensor_slices(X[:6, :1])


def unshared(data):
    return data.filter(lambda _: True)


SAME_EACH_PASS = {
    "shuffle, cache": lambda _: floats().shuffle(6).cache(),
    "shuffle, file cache, map": lambda file: floats().shuffle(6).cache(file).map(tf.negative),
    "shuffle, a part of a cache": lambda _: floats().repeat(2).shuffle(12).cache().take(6),
    "layer, cache": lambda _: floats().map(layer()).cache(),
    "generator, cache": lambda _: floats().map(generator()).cache(),
}
NEW_EACH_PASS = {
    "shuffle, cache, shuffle": lambda _: floats().shuffle(6).cache().shuffle(6),
    "layer, cache, layer": lambda _: unshared(floats().map(layer()).cache().map(layer())),
    "generator": lambda _: unshared(floats().map(generator())),
}


@pytest.mark.parametrize("name", SAME_EACH_PASS | NEW_EACH_PASS)
def test_a_later_pass_resumes_after_a_look_at_the_first_batch(name, tmp_path):
    @contextlib.contextmanager
    def opened():
        keras.utils.set_random_seed(0)
        feed = feed_of((SAME_EACH_PASS | NEW_EACH_PASS)[name](str(tmp_path / "cache")).batch(2))
        with contextlib.closing(feed.source):
            yield feed

    with opened() as feed:
        positions, stream = zip(*[(feed.position(), read(feed)) for _ in range(12)], strict=True)
    assert (stream[:4] == stream[4:8]) == (stream[4:8] == stream[8:]) == (name in SAME_EACH_PASS)
    for start in (1, 4, 5):
        with opened() as feed:
            feed.summarize()
            assert feed.resume(positions[start], None)
            assert tuple(read(feed) for _ in stream[start:]) == stream[start:]


def test_a_fit_on_a_cached_shuffle_resumes(restart, tmp_path):
    def script(fit):
        return fit(linear(), D.from_tensor_slices((X, Y)).shuffle(24).batch(4).cache().prefetch(1), epochs=3)

    calm, resumed = calm_and_resumed(restart, tmp_path, script)
    assert resumed == calm


def test_a_cache_after_a_shuffle_is_filled_once():
    calls = []
    rows = D.range(6).shuffle(6).map(lambda i: tf.py_function(lambda j: calls.append(1) or j, [i], tf.int64))
    feed = feed_of(rows.map(lambda i: tf.ensure_shape(i, [])).cache().batch(6))
    assert sum(read(feed) is not None for _ in range(6)) == 3
    assert len(calls) == 6


def test_a_generator_begins_as_under_plain_tensorflow_and_the_next_stage_draws_anew_whether_or_not_it_was_read():
    def stages(first_reads):
        data, found = unshared(floats().map(generator())).batch(6), []
        for reads in (first_reads, 1):
            with contextlib.closing((feed := feed_of(data)).source):
                found += [read(feed) for _ in range(reads)]
        return found

    first, second = stages(1)
    assert first == next(iter(floats().map(generator()).batch(6))).numpy().tolist()
    assert [first] != [second] == stages(0)


def python():
    return lambda row: tf.ensure_shape(tf.numpy_function(lambda x: x + np.random.normal(), [row], tf.float32), [1])


@pytest.mark.parametrize("shared_map", [False, True])
@pytest.mark.parametrize("make", [layer, generator, python])
def test_resuming_the_validation_data_disturbs_no_draws_that_it_shares_with_the_training_data(make, shared_map):
    def feeds():
        keras.utils.set_random_seed(0)
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = options.experimental_optimization.map_parallelization = (
            False
        )
        data = unshared(floats().map(make())).with_options(options)
        return [feed_of((data.map(tf.negative) if shared_map else data).batch(size)) for size in (1, 6)]

    training, validation = feeds()
    for feed in [training] * 7 + [validation] * 2 + [training]:
        read(feed)
    checkpoint, _, now, waiting = training.position(), read(training), training.position(), validation.position()
    rest = [read(feed) for feed in [training] * 5 + [validation]]

    training, validation = feeds()  # in the order of a newcomer, which reads ahead while it waits
    assert training.read_on(checkpoint, None)
    assert validation.resume(waiting, None)
    assert training.read_on(now, None)
    assert [read(feed) for feed in [training] * 5 + [validation]] == rest


def late_if_first(number):
    return tf.ensure_shape(tf.numpy_function(lambda n: time.sleep(0.2 * (n == 0)) or n, [number], tf.int64), [])


def any_order():
    options = tf.data.Options()
    options.deterministic = False
    return options


@pytest.mark.parametrize(
    "make",
    [
        lambda: D.range(4).map(late_if_first, 2, deterministic=False),
        lambda: D.range(4).map(late_if_first, 2).with_options(any_order()),
        lambda: D.range(4).interleave(lambda i: D.from_tensors(i).map(late_if_first), 4, 1, 4, deterministic=False),
    ],
    ids=["map", "options", "interleave"],
)
def test_rows_keep_their_order_where_the_script_allows_any(make):
    with determinism.switched_off():
        assert read(feed_of(unshared(make()).batch(4))) == [0, 1, 2, 3]
