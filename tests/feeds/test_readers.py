"""All who read one Dataset or array see what they would under plain TensorFlow, also after a restart."""

import contextlib
import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import config, random_seed

import rerail
from rerail.errors import RerailError
from rerail.feeds import arrays, summaries
from rerail.feeds.tfdata import remade, unseeded
from rerail.feeds.tfdata.own_reads import OwnReads
from rerail.frameworks.replacement import replaced
from tests.feeds.interrupted import Hook, X, Y, keras_fit, linear
from tests.feeds.test_positions import feed_of, read
from tests.feeds.test_repeatable import floats, generator, layer, python, unshared

D = tf.data.Dataset


def listed(data):
    return [row.tolist() for row in data.as_numpy_iterator()]


def own_reads(moment=lambda: None):
    return replaced(OwnReads(moment, lambda: None).replacements())


def shuffled():
    keras.utils.set_random_seed(0)
    return D.from_tensor_slices(np.arange(12)).shuffle(12).cache()


def test_a_feed_reads_the_cache_that_the_script_has_filled():
    rows = shuffled()
    listed(rows.take(1))
    order = listed(rows)
    assert read(feed_of(rows.take(8).batch(8))) == order[:8]
    assert read(feed_of(rows.skip(8).batch(8))) == order[8:]


@pytest.mark.parametrize("large", [False, True])
def test_the_parts_of_a_cached_shuffle_stay_apart_whoever_reads_first(monkeypatch, large):
    order, rows = listed(shuffled()), shuffled()
    if large:
        monkeypatch.setattr(remade, "_LARGE_BYTES", 0)
    with own_reads():
        assert listed(rows.take(3)) == order[:3]
        training = feed_of(rows.take(8).repeat().batch(8))
        assert [read(training), read(training)] == [order[:8]] * 2
        assert listed(rows.skip(8)) == order[8:]
        assert read(training) == order[:8]


@pytest.mark.parametrize("make", [layer, generator, lambda: lambda row: row + tf.random.normal([1])])
def test_a_cache_holds_the_same_draws_after_a_stage_that_was_skipped(make):
    def after_stage(reads):
        keras.utils.set_random_seed(0)
        rows = floats().map(make()).cache()
        with contextlib.closing((feed := feed_of(rows.batch(6))).source):
            trained = [read(feed) for _ in range(reads)]
        return [*trained[:1], listed(rows)]

    assert after_stage(2) == after_stage(0) * 2


def test_the_scripts_reads_between_stages_are_those_of_plain_tensorflow():
    def reads():
        rows = shuffled().shuffle(12).map(lambda row: tf.cast(row, tf.float32) + tf.random.normal([]))
        return [listed(rows), listed(rows.take(5)), listed(rows.repeat(2))]

    plain = reads()
    with own_reads():
        assert reads() == plain


def test_a_later_pass_finds_the_draws_that_python_made_for_a_cache():
    feed, resumed = (feed_of(floats().map(python()).cache().batch(2)) for _ in range(2))
    positions, stream = zip(*[(feed.position(), read(feed)) for _ in range(8)], strict=True)
    assert resumed.resume(positions[5], None)
    assert tuple(read(resumed) for _ in stream[5:]) == stream[5:]


@pytest.mark.parametrize("shared_map", [False, True])
@pytest.mark.parametrize(("steps", "validates"), [(3, False), (2, False), (1, True), (3, True), (4, True)])
@pytest.mark.parametrize("rows", [6, 7])
def test_a_resume_fills_a_cache_of_pythons_draws_as_far_as_limited_epochs_did(rows, steps, validates, shared_map):
    def build():
        data = D.from_tensor_slices(X[:rows, :1]).map(python()).cache()
        return feed_of((data.map(tf.negative) if shared_map else data).batch(2, drop_remainder=True), steps)

    def epoch(feed):
        batches = list(iter(lambda: read(feed), None))
        if validates:
            feed.rewind()
        return batches

    tf.random.set_seed(0)
    tf.config.experimental.enable_op_determinism()  # or a prefetch may fill the cache, or not
    try:
        feed, resumed = build(), build()
        positions, epochs = zip(*[(feed.position(), epoch(feed)) for _ in range(4)], strict=True)
        assert resumed.resume(positions[2], None, rewound=validates)
        assert (epoch(resumed), epoch(resumed)) == epochs[2:]
    finally:
        config.disable_op_determinism()


def in_a_function(data):
    return tf.function(lambda: next(iter(data.batch(12))))().numpy().tolist()


def as_an_argument(data):
    @tf.function
    def digits(rows):
        total = tf.constant(0, tf.int64)
        for row in rows:
            total = 12 * total + row
        return total

    return [int(digits(data))]


def reduced(data):
    return [int(data.reduce(np.int64(0), lambda total, row: 12 * total + row))]


def at_once(data):
    return data.batch(12).get_single_element().numpy().tolist()


@pytest.mark.parametrize("make", [layer, generator])
def test_a_hook_draws_from_a_datasets_random_layers_without_moving_them(make):
    def session(moments):
        keras.utils.set_random_seed(0)
        rows, now, trained, found = unshared(floats().map(make())), [None], [], []
        feed = feed_of(rows.batch(1))
        with own_reads(lambda: now[0]):
            for moment in range(3):
                trained.append(read(feed))
                now[0] = moment
                found += [listed(rows), listed(rows)] if moment in moments else []
                now[0] = None
            return [*trained, *iter(lambda: read(feed), None)], found

    (trained, whole), (trained_again, resumed) = session([0, 1, 2]), session([2])
    assert (trained_again, resumed) == (trained, whole[4:])
    assert len(np.unique(whole)) == 6 * 6


