"""Each operation of tf.data resumes at each of its elements, whether or not TensorFlow restores its iterator rightly.

Nothing is prefetched here: a prefetch reads so small an input to its end, and so hides the states on the way.
"""

import gzip

import pytest
import tensorflow as tf

from rerail.feeds.tfdata import iterators
from tests.feeds.test_positions import feed_of, read

D, experimental = tf.data.Dataset, tf.data.experimental
LINES = b"".join(b"%d\n" % number for number in range(10, 17))


def files(folder, pack=bytes):
    (folder / "lines").write_bytes(pack(LINES))
    return [str(folder / "lines")] * 2


def records(folder, compression):
    with tf.io.TFRecordWriter(path := str(folder / "records"), compression) as writer:
        for line in LINES.split():
            writer.write(line)
    return tf.data.TFRecordDataset([path] * 2, compression, buffer_size=32)


def loaded(folder):
    D.range(9).save(str(folder), shard_func=lambda i: i % 3)
    return D.load(str(folder))


def uneven():
    return [D.range(2), D.range(2, 9)]


def summed(dataset):
    return dataset.map(tf.reduce_sum)


SAVED = {
    "take, skip and shard": lambda _: D.range(40).skip(3).take(25).shard(3, 1),
    "filter and take_while": lambda _: D.range(40).filter(lambda i: i % 2 == 0).take_while(lambda i: i != 18),
    "unique": lambda _: D.range(20).map(lambda i: i * i % 17).unique(),
    "scan": lambda _: D.range(9).scan(tf.constant(0, tf.int64), lambda total, i: (total + i, total)),
    "unbatch": lambda _: D.range(9).batch(4).unbatch(),
    "rebatch": lambda _: summed(D.range(20).batch(7).rebatch([2, 3])),
    "parallel batch": lambda _: summed(D.range(17).batch(2, num_parallel_calls=2)),
    "padded batch": lambda _: summed(D.range(17).map(tf.range).padded_batch(2)),
    "group_by_window": lambda _: summed(
        D.range(17).group_by_window(lambda i: i % 3, lambda _, window: window.batch(2), 3)
    ),
    "window": lambda _: summed(D.range(17).window(3, 2, 2).flat_map(lambda window: window.batch(3))),
    "interleave": lambda _: D.range(5).interleave(lambda i: D.range(10 * i, 11 * i), 3, 2),
    "parallel interleave": lambda _: D.range(5).interleave(lambda i: D.range(10 * i, 11 * i), 3, 2, 2),
    "concatenate and repeat": lambda _: D.range(2).concatenate(D.range(5, 8)).repeat(2),
    "random": lambda _: D.random(1).take(9),
    "ignore_errors": lambda _: D.from_tensor_slices(list("12x34x567")).map(tf.strings.to_number).ignore_errors(),
    "load": loaded,
    "text": lambda folder: tf.data.TextLineDataset(files(folder), buffer_size=8),
    "compressed text": lambda folder: tf.data.TextLineDataset(files(folder, gzip.compress), "GZIP", 32),
    "fixed length": lambda folder: tf.data.FixedLengthRecordDataset(files(folder), 3, 3, 3, 8),
    "compressed fixed length": lambda folder: tf.data.FixedLengthRecordDataset(
        files(folder, gzip.compress), 3, 3, 3, 32, "GZIP"
    ),
    "records": lambda folder: records(folder, ""),
    "compressed records": lambda folder: records(folder, "ZLIB"),
    "sampling until one is empty": lambda _: D.sample_from_datasets([D.range(6), D.range(6, 20)], None, 1, True),
    "sampling with an endless input": lambda _: D.sample_from_datasets([D.range(2), D.counter(2)], seed=1).take(12),
}
REPLAYED = {
    "sampling until all are empty": lambda _: D.sample_from_datasets(uneven(), seed=1),
    "sampling, repeated": lambda _: D.sample_from_datasets(uneven(), seed=1, rerandomize_each_iteration=True).repeat(2),
    "sampling in flat_map": lambda _: D.range(2).flat_map(lambda _: D.sample_from_datasets(uneven(), seed=1)),
    "choosing": lambda _: D.choose_from_datasets(uneven(), D.range(2).repeat(), stop_on_empty_dataset=False),
    "CSV with a header": lambda folder: experimental.CsvDataset(files(folder), [0], header=True).map(lambda row: row),
    "make_csv_dataset": lambda folder: experimental.make_csv_dataset(
        files(folder), 1, num_epochs=1, shuffle_buffer_size=2, prefetch_buffer_size=0
    ).map(lambda row: row["10"][0]),
    "snapshot": lambda folder: D.range(9).snapshot(str(folder)),
}


def unprefetched(dataset):
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return dataset.batch(1).with_options(options)


def epoch(feed):
    return list(iter(lambda: read(feed), None))


@pytest.mark.parametrize("name", SAVED | REPLAYED)
def test_it_resumes_at_each_element(name, tmp_path):
    dataset = unprefetched((SAVED | REPLAYED)[name](tmp_path))
    feed, marks, stream = feed_of(dataset), [], []
    while None not in stream:
        state = feed.capture()
        marks.append((feed.position(), None if state is None else iterators.encode(state)))
        stream.append(read(feed))
    assert len(stream) > 5
    assert (feed.source.replay_reason is None) == (name in SAVED)

    resumed = feed_of(dataset)
    for start, mark in enumerate(marks):
        assert resumed.resume(*mark)
        assert epoch(resumed) == stream[start:-1]


@pytest.mark.parametrize("per_worker", [False, True])
def test_a_stored_state_that_would_be_restored_wrongly_is_not_used(per_worker, tmp_path):
    dataset = unprefetched(REPLAYED["CSV with a header"](tmp_path))
    given = (lambda _: dataset) if per_worker else dataset
    feed, iterator = feed_of(given), iter(dataset)
    assert read(feed) == next(iterator).numpy().tolist() == [11]
    state = iterators.capture(iterator, next(iterator) if per_worker else None)
    resumed = feed_of(given)
    assert resumed.resume(feed.position(), iterators.encode(state))
    assert epoch(resumed) == epoch(feed)
