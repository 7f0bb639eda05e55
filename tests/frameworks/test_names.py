"""Private names stay in the listed files, and a new version that moves one fails here, by name."""

import ast
import functools
import importlib
import os
import re
import subprocess
import sys

import keras
import pytest
import tensorflow as tf

from rerail.frameworks import functions
from tests.launching import ROOT

# The only files and folders of the worker that may use a private name of TensorFlow, Keras or Python.
PLACES = """
    exchange/collective_keys.py exchange/collective_server.py exchange/host_calls.py exchange/linked_strategies.py
    feeds/epoch_hooks.py feeds/tfdata
    frameworks
    recovery/room.py
    loop/summaries.py
    objects/own_checkpoints.py
    outside/patches
    rundir/bucket.py
    split/graph_protos.py
    step/determinism.py step/patches step/trial.py
    trainer/kernels.py trainer/patches trainer/runtime_start.py
"""
PRIVATE = [ROOT / "worker/rerail" / place for place in PLACES.split()]
DATASET = functools.cache(lambda: tf.data.Dataset.from_tensor_slices([1]))


@functools.cache
def optimizer():
    made = keras.optimizers.SGD()
    made.build([keras.Variable(1.0)])
    return made


def module(name):
    return lambda: importlib.import_module(name)


HOLDERS = [
    (DATASET, "_inputs _functions _tensors _as_serialized_graph _variant_tensor"),
    (lambda: iter(DATASET()), "_iterator_resource"),
    (lambda: DATASET().cache(), "_filename"),
    (lambda: tf.compat.v1.data.Dataset.range(1), "_dataset"),
    (tf.data.Dataset.random, "_rerandomize"),
    (
        lambda: DATASET().batch(1, num_parallel_calls=2),
        "_drop_remainder _batch_size _num_parallel_calls _deterministic",
    ),
    (lambda: DATASET().padded_batch(1), "_padded_shapes _padding_values"),
    (lambda: DATASET().take(1), "_count _input_dataset _common_args _variant_tensor_attr"),
    (lambda: DATASET().ragged_batch(1)._input_dataset, "_mapped_dataset"),
    (lambda: DATASET().apply(tf.data.experimental.assert_cardinality(1)), "_expected_cardinality"),
    (lambda: tf.data.Dataset.zip(DATASET(), DATASET()), "_datasets"),
    (lambda: DATASET().shard(2, 1), "_num_shards _index"),
    (lambda: tf.distribute.MirroredStrategy().experimental_distribute_dataset(DATASET().batch(1)), "_original_dataset"),
    (lambda: tf.distribute.MirroredStrategy().distribute_datasets_from_function(lambda _: DATASET()), "_dataset_fn"),
    (module("tensorflow.python.data.experimental.ops.distribute"), "_LegacyRebatchDataset compute_batch_size"),
    (lambda: tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0), "_name"),
    (lambda: DATASET().shuffle(1), "_buffer_size _seed _seed2 _reshuffle_each_iteration"),
    (lambda: tf.data.Dataset.sample_from_datasets([DATASET()] * 2), "_data_inputs _stop_on_empty_dataset"),
    (keras.Sequential, "_flatten_layers _distribute_strategy _flatten_metrics_in_order _symbolic_build"),
    (
        lambda: tf.io.gfile.GFile(os.devnull),
        "_FileIO__name _writable_file _read_buf _read_check_passed _write_check_passed _preread_check _prewrite_check",
    ),
    (module("shutil"), "_UNPACK_FORMATS"),
    (tf.train.Checkpoint, "_save_counter"),
    (lambda: tf.train.Checkpoint(items=[]).items, "_non_append_mutation"),
    (lambda: tf.train.CheckpointManager(tf.train.Checkpoint(), "none", 1), "_latest_checkpoint _maybe_delete"),
    (lambda: keras.Variable(1.0), "_value"),
    (lambda: keras.callbacks.ModelCheckpoint, "_set_monitor_op"),
    (lambda: tf.Variable(1.0), "_unique_id"),
    (
        lambda: module("tf_keras")().Sequential(),
        "_is_compiled _trainable_weights _non_trainable_weights _steps_per_execution _train_counter _test_counter",
    ),
    (module("tf_keras.src.backend"), "_SEED_GENERATOR"),
    (lambda: (made := module("tf_keras")().optimizers.SGD()).build([tf.Variable(1.0)]) or made, "_index_dict"),
    (
        lambda: module("tf_keras.src.mixed_precision.autocast_variable")().create_autocast_variable(tf.Variable(1.0)),
        "_variable",
    ),
    (optimizer, "_var_key _trainable_variables _trainable_variables_indices _distribution_strategy _learning_rate"),
    (lambda: (model := keras.Sequential()).compile() or model, "_compile_config"),
    (module("tensorflow.python.ops.summary_ops_v2"), "_summary_state"),
    (lambda: tf.function(lambda: 1), "_autograph"),
    (module("tensorflow.python.framework.random_seed"), "_graph_to_seed_dict"),
    (module("tempfile"), "_sanitize_params"),
    (lambda: tf.errors.OpError(None, None, "", 1), "_message"),
    (lambda: tf.Graph(), "_functions _get_function"),
    (lambda: tf.function(lambda: 1).get_concrete_function(), "_inference_function _call_flat"),
    (
        lambda: module("tensorflow.python.distribute.cross_device_utils")().CollectiveReplicaLauncher,
        "_next_instance_key",
    ),
    (lambda: tf.distribute.MultiWorkerMirroredStrategy, "_collective_key_base"),
    (
        lambda: module("tensorflow.python.distribute.collective_all_reduce_strategy")().CollectiveAllReduceExtended,
        "_enable_check_health _get_variable_creator_initial_value _initialize_strategy _get_local_replica_id "
        "_get_replica_id_in_sync_group",
    ),
    (lambda: tf.distribute.MultiWorkerMirroredStrategy().extended, "_task_id _id_in_cluster _is_chief"),
    (
        lambda: tf.distribute.MultiWorkerMirroredStrategy().extended,
        "_initialize_multi_worker _initialize_local _cluster_spec _task_type _num_workers _worker_device "
        "_communication_options _cross_device_ops _host_cross_device_ops",
    ),
    (lambda: tf.distribute.MultiWorkerMirroredStrategy().extended._cross_device_ops, "_launchers"),
    (module("tensorflow.python.data.ops.dataset_ops"), "_VariantDataset"),
    (lambda: pytest.importorskip("gcsfs").GCSFileSystem, "_request"),  # tests/versions installs no extras
    (
        module("tensorflow.python.distribute.distribute_lib"),
        "_push_per_thread_mode _pop_per_thread_mode _get_default_replica_mode _get_default_strategy",
    ),
    (
        lambda: tf.random.set_seed(0) or module("tensorflow.python.eager.context")().context(),
        "_rng enable_collective_ops configure_coordination_service _initialize_logical_devices _logical_devices",
    ),
]
# Keras 3.4's TensorBoard callback reads this, and the newest does not. tests/versions trains with both.
OF_OLDER_VERSIONS = {"_concrete_stateful_fn"}


