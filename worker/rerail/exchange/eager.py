"""The collectives inside a step that is run eagerly."""

import contextlib
import zlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from rerail.aliases import Nest
from rerail.errors import RerailError
from rerail.exchange.group import Group
from rerail.exchange.peer_loss import PeerLost
from rerail.exchange.sums import Sums


class OutOfStepError(RerailError):
    """Another rank has come to another place in the step."""


class PeerRaisedError(RerailError):
    """Another rank's step has raised."""


class EagerSums(Sums):
    """Python code may go another way on each rank, so before each sum the ranks agree that they are at the same one."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._places: set[int | str] = set()

    def total(self, values: Nest) -> Nest:
        if self._group.workers == 1:
            return values
        flat = tf.nest.flatten(values)
        self._agree(zlib.crc32(repr([it.shape.as_list() for it in flat]).encode()))
        carried = "float32" if all(it.dtype.is_floating and it.dtype.size <= 4 for it in flat) else "float64"
        sums = self._group.total([np.asarray(tf.cast(it, carried)) for it in flat], carried)
        return tf.nest.pack_sequence_as(values, [tf.cast(it, own.dtype) for it, own in zip(sums, flat, strict=True)])

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all, and the group can go on."""
        try:
            yield
        except PeerLost:
            raise
        except Exception:
            with contextlib.suppress(OutOfStepError, PeerRaisedError):
                self._agree("raised")
            raise
        self._agree("done")

    def _agree(self, place: int | str) -> None:
        if len(self._places) < 2:
            self._places = set(self._group.gather(place))
        if len(self._places) > 1:
            if "raised" in self._places:
                raise PeerRaisedError("another worker's step has raised")
            raise OutOfStepError(
                "the workers went different ways through an eager step: "
                "take its gradients, and update its metrics, whatever a worker's rows are"
            )