def test_random_layers_with_one_seed_draw_alike_for_a_hook():
    one, two = (keras.layers.GaussianNoise(1.0, seed=1) for _ in range(2))
    pairs = floats().map(lambda row: one(row, training=True) - two(row, training=True))
    with own_reads(lambda: 1):
        assert not np.any(listed(pairs))


@pytest.mark.parametrize("reading", [listed, reduced, at_once, in_a_function, as_an_argument])
def test_a_hook_reads_by_where_the_run_stands_and_leaves_later_reads_alone(reading):
    def session(moments):
        tf.random.set_seed(0)
        now, found = [None], []
        with own_reads(lambda: now[0]):
            rows = D.range(12).shuffle(12, seed=1)
            for now[0] in (*moments, None):
                found.append([reading(data) for data in (rows, rows, D.range(12).shuffle(12))])
        return found

    whole, resumed = (session(moments) for moments in ([1, 2, 3], [3]))
    assert resumed == whole[2:]
    assert len({tuple(order) for orders in whole for order in orders}) == 12


def test_a_callbacks_edit_of_an_array_does_not_reach_the_training(restart, monkeypatch):
    def losses(fit):
        weights = np.ones(24, "float32")
        hook = Hook(on_epoch_end=lambda *_: weights.fill(3))
        return fit(linear(), X, Y, sample_weight=weights, epochs=2, callbacks=[hook])[0]["loss"]

    def fit(*data, **options):
        return [rerail.fit(*data, verbose=0, **options).history]

    assert losses(fit) == pytest.approx(losses(keras_fit))
    monkeypatch.setattr(arrays, "_MOST_COPIED", 0)
    with pytest.raises(RerailError, match="has changed"):
        losses(fit)


@pytest.mark.parametrize(
    ("hook", "options", "stops"),
    [
        ("on_epoch_end", {"epochs": 2}, True),
        ("on_batch_end", {}, True),
        ("on_train_batch_end", {"steps_per_epoch": 2}, True),
        ("on_epoch_end", {"steps_per_epoch": 2}, False),
        ("on_epoch_end", {}, False),
    ],
)
def test_an_edit_of_one_number_in_a_large_array_is_not_trained_on(restart, monkeypatch, hook, options, stops):
    monkeypatch.setattr(arrays, "_MOST_COPIED", 0)
    x, y = np.zeros((30_000, 3), "float32"), np.zeros(30_000, "float32")
    relabel = Hook(**{hook: lambda *_, **__: y.put(1, 5)})
    with pytest.raises(RerailError, match="has changed") if stops else contextlib.nullcontext():
        rerail.fit(linear(), x, y, batch_size=10_000, callbacks=[relabel], verbose=0, **options)


@pytest.mark.parametrize("steps", [None, 2])
def test_only_a_complete_file_cache_is_left_under_the_scripts_name(restart, tmp_path, steps):
    name = str(tmp_path / "cache")
    rerail.fit(linear(), D.from_tensor_slices((X, Y)).cache(name).batch(2), steps_per_epoch=steps, verbose=0)
    left = sorted(path.name for path in tmp_path.glob("cache*"))
    assert left == ([] if steps else ["cache.data-00000-of-00001", "cache.index"])
    labels = D.from_tensor_slices((X, 0 * Y)).cache(name).map(lambda _, y: y)
    assert listed(labels) == (0 * Y if steps else Y).tolist()


@pytest.mark.parametrize("seeded_by", ["rerail", "the script"])
def test_an_inner_shuffle_repeats_its_order_only_under_the_scripts_own_seed(monkeypatch, seeded_by):
    monkeypatch.setattr(random_seed, "_graph_to_seed_dict", random_seed._graph_to_seed_dict)

    def build():
        tf.random.set_seed(0)
        unseeded.mark()
        if seeded_by == "the script":
            tf.random.set_seed(0)
        with own_reads():
            return feed_of(D.range(2).interleave(lambda _: D.range(12).shuffle(12), 1, 1, 1).batch(12))

    feed = build()
    positions, stream = zip(*[(feed.position(), read(feed)) for _ in range(6)], strict=True)
    assert len({tuple(batch) for batch in stream if batch}) == (4 if seeded_by == "rerail" else 1)
    assert (resumed := build()).resume(positions[4], None)
    assert read(resumed) == stream[4]


def concatenated():
    rows = D.range(1)
    for number in range(1, 350):
        rows = rows.concatenate(D.range(number, number + 1))
    return rows.shuffle(350, seed=1).concatenate(D.range(1)).batch(200)


@pytest.mark.parametrize("make", [lambda: tf.compat.v1.data.Dataset.range(12).shuffle(12, 1).batch(6), concatenated])
def test_a_later_pass_resumes(make):
    feed, resumed = feed_of(make()), feed_of(make())
    positions, stream = zip(*[(feed.position(), read(feed)) for _ in range(5)], strict=True)
    assert stream[1] != stream[4]
    assert resumed.resume(positions[4], None)
    assert read(resumed) == stream[4]


def test_what_the_first_release_stored_of_a_cached_shuffles_batches_is_not_compared():
    feed = feed_of(shuffled().batch(4))
    feed.summarize()
    read(feed)
    position = feed.position()
    assert feed.resume(dataclasses.replace(position, fingerprint="0" * 16), None)
    assert not feed.resume(dataclasses.replace(position, index=2), None)
    assert summaries.are_alike(summaries.of([np.arange(12), np.arange(4), np.zeros(0)]), feed.summary)
    assert not summaries.are_alike(summaries.of([-np.arange(12), np.arange(4), np.zeros(0)]), feed.summary)
