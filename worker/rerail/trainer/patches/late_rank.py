"""Strategies in a process whose TensorFlow has started as task 0, and whose rank comes later."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.distribute.distribute_lib import ReplicaContextBase


def patch_strategies(tasks: Sequence[str], rank: Callable[[], int]) -> None:
    """Has strategies call `rank` for all that tells of their place in the group. Their devices stay those of task 0."""
    extended = CollectiveAllReduceExtended
    initialize, usual_id = extended._initialize_strategy, ReplicaContextBase.replica_id_in_sync_group
    task = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(tasks)}), task_type="worker", task_id=0, rpc_layer="grpc"
    )

    def as_task_zero(self: CollectiveAllReduceExtended, _: object, *positional: object, **named: object) -> None:
        initialize(self, task, *positional, **named)
        self.rerail_has_started = True

    def late(value: Callable[[int], object]) -> property:
        return property(lambda self: value(rank() if "rerail_has_started" in vars(self) else 0), lambda *_: None)

    def replica_id(context: ReplicaContextBase) -> tf.Tensor:
        if isinstance(context.strategy.extended, extended):
            return tf.constant(rank(), tf.int32, name="replica_id_in_sync_group")
        return usual_id.fget(context)

    extended._initialize_strategy = as_task_zero
    extended._task_id, extended._id_in_cluster, extended._is_chief = (
        late(int),
        late(int),
        late(lambda index: index == 0),
    )
    # `strategy.run` asks for these in any case. A worker has one device.
    extended._get_replica_id_in_sync_group = extended._get_local_replica_id = lambda *_: 0
    ReplicaContextBase.replica_id_in_sync_group = property(replica_id)
