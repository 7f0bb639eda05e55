"""The collectives of every `MultiWorkerMirroredStrategy` in a trainer, the script's own included.

They travel over the group's links. TensorFlow's own need its server, which lets anyone who reaches it run code.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import tensorflow as tf

from rerail.exchange import collective_server, host_calls, linked_strategies
from rerail.exchange.group import Group
from rerail.exchange.peer_loss import PeerLost
from rerail.exchange.sums import Collective, Sums

OnLoss = Callable[[PeerLost], NoReturn]


def connect(group: Group, peers: Sequence[str], rank: int, *, on_loss: OnLoss) -> None:
    """Before the script's first line.

    NCCL finds its peers only through TensorFlow's server, so a group that sums by NCCL leaves all to TensorFlow.
    """
    if group.nccl and group.size > 1:
        collective_server.configure(peers, rank)
    else:
        launcher = Launcher(group, on_loss)
        linked_strategies.patch(peers, rank, launcher, launcher.from_rank_zero)


class Launcher(Sums):
    """What a strategy calls to sum and to gather, eagerly or in a trace. Its options choose nothing here."""

    def __init__(self, group: Group, on_loss: OnLoss) -> None:
        super().__init__(group)
        self._on_loss = on_loss

    def batch_all_reduce(self, packs: list[list[tf.Tensor]], _: object = None) -> list[tf.Tensor]:
        return [summed for pack in packs for summed in self.total(pack)]

    def all_reduce_indexed_slices(self, own: tf.IndexedSlices, _: object = None) -> tf.IndexedSlices:
        return self.total_rows(own)

    def all_gather(self, own: tf.Tensor, axis: int | tf.Tensor, _: object = None) -> tf.Tensor:
        return self.joined([own], axis)[0]

    def from_rank_zero(self, own: tf.Tensor) -> tf.Tensor:
        """A healing's newcomer keeps its own value for now, and later takes the stage's variables from a survivor."""
        (shared,) = self._call(lambda array: [self._group.from_rank_zero(array)], [own])
        shared.set_shape(own.shape)
        return shared

    def run(self, collective: Collective, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        self._group.rule_out_healing("the script sums or gathers through a tf.distribute strategy")
        return self._call(lambda *own: self._group.make(lambda links: collective(links, *own), heals=False), tensors)

    def _call(self, function: Callable[..., list[np.ndarray]], tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        def call(*own: tf.Tensor | np.ndarray) -> list[np.ndarray]:
            try:
                return function(*map(np.asarray, own))
            except PeerLost as lost:
                self._on_loss(lost)

        if tf.executing_eagerly():
            return list(map(tf.constant, call(*tensors)))
        return host_calls.in_program_order(call, tensors)