def foreign_names(path):
    """Underscored attributes of anything but `self`, and imports from the insides."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            if getattr(node.value, "id", None) not in ("self", "os", "posix", "sys") and node.attr not in (
                "_replace",
                "_fields",
            ):
                yield node.attr
        elif isinstance(node, ast.ImportFrom) and re.match(
            r"(tf_)?keras\.src|tensorflow\.(python|core)", node.module or ""
        ):
            yield node.module


@pytest.mark.parametrize(("holder", "name"), [(holder, name) for holder, names in HOLDERS for name in names.split()])
def test_the_name_is_still_there(holder, name):
    assert hasattr(holder(), name)


def test_every_private_name_is_listed_and_none_is_used_elsewhere():
    listed = {name for _, names in HOLDERS for name in names.split()} | OF_OLDER_VERSIONS
    paths = [path for part in ("worker", "controller", "cli") for path in (ROOT / part).rglob("*.py")]
    assert paths
    for path in paths:
        used = set(foreign_names(path))
        if any(map(path.is_relative_to, PRIVATE)):
            importlib.import_module(".".join(path.relative_to(ROOT / "worker").with_suffix("").parts))
            used = {name for name in used if name.startswith("_")} - listed
        assert not used, path


def test_the_standby_registers_the_kernels_and_starts_no_thread():
    program = (
        "import os, sys; from rerail.trainer import standby; standby.warm_up();"
        "kernels = sys.modules['rerail.trainer.kernels'];"  # which it loads only if all before that could be loaded
        "print(kernels.register(), len(os.listdir('/proc/self/task')))"
    )
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], text=True, env=environment) == "True 1\n"


def test_preparing_a_function_runs_none_of_it():
    calls = tf.Variable(0.0)
    function = tf.function(lambda rows: calls.assign_add(1) + rows).get_concrete_function(tf.TensorSpec([2]))
    functions.prepare(function)
    assert calls.numpy() == 0
    assert functions.call(function, [tf.constant([1.0, 2.0])]).numpy().tolist() == [2, 3]


def test_the_package_the_agent_the_controller_and_the_command_load_no_tensorflow_and_no_kubernetes_client():
    program = (
        "import sys, rerail, rerail.agent.__main__, rerail_controller.__main__, rerail_cli.main; rerail.rank();"
        "print([it for it in ('tensorflow', 'keras', 'kubernetes') if it in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_only_the_exchange_layer_runs_a_collective_or_knows_how_one_fails():
    words = re.compile(r"raw_ops\.Collective|\.all_reduce\(|UnavailableError|AbortedError")
    users = {path.parent.name for path in (ROOT / "worker").rglob("*.py") if words.search(path.read_text())}
    assert users == {"exchange"}
