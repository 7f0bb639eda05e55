"""The workers share a Dataset's last maps, and get the batches that plain iteration gives."""

import dataclasses
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import random_seed

from rerail.feeds.feed import Feed
from rerail.feeds.reader import FixedSeating, Reader
from rerail.feeds.tfdata import iterators, mapper, postponed, remade, unseeded
from rerail.feeds.tfdata.datasets import GlobalDataset
from rerail.feeds.tfdata.reseeded import Reseeded
from tests.feeds.ranks import as_rows, joined, on_ranks, own_rows, reading

D = tf.data.Dataset


def numbers(count=58):
    return D.range(count).shuffle(20, seed=1, reshuffle_each_iteration=False)


def decoded(number):
    return {"x": tf.fill([2], tf.cast(number, tf.float32) / 2), "name": tf.strings.as_string(number)}, number % 3


def mixed(x, y):
    return x["x"] + tf.reverse(x["x"], [0]), y


def limited():
    options = tf.data.Options()
    options.threading.private_threadpool_size = 2
    return options


SHARED = {
    "rows": lambda: numbers().map(decoded, -1).batch(7).prefetch(2).with_options(limited()),
    "before a shuffle": lambda: (
        D.range(30).map(decoded).shuffle(9, 1, False).skip(1).repeat(2).map(lambda x, _: x).batch(4, True)
    ),
    "zipped": lambda: (
        D.zip({"b": numbers().map(decoded).map(lambda x, _: x), "a": D.range(30)}).shuffle(9, 1, False).batch(7)
    ),
    "mixed rows": lambda: numbers().map(decoded).batch(7, num_parallel_calls=2).map(mixed).repeat(2).take(17),
    "padded": lambda: numbers().map(lambda number: tf.range(number % 9)).padded_batch(4, padding_values=np.int64(-1)),
    "ragged": lambda: numbers().map(lambda number: (tf.range(number % 4), decoded(number))).ragged_batch(7),
    "sparse": lambda: numbers().batch(7).map(lambda batch: tf.sparse.from_dense(tf.one_hot(batch % 4, 4))),
    "whole batches, some empty": lambda: D.range(20).map(lambda number: tf.range(number, number + number % 4)),
}


@pytest.fixture
def mapped(monkeypatch):
    """The sizes of the raw batches that are mapped, on all ranks together."""
    sizes, call = [], mapper.Mapper.__call__

    def counting(self, raw, *arguments):
        sizes.append(np.size(tf.nest.flatten(raw)[0]))
        return call(self, raw, *arguments)

    monkeypatch.setattr(mapper.Mapper, "__call__", counting)
    return sizes


@pytest.mark.parametrize(("name", "workers"), list(zip(SHARED, [3, 5, 3, 5, 3, 3, 3, 3], strict=True)))
def test_the_batches_are_those_of_plain_iteration_and_each_row_is_mapped_once(name, workers, mapped):
    dataset = SHARED[name]()
    epoch = [*filter(None, map(as_rows, dataset)), None]
    assert joined(on_ranks(workers, lambda _: dataset, reading(3 * len(epoch)))) == 3 * epoch
    raw = [np.size(tf.nest.flatten(batch)[0]) for batch in postponed.split(dataset).raw]
    stand_ins = sum(max(0, workers - size) for size in raw) if name in ("rows", "before a shuffle", "zipped") else 0
    # Each rank maps the first batch that has rows, and again to learn its type if that varies.
    assert 0 <= sum(mapped) - 3 * (sum(raw) + stand_ins) <= 2 * workers * max(2, raw[0])


def augmented(_, *, in_batches):
    keras.utils.set_random_seed(0)
    noise, generator = keras.layers.GaussianNoise(1.0), tf.random.Generator.from_seed(3)

    def augment(number):
        box, *_ = tf.image.sample_distorted_bounding_box([99, 99, 3], tf.zeros([1, 0, 4]), None, 0, None, None, 9, True)
        draws = [
            tf.random.uniform([], seed=1),
            tf.random.uniform([], seed=1),
            *tf.unstack(tf.map_fn(lambda _: tf.random.normal([]), tf.zeros(2))),
            tf.cond(number >= 0, lambda: tf.random.truncated_normal([]), lambda: 0.0),
            tf.cond(number > -5, lambda: tf.random.truncated_normal([]), lambda: 0.0),
            generator.normal([]),
            tf.random.gamma([1], [2.0])[0, 0],
            noise(tf.zeros([1]), training=True)[0],
        ]
        whole = [tf.random.uniform([], 0, 99, tf.int32), tf.random.shuffle(tf.range(99))[0], box[0]]
        return number, tf.stack(draws), tf.stack([*whole, tf.random.categorical(tf.zeros([1, 99]), 1, tf.int32)[0, 0]])

    data = D.range(23).shuffle(9).repeat().map(augment, 2).batch(4)
    return data.map(lambda n, x, k: (n, x + tf.random.normal([]), k)) if in_batches else data


