"""Runs a function whole and in slices, from the same state, and compares all that it returns and writes."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from rerail import split
from rerail.feeds import rows
from rerail.frameworks import functions

COUNTS = (3, 0, 1, 2)
"""Uneven slices, with an empty one and one of a single row."""
ROWS = sum(COUNTS)


def normal(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def uniform(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.05, 0.95, shape).astype("float32")


def integers(limit, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(limit, size=shape, dtype="int32")


def tensors(batch):
    return rows.each(lambda leaf: tf.constant(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf, batch)


def trace(function, batch, open_axes=(0,), **options):
    """A function of one batch, with the sizes of these axes left open."""

    def spec(leaf):
        shape = [None if axis in open_axes else dim for axis, dim in enumerate(leaf.shape)]
        if isinstance(leaf, tf.RaggedTensor):
            return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank)
        return (tf.SparseTensorSpec if isinstance(leaf, tf.SparseTensor) else tf.TensorSpec)(shape, leaf.dtype)

    traced = tf.function(lambda data: function(data), autograph=False, **options)
    return traced.get_concrete_function(rows.each(spec, tensors(batch)))


def shares(batch, counts, own=None):
    spans = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))
    return {number: rows.take(tensors(batch), spans[number]) for number in own or range(len(counts))}


def made(step, shares, counts, exchange=split.alone, extra=None):
    """One step's results, and the sum of `extra`."""
    computation = split.Computation(step, shares, counts, extra)
    for stage in computation.rounds():
        computation.receive(stage, exchange(computation.requests(stage)))
    return computation.results(), computation.extra


class Recorder:
    """The exchange of a lone worker, which notes what really travels."""

    def __init__(self):
        self.rounds = []

    def __call__(self, requests):
        self.rounds.append([request.layout for request in requests])
        return split.alone(requests)


def outcome(function, step, steps):
    """The results of each step, and the variables after the last. The variables are then put back."""
    variables = list(function.variables)
    first = [variable.numpy() for variable in variables]
    results = [tf.nest.flatten(step(), expand_composites=True) for _ in range(steps)]
    found = {
        f"step {number}, result {place}": value
        for number, leaves in enumerate(results)
        for place, value in enumerate(leaves)
    }
    found |= {f"{variable.name} ({place})": variable for place, variable in enumerate(variables)}
    found = {name: np.asarray(value.numpy()) for name, value in found.items() if value is not None}
    for variable, value in zip(variables, first, strict=True):
        variable.assign(value)
    return found


def assert_close(found, expected, tolerance):
    assert found.keys() == expected.keys() != set()
    for name, value in expected.items():
        assert (found[name].shape, found[name].dtype) == (value.shape, value.dtype), name
        if value.dtype.kind in "biuOS" or not tolerance:
            np.testing.assert_array_equal(found[name], value, err_msg=name)
        else:
            wide = value.astype("complex128" if value.dtype.kind == "c" else "float64")
            scale = np.abs(wide[np.isfinite(wide)]).max(initial=1)
            np.testing.assert_allclose(found[name].astype(wide.dtype), wide, 0, tolerance * scale, err_msg=name)


def compare(function, batch, counts=COUNTS, *, steps=1, tolerance=2e-5, step=None):
    """Asserts that the slices give what the traced function gives, in the planned rounds. Returns the plan."""
    step, exchange = step or split.SplitStep(split.plan(function, len(counts))), Recorder()
    with functions.few_passes(compiled=False):
        expected = outcome(function, lambda: function(tensors(batch)), steps)
        found = outcome(function, lambda: made(step, shares(batch, counts), counts, exchange)[0], steps)
    assert_close(found, expected, tolerance)
    planned = [{transfer.layout for transfer in transfers} for transfers in step.plan.rounds]
    assert list(map(set, exchange.rounds)) == planned * steps
    return step.plan


def gathered_for(plan):
    """The types of the ops for which something is gathered, other than the function's results."""
    return {transfer.user.op for transfer in plan.gathers} - {""}


def assert_divided(plan, rounds=1):
    """No worker gets another's rows, and none does heavy work on the whole batch."""
    assert not gathered_for(plan), [transfer for transfer in plan.gathers if transfer.user.op]
    assert not plan.whole_work, plan.whole_work
    assert len(plan.rounds) <= rounds, plan.rounds


class Meeting:
    """An exchange between threads."""

    def __init__(self, workers):
        self._barrier, self._posted = threading.Barrier(workers, timeout=120), {}

    def __call__(self, requests):
        self._posted[threading.get_ident()] = requests
        self._barrier.wait()
        everyone = list(self._posted.values())
        if self._barrier.wait() == 0:
            self._posted.clear()
        self._barrier.wait()
        results = []
        for alike in zip(*everyone, strict=True):
            (layout,) = {request.layout for request in alike}
            terms = {number: term for request in alike for number, term in request.terms.items()}
            results.append(split.combined(layout, [np.asarray(terms[number]) for number in range(len(terms))]))
        return results


def in_threads(work, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(work, arguments))
