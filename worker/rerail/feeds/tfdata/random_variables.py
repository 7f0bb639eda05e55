"""The variables that a Dataset draws from: the seeds of Keras's random layers, and `tf.random.Generator`s."""

import tensorflow as tf

from rerail.feeds.reader import Reader
from rerail.feeds.tfdata import pipelines
from rerail.frameworks import variables
from rerail.objects import randomness


class RandomVariables:
    """No checkpoint holds them, so each pass sets them to values that follow from its number."""

    def __init__(self, dataset: tf.data.Dataset, reader: Reader) -> None:
        self._reader, functions = reader, pipelines.functions(dataset)
        cached = {id(each) for cache in pipelines.named(dataset, "CacheDataset") for each in pipelines.functions(cache)}
        used = {id(variable): variable for function in functions for variable in function.variables}
        self._given = [(variable, variable.numpy()) for variable in used.values() if variables.is_random(variable)]
        self._uncached = {id(variable) for each in functions if id(each) not in cached for variable in each.variables}

    def __len__(self) -> int:
        return len(self._given)

    def begin_pass(self, number: int) -> None:
        """A cache holds the draws of the first pass, also where a resumed run fills it in a later one."""
        for variable, given in self._given:
            own = number if id(variable) in self._uncached else 0
            if variables.is_seed(variable):  # the second element counts its calls
                variable.assign([randomness.derive(int(given[0]), self._reader.seed_of(own)), 0])
            else:  # stored runs have drawn their first pass from the generator as it was given
                variable.assign(_rekeyed(given.tolist(), self._reader.seed_of(own)) if own else given)

    def close(self) -> None:
        """Leaves them alike whether or not the stage was skipped, and so that the next stage draws other numbers."""
        for variable, given in self._given:
            variable.assign(given if variables.is_seed(variable) else _rekeyed(given.tolist(), self._reader.seed))


def _rekeyed(state: list[int], seed: int) -> list[int]:
    """A generator's state ends with the key that tells streams apart."""
    return [*state[:-1], randomness.derive(state, seed)]
