"""A step's `tf.random` ops follow from its seeds alone, and have the distributions that TensorFlow's own have."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from rerail.errors import RerailError
from rerail.feeds.tfdata import pipelines
from rerail.frameworks.replacement import replaced
from rerail.step.patches import nested_functions, random_ops
from rerail.step.step import new_seeds
from tests.split.comparing import ROWS, compare, normal, trace

EITHER = pytest.mark.parametrize("eagerly", [False, True], ids=["traced", "eager"])


def patched(function, seeds):
    def step(*given):
        with replaced(random_ops.replacements(seeds)):
            return function(*given)

    return step


def results(function, eagerly, count=2):
    """Of so many steps. A step that starts from the first one's seeds again must repeat it."""
    seeds = new_seeds(1)
    step = patched(function, seeds) if eagerly else tf.function(patched(function, seeds), autograph=False)
    first = seeds.state.numpy()
    found = [tf.nest.map_structure(np.asarray, step()) for _ in range(count)]
    seeds.state.assign(first)
    np.testing.assert_equal(tf.nest.map_structure(np.asarray, step()), found[0])
    return found


@EITHER
def test_each_draw_in_each_iteration_of_a_vectorized_map_has_its_own_numbers(eagerly):
    def draws(number):
        chosen = tf.cond(number > 1, lambda: tf.random.normal([1]), lambda: tf.random.uniform([1]))
        inner = tf.vectorized_map(lambda _: tf.random.uniform([]), tf.zeros(3))
        whole = tf.cast(tf.random.uniform([1], 0, 1 << 20, tf.int32), tf.float32)
        return tf.concat([tf.random.normal([2]), tf.random.normal([2]), inner, whole, chosen], 0)

    found = np.array(results(lambda: tf.vectorized_map(draws, tf.range(4)), eagerly))
    assert len(np.unique(found)) == found.size == 2 * 4 * 9


def test_a_vectorized_map_may_draw_inside_a_loop_but_not_around_one():
    def nested(outer, inner):
        return lambda: outer(lambda row: inner(lambda _: tf.random.uniform([]), row), tf.zeros([2, 3]))

    assert len(np.unique(results(nested(tf.map_fn, tf.vectorized_map), False))) == 2 * 2 * 3
    with pytest.raises(RerailError):
        results(nested(tf.vectorized_map, tf.map_fn), False)


def test_a_vectorized_map_draws_the_same_in_slices():
    step = patched(lambda rows: tf.vectorized_map(lambda row: row + tf.random.normal([3]), rows), new_seeds(1))
    compare(trace(step, normal(ROWS, 3)), normal(ROWS, 3), steps=2)


def test_another_thread_draws_nothing_from_the_seeds_of_an_eager_step():
    """As a generator's does, which tf.data runs during the steps."""
    seeds = new_seeds(1)
    first = seeds.state.numpy()
    with ThreadPoolExecutor(1) as reader:
        patched(lambda: reader.submit(tf.random.uniform, [2], seed=1).result(), seeds)()
    np.testing.assert_array_equal(seeds.state.numpy(), first)


CLASSES, SAMPLED = 8, 4
SAMPLERS = {
    "uniform_candidate_sampler": {},
    "log_uniform_candidate_sampler": {},
    "fixed_unigram_candidate_sampler": {"unigrams": [9, 1, 5, 2, 2, 7, 3], "num_reserved_ids": 1, "distortion": 0.75},
}


def sampler(name, unique, sampled=SAMPLED):
    labels = np.arange(CLASSES).reshape(-1, 2)
    return lambda: getattr(tf.random, name)(labels, 2, sampled, unique, CLASSES, seed=1, **SAMPLERS[name])


@pytest.mark.parametrize("unique", [False, True], ids=["any", "unique"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_candidates_are_sampled_as_by_tensorflow(name, unique):
    def statistics(steps):
        for candidates, of_labels, of_candidates in steps:
            assert not unique or len(set(np.asarray(candidates))) == SAMPLED
            np.testing.assert_allclose(of_candidates, np.ravel(of_labels)[candidates], rtol=1e-5)
        candidates, of_labels, _ = map(np.array, zip(*steps, strict=True))
        return np.bincount(candidates.ravel(), minlength=CLASSES) / len(steps), of_labels.mean(0)

    tf.random.set_seed(0)
    function, count = sampler(name, unique), 300
    found, wanted = results(function, False, count), [function() for _ in range(count)]
    assert [(part.shape, part.dtype) for part in found[0]] == [(part.shape, part.dtype) for part in wanted[0]]
    (counts, expected), (wanted_counts, wanted_expected) = statistics(found), statistics(wanted)
    np.testing.assert_allclose(counts, wanted_counts, atol=0.2)
    np.testing.assert_allclose(expected, wanted_expected, atol=0.04)


@EITHER
def test_every_class_can_be_a_candidate_at_once(eagerly):
    for found in results(sampler("log_uniform_candidate_sampler", True, CLASSES), eagerly):
        assert sorted(found.sampled_candidates) == list(range(CLASSES))


def test_more_unique_candidates_than_can_be_drawn_are_refused():
    with pytest.raises(ValueError, match="8 unique candidates"):
        results(sampler("fixed_unigram_candidate_sampler", True, CLASSES), False)


@pytest.mark.parametrize("loss", [tf.nn.nce_loss, tf.nn.sampled_softmax_loss])
def test_a_sampled_loss_is_the_same_in_slices(loss):
    def function(rows):
        return loss(normal(50, 3), normal(50), tf.argmax(rows, 1)[:, None], rows, num_sampled=5, num_classes=50)

    step = patched(function, new_seeds(1))
    compare(trace(step, normal(ROWS, 3)), normal(ROWS, 3), steps=2)


def test_a_step_that_draws_can_be_compiled():
    def draws():
        floats = [draw([2]) for draw in (tf.random.uniform, tf.random.normal, tf.random.truncated_normal)]
        return floats, tf.random.categorical(tf.zeros([1, 9]), 2)

    step = tf.function(patched(draws, new_seeds((1 << 32) - 1)), jit_compile=True, autograph=False)
    assert len(np.unique([step()[0], step()[0]])) == 2 * 3 * 2


@EITHER
def test_a_distorted_bounding_box_follows_from_the_seeds_and_keeps_to_its_options(eagerly):
    def box():
        options = {"area_range": [0.2, 0.3], "use_image_if_no_bounding_boxes": True, "seed": 1}
        return tf.image.sample_distorted_bounding_box([100, 100, 3], tf.zeros([1, 0, 4]), **options)

    found = results(box, eagerly, 5)
    assert len({tuple(box.begin) for box in found}) == 5
    assert all(2000 <= box.size[0] * box.size[1] <= 3000 for box in found)


@EITHER
def test_a_function_without_arguments_draws_from_the_seeds_although_it_was_traced_before(eagerly):
    noise = tf.function(lambda: tf.random.normal([2], seed=1))
    noise()

    def step():
        with replaced([nested_functions.replacement()]):
            return noise()

    assert len(np.unique(results(step, eagerly))) == 2 * 2


def test_a_sampler_that_keeps_its_state_in_the_kernel_counts_as_a_random_op():
    assert pipelines.is_random("LearnedUnigramCandidateSampler")
    assert not pipelines.is_random("AllCandidateSampler")
