"""Ray Train's TensorflowTrainer on one local Ray. Run it only under `isolated`."""

import os
import socket
import tempfile
from pathlib import Path

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under benchmarks/isolated"
out = os.environ["OUT"]

# Even with its usage statistics and dashboard off, Ray 2.61 asks three clouds' metadata addresses which one it is on,
# unless this file exists, and probes a public address for its own. Read a newer version's defaults before using it.
Path(out, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
os.environ.update(HOME=out, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
os.environ.update(TF_USE_LEGACY_KERAS="1", PYTHONPATH=str(Path(__file__).parent))

import ray  # noqa: E402
from ray._private.accelerators import get_all_accelerator_resource_names  # noqa: E402
from ray.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, ScalingConfig  # noqa: E402


def train():
    import tensorflow as tf
    import tf_keras
    import workload

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank = ray.train.get_context().get_world_rank()
    with strategy.scope():
        model = workload.build(tf_keras)
    state = tf.train.Checkpoint(model=model)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            state.read(directory + "/state").assert_existing_objects_matched()
    start = int(model.optimizer.iterations.numpy())

    def report(epoch, logs):
        with tempfile.TemporaryDirectory() as directory:
            state.write(directory + "/state")  # on every rank: it all-reduces BatchNorm's statistics
            ray.train.report(logs, checkpoint=Checkpoint.from_directory(directory) if rank == 0 else None)

    arguments = workload.fit_arguments(tf_keras, rank, [tf_keras.callbacks.LambdaCallback(on_epoch_end=report)])
    model.fit(
        workload.distributed_dataset(strategy, start), verbose=0, initial_epoch=start // workload.EVERY, **arguments
    )


no_accelerators = dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0)  # which skips looking for them
ray.init(
    address="local",
    _node_ip_address="127.0.0.1",
    include_dashboard=False,
    num_cpus=2,
    num_gpus=0,
    resources=no_accelerators,
)
try:
    from ray.train.tensorflow import TensorflowTrainer

    config = RunConfig(
        name="run",
        storage_path=out,
        failure_config=FailureConfig(max_failures=-1),
        checkpoint_config=CheckpointConfig(num_to_keep=2),
    )
    TensorflowTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=config).fit()
finally:
    ray.shutdown()
