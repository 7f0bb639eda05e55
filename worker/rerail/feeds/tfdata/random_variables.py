"""The variables that a Dataset draws from: the seeds of Keras's random layers, and `tf.random.Generator`s."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from rerail.feeds.reader import Reader
from rerail.feeds.tfdata import pipelines
from rerail.frameworks import variables
from rerail.objects import randomness

_FIRST_GIVEN = "rerail_given"


class RandomVariables:
    """No checkpoint holds them, so each pass sets them to values that follow from its number."""

    def __init__(self, dataset: tf.data.Dataset, reader: Reader) -> None:
        self._reader, functions = reader, pipelines.functions(dataset)
        used = {id(variable): variable for function in functions for variable in function.variables}
        self._given = [(variable, variable.numpy()) for variable in used.values() if variables.is_random(variable)]
        self._uncached = set(map(id, uncached(dataset)))
        for variable, given in self._given:
            vars(variable).setdefault(_FIRST_GIVEN, given)

    def __len__(self) -> int:
        return len(self._given)

    def begin_pass(self, number: int) -> None:
        """A cache holds the draws from the variables as they were given, whichever pass or reader fills it."""
        for variable, given in self._given:
            if id(variable) not in self._uncached:
                variable.assign(given)
            elif variables.is_seed(variable):  # the second element counts its calls
                variable.assign([randomness.derive(int(given[0]), self._reader.seed_of(number)), 0])
            else:  # stored runs have drawn their first pass from the generator as it was given
                variable.assign(_rekeyed(given.tolist(), self._reader.seed_of(number)) if number else given)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        before = [(variable, variable.numpy()) for variable, _ in self._given]
        yield
        for variable, value in before:
            variable.assign(value)

    def close(self) -> None:
        """Leaves them alike whether or not the stage was skipped, and so that the next stage draws other numbers."""
        for variable, given in self._given:
            stays = variables.is_seed(variable) or id(variable) not in self._uncached
            variable.assign(given if stays else _rekeyed(given.tolist(), self._reader.seed))


def uncached(dataset: tf.data.Dataset) -> list[tf.Variable]:
    """Those that it draws from each time that it is read."""
    cached = {id(each) for cache in pipelines.named(dataset, "CacheDataset") for each in pipelines.functions(cache)}
    used = [variable for each in pipelines.functions(dataset) if id(each) not in cached for variable in each.variables]
    return list(filter(variables.is_random, used))


def set_stand_ins(stand_ins: dict[int, tf.Variable], originals: list[tf.Variable], key: int) -> None:
    """For a read that leaves the originals alone, since a feed may be drawing from them. Equal ones stay equal."""
    for variable in originals:
        given = vars(variable).get(_FIRST_GIVEN, variable.numpy()).tolist()
        if id(variable.handle) not in stand_ins:
            with tf.device("CPU:0"), variables.creating_plain():
                stand_ins[id(variable.handle)] = tf.Variable(given, dtype=variable.dtype)
        state = [randomness.derive(given[0], key), 0] if variables.is_seed(variable) else _rekeyed(given, key)
        stand_ins[id(variable.handle)].assign(state)


def _rekeyed(state: list[int], seed: int) -> list[int]:
    """A generator's state ends with the key that tells streams apart."""
    return [*state[:-1], randomness.derive(state, seed)]