def test_draws_agree_where_they_do_in_plain_iteration():
    tf.random.set_seed(0)
    first, second = tf.random.Generator.from_seed(1).split(2)

    def under(condition, seed):
        return tf.cond(condition, lambda: tf.random.uniform([], seed=seed), lambda: tf.random.normal([]))

    def pairs(number):
        size, odd = tf.cast(number, tf.int32) % 2, number % 2 == 1
        return (
            tf.stack([under(odd, 0), under(odd, 0)]),
            tf.stack([first.normal([]), second.normal([])]),
            tf.stack([under(number % 5 > 0, 42), under(number % 7 > 0, 42)]),
            tf.stack([tf.random.normal([size + 8], seed=3)[0], tf.random.normal([size + 3], seed=3)[0]]),
        )

    data = D.range(40).map(pairs).batch(40)
    for batch in (as_rows(next(iter(data))), *joined(on_ranks(2, lambda _: data, reading(1)))):
        alike = np.mean([[one == other for one, other in row] for row in batch], 0)
        assert (alike[0], *(alike[1:] < 0.4)) == (1, True, True, True)


@pytest.mark.parametrize("stays", [False, True], ids=["postponed", "in place"])
@pytest.mark.parametrize("seeded_by", ["rerail", "the script"])
def test_ops_without_a_seed_draw_alike_only_if_the_script_has_set_the_global_one(monkeypatch, seeded_by, stays):
    monkeypatch.setattr(random_seed, "_graph_to_seed_dict", random_seed._graph_to_seed_dict)
    tf.random.set_seed(0)
    unseeded.mark()
    if seeded_by == "the script":
        tf.random.set_seed(0)
    augment = tf.function(lambda: tf.random.normal([]))

    def draws(_):
        return tf.random.uniform([]), tf.random.uniform([], seed=7), augment(), augment()

    rows = D.range(8).map(draws)
    data = D.zip(rows, rows) if stays else rows.map(lambda *first: (first, draws(0)))
    (batch,) = joined(on_ranks(2, lambda _: data.batch(8), reading(1)))
    first, seeded, called, called_again, second, seeded_too, _, _ = zip(*batch, strict=True)
    assert seeded == seeded_too
    assert [first == second, called == called_again] == [seeded_by == "the script"] * 2


def test_an_error_in_raw_rows_is_raised_only_if_training_comes_to_them():
    def failing():
        yield from range(12)
        raise IndexError

    def use(feed, _):
        found = reading(3)(feed, _)
        with pytest.raises(tf.errors.UnknownError, match="IndexError"):
            feed.next()
        return found

    data = D.from_generator(failing, output_signature=tf.TensorSpec([], tf.int32)).map(tf.negative).batch(4)
    assert joined(on_ranks(2, lambda _: data, use))[2] == [(-8,), (-9,), (-10,), (-11,)]


def marking(count):
    def use(feed, _):
        rows, marks = [], []
        for _ in range(count):
            state = feed.capture()
            marks.append((feed.position(), state and iterators.encode(state)))
            rows.append(own_rows(feed))
        return rows, marks

    return use


def resuming(mark, count):
    def use(feed, rank):
        assert feed.resume(*mark)
        return reading(count)(feed, rank)

    return use


@pytest.mark.parametrize("in_batches", [False, True])
def test_draws_differ_by_row_and_resume_on_any_number_of_workers_without_a_replay(in_batches, mapped):
    def make(rank):
        return augmented(rank, in_batches=in_batches)

    results = on_ranks(3, make, marking(20), steps=9)
    batches, marks = joined([result[0] for result in results]), results[0][1]
    _, draws, whole = map(np.array, zip(*(row for batch in batches if batch for row in batch), strict=True))
    assert (draws[:, 0] == draws[:, 1]).all()  # as an image and its mask need
    assert all(len(set(line)) == len(line) for line in (*draws[:, 1:], *draws.T))
    assert all(len(set(column)) > 10 for column in whole.T)

    position, state = marks[14]
    assert state
    for workers, given in ((2, state), (1, None)):
        mapped.clear()
        assert joined(on_ranks(workers, make, resuming((position, given), 6), steps=9)) == batches[14:]
        assert sum(mapped) <= 4 * (6 + 3 * workers)


@pytest.mark.parametrize("draws", [False, True])
def test_a_position_in_the_whole_pipeline_goes_on_in_it(draws):
    def make(_):
        tf.random.set_seed(0)
        data = (
            D.range(23).shuffle(9).repeat(2).map(lambda number: (number, tf.random.uniform([]) if draws else -number))
        )
        return data.batch(4).prefetch(2)

    source = GlobalDataset(make(0), Reader(FixedSeating(0, 1), 7))
    rows, marks = marking(20)(Feed(source, name="data", steps=None), 0)
    assert (marks[7][1] is None, marks[7][0].raw_batches) == (draws, None)
    assert joined(on_ranks(3, make, resuming(marks[7], 13))) == joined([rows])[7:]


def test_a_position_between_two_passes_is_at_the_start_of_the_next():
    def make(_):
        return D.range(9).shuffle(9, 1).map(tf.negative).batch(3)

    [(_, position, rows)] = on_ranks(
        1, make, lambda feed, _: (reading(4)(feed, _), feed.position(), reading(4)(feed, _))
    )
    assert joined(on_ranks(1, make, resuming((position, None), 4))) == joined([rows])


