"""The sums over all ranks inside a step."""

import abc

import tensorflow as tf

from rerail.aliases import Nest


class Sums(abc.ABC):
    """Those of one trace, or of one eager run."""

    @abc.abstractmethod
    def total(self, values: Nest) -> Nest: ...

    def total_gradients(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        return list(self.total(gradients))

    def append_to_gradients(self, vector: tf.Tensor) -> tf.Tensor:
        return self.total(vector)
