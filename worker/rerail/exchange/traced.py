"""The collectives inside a traced step."""

import itertools
import zlib
from dataclasses import dataclass, field

import tensorflow as tf

from rerail.aliases import Nest
from rerail.exchange.sums import Sums
from rerail.private import graphs
from rerail.private.patches import collective_keys
from rerail.private.patches.replacement import replaced

_LASTING_KEYS = 1 << 30
_SLOT_SIZE = 2048


@dataclass(frozen=True)
class _Slot:
    """Room that was left in an all-reduce of gradients, for numbers that are known only later in the trace."""

    zeros: tf.Tensor
    total: tf.Tensor
    first_op: int
    vectors: list[tf.Tensor] = field(default_factory=list)


class TracedSums(Sums):
    """The sums over all ranks in one trace of a step, inside `strategy.run`."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._slot: _Slot | None = None

    def total(self, values: Nest) -> Nest:
        if _alone():
            return values
        replica, kinds = (
            tf.distribute.get_replica_context(),
            [(it.dtype.name, it.shape) for it in tf.nest.flatten(values)],
        )
        if not all(shape.is_fully_defined() for _, shape in kinds):
            return replica.all_reduce("SUM", values)

        # TensorFlow would take a new key for each run of an all-reduce, which costs a round trip to rank 0 and is
        # never freed. These keys follow from the place in the step, and so are the same in every rank's trace.
        def lasting_key() -> int:
            return _LASTING_KEYS + zlib.crc32(repr((next(self._numbers), kinds)).encode()) % _LASTING_KEYS

        with replaced([collective_keys.instance_keys(lasting_key)]):
            return replica.all_reduce("SUM", values)

    def total_gradients(self, gradients: list[tf.Tensor]) -> list[tf.Tensor]:
        """Leaves room in the same all-reduce for `append_to_gradients`."""
        if not gradients or _alone():
            return gradients
        if any(it.dtype != tf.float32 for it in gradients):
            return list(self.total(gradients))
        first_op = len(gradients[0].graph.get_operations())
        *sums, last = self.total([*gradients, zeros := tf.identity(tf.zeros(_SLOT_SIZE))])
        self._slot = _Slot(zeros, last, first_op)
        return list(sums)

    def append_to_gradients(self, vector: tf.Tensor) -> tf.Tensor:
        """Sums a vector in the last gradients' all-reduce, since a second one costs about two milliseconds a step.

        It gets one of its own all the same if it is too long, or depends on the summed gradients.
        """
        slot, size = self._slot, vector.shape[0]
        start = sum(it.shape[0] for it in slot.vectors) if slot else 0
        fits = slot and start + size <= _SLOT_SIZE and vector.dtype == tf.float32 and slot.zeros.graph is vector.graph
        if not (slot and fits) or graphs.depends_on(vector, slot.zeros, first_op=slot.first_op):
            return self.total(vector)
        slot.vectors.append(vector)
        graphs.replace_input(slot.zeros, tf.concat([*slot.vectors, tf.zeros(_SLOT_SIZE - start - size)], 0))
        return slot.total[start : start + size]


def _alone() -> bool:
    return bool(tf.distribute.get_replica_context().num_replicas_in_sync == 1)