def test_the_state_of_raw_batches_is_not_used_once_the_map_is_gone():
    [(rows, marks)] = on_ranks(1, lambda _: numbers().map(tf.identity).batch(7), marking(6))
    mark = dataclasses.replace(marks[3][0], fingerprint=None), marks[3][1]
    assert joined(on_ranks(1, lambda _: numbers().batch(7), resuming(mark, 3))) == joined([rows])[3:]


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_row_that_cannot_be_decoded_raises_on_every_rank_at_its_step(in_batches):
    data = D.from_tensor_slices([*"1234567890123x567890"]).map(tf.strings.to_number).batch(3)

    def use(feed, _):
        reading(4)(feed, _)
        with pytest.raises(tf.errors.InvalidArgumentError, match="convert string: x"):
            feed.next()

    assert on_ranks(3, lambda _: data.map(tf.negative) if in_batches else data, use) == [None] * 3


@pytest.mark.parametrize("differing", ["map", "second epoch"])
def test_ranks_that_differ_are_refused(differing):
    def make(rank):
        data = D.range(6).concatenate(D.range(rank, 9)).take(12)
        return data.map(lambda number: number + rank * (differing == "map")).batch(3)

    results = on_ranks(2, make, reading(1 if differing == "map" else 4), steps=2)
    assert all("see different batches" in str(error) for error in results)


def test_the_files_may_be_elsewhere_on_each_rank_and_in_each_session(tmp_path):
    def make(name):
        (folder := tmp_path / str(name)).mkdir()
        for number in range(12):
            (folder / f"{number:02}").write_text(str(number))
        return D.from_tensor_slices(sorted(map(str, folder.iterdir()))).map(tf.io.read_file).batch(3)

    results = on_ranks(2, make, marking(10))
    batches = joined([result[0] for result in results])
    assert batches[5:7] == [[(b"0",), (b"1",), (b"2",)], [(b"3",), (b"4",), (b"5",)]]
    shutil.rmtree(tmp_path / "0")
    assert joined(on_ranks(1, lambda _: make("later"), resuming(results[0][1][7], 3))) == batches[7:]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: numbers().map(tf.as_string).cache().map(tf.strings.to_number), "before or within `cache`"),
        (lambda: numbers().map(tf.negative).filter(lambda number: number < -3), "before or within `filter`"),
        (lambda: numbers().map(tf.negative).ignore_errors(), "before or within `ignore_errors`"),
        (lambda: numbers().map(lambda number: tf.reshape(tf.py_function(abs, [number], tf.int64), [])), "calls Python"),
        (lambda: numbers().map(tf.Variable(2, dtype=tf.int64).__mul__), "uses a variable"),
        (
            lambda: numbers().map(
                tf.function(lambda number: number + tf.random.uniform([], 0, 1, tf.int64), jit_compile=True)
            ),
            "compiled",
        ),
        (lambda: numbers().map(tf.negative).cache().map(decoded), None),
        (lambda: numbers().filter(lambda number: number > 3).map(decoded), None),
    ],
)
def test_a_map_that_must_stay_is_named(make, words):
    dataset = make().batch(7)
    epoch = [*map(as_rows, dataset), None]
    results = on_ranks(2, lambda _: dataset, lambda feed, _: (reading(len(epoch))(feed, _), feed.source.reads_all))
    assert joined([result[0] for result in results]) == epoch
    assert words in results[0][1] if words else results[0][1] is None


def test_large_tensors_stay_out_of_the_graph_and_the_order_and_the_saved_state_are_the_same(monkeypatch):
    slices = D.from_tensor_slices((np.arange(40), tf.ragged.range(np.arange(40) % 3)))
    data = slices.map(lambda number, ragged: number + tf.size(ragged, tf.int64)).cache().shuffle(30, seed=1).repeat(2)
    data = data.filter(lambda number: number != 3).map(tf.negative, 2).skip(1).take(70).shard(2, 1).ignore_errors()
    data = data.flat_map(D.from_tensors).interleave(D.from_tensors, 2).interleave(D.from_tensors, 2, 1, 2)
    data = D.zip({"a": data.batch(3).unbatch().concatenate(D.range(3)), "b": D.from_tensor_slices(np.arange(50))})
    data = data.padded_batch(4).with_options(limited()).prefetch(1)

    def started():
        reseeded = Reseeded(data, unroll_repeats=True)
        return iter(reseeded.for_pass(5))

    wanted, serialized = list(map(as_rows, started())), started()
    next(serialized)
    monkeypatch.setattr(remade, "_LARGE_BYTES", 100)
    light, originals = remade.without_large_tensors(data)
    assert (len(originals), len(list(light))) == (2, 1)
    assert list(map(as_rows, started())) == wanted
    iterators.restore(restored := started(), iterators.encode(iterators.capture(serialized)))
    assert list(map(as_rows, restored)) == wanted[1:]
