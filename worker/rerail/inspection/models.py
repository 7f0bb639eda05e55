"""Making a model from a checkpoint alone, and starting a model from another run's weights."""

import contextlib
import io
import json
import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import cast

import keras
import tensorflow as tf

from rerail.checkpoint.bundle import Bundle
from rerail.checkpoint.reader import match
from rerail.checkpoint.stored import StoredCheckpoint
from rerail.errors import RerailError
from rerail.frameworks import adapters, variables
from rerail.frameworks.interfaces import Model
from rerail.inspection import plain_checkpoints
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.state.snapshot import RankRecord, VariableSpec


def export(directory: RunDirectory, name: CheckpointName, output: Path, form: str) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    with StoredCheckpoint(directory, name) as stored:
        model = _rebuild(stored.record(), name)
        _fill(model, stored)
    # TensorFlow takes some paths as patterns, and a failure must leave no half of a model.
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory(prefix="rerail-") as scratch:
        if form == "keras":
            model.save(f"{scratch}/model.keras")
        elif form == "saved-model":
            with contextlib.redirect_stdout(io.StringIO()):
                model.export(f"{scratch}/model")
        else:
            _write_saver_files(model, Path(scratch, "model"))
        for path in Path(scratch).iterdir():
            shutil.move(path, f"{output}{path.suffix}" if form == "saver" else output)


def _rebuild(record: RankRecord, name: CheckpointName) -> Model:
    mend = "call rerail.export in the script instead"
    if record.architecture is None:
        raise RerailError(f"{name} does not describe its model, which has no config: {mend}")
    try:
        adapter = adapters.for_keras_2() if record.keras == "tf_keras" else adapters.KERAS_3
        return cast(
            Model, adapter.keras.saving.deserialize_keras_object(json.loads(record.architecture), safe_mode=True)
        )
    except Exception as error:
        cause = str(error).strip().splitlines()[0][:200]
        raise RerailError(f"Keras cannot rebuild the model of {name} without its code ({cause}): {mend}") from None


def _fill(model: Model, stored: StoredCheckpoint) -> None:
    record, bundle = stored.record(), stored.bundle()
    weights = [weight for weight in adapters.of(model).variables(model) if not variables.is_seed(weight)]
    wanted = [
        VariableSpec(f"{index}: {variables.path(weight)}", variables.local(weight).dtype.name, list(weight.shape))
        for index, weight in enumerate(weights)
    ]
    # A `fit` has its model's variables under model/, and a hand-written loop under the name that it tracked.
    holders: dict[str, list[VariableSpec]] = {}
    for entry in record.variables:
        if (holder := re.match(r"model/|tracked/[^/]+/", entry.name)) and "seed_generator_state" not in entry.name:
            holders.setdefault(holder[0], []).append(entry)
    alike = [
        name
        for name, entries in holders.items()
        if [stored_spec[1:] for stored_spec in entries] == [spec[1:] for spec in wanted]
    ]
    if "model/" not in holders and len(alike) > 1:
        raise RerailError(f"{' and '.join(alike)} in {stored.name} both fit the model: choose with `names`")
    saved = holders.get("model/") or (holders[alike[0]] if alike else [])
    for variable, key in zip(weights, match(saved, wanted, str(stored.name)), strict=True):
        variable.assign(bundle.read(key))


def _write_saver_files(model: Model, prefix: Path) -> None:
    """Writes the model as a TF1 Saver's files. The graph has the collections `inputs` and `outputs`."""
    if adapters.of(model) is not adapters.KERAS_3:
        raise RerailError("a Keras 2 model cannot be written as a Saver's files: export it as a SavedModel")
    v1, weights = tf.compat.v1, model.get_weights()
    with tf.Graph().as_default() as graph, v1.Session() as session:
        copy = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(model), safe_mode=True)
        inputs = [
            v1.placeholder(tensor.dtype, tensor.shape, name=f"input_{index}")
            for index, tensor in enumerate(copy.inputs)
        ]
        for index, output in enumerate(
            keras.tree.flatten(copy(inputs if len(inputs) > 1 else inputs[0], training=False))
        ):
            graph.add_to_collection("outputs", tf.identity(output, name=f"output_{index}"))
        for placeholder in inputs:
            graph.add_to_collection("inputs", placeholder)
        for variable, value in zip(copy.weights, weights, strict=True):
            session.run(variable.value.initializer, {variable.value.initializer.inputs[1]: value})
        saver = v1.train.Saver({variable.path: variable.value for variable in copy.weights})
        saver.save(session, str(prefix), write_state=False)


def load_weights(
    model: Model, source: str | os.PathLike[str], *, step: int | None = None, names: dict[str, str] | None = None
) -> None:
    """Gives a built model the weights of another run's checkpoint, or of any TensorFlow checkpoint.

    A plain checkpoint, such as a TF1 Saver's, is matched by variable name: a weight's path, or the end of it
    (`dense/kernel`). `names` maps a path to another stored name. Every weight must be found.
    """
    directory = RunDirectory.at(os.fspath(source))
    kept = [name for name in directory.checkpoints() if step in (None, name.step)]
    if directory.sessions() and not kept:
        raise RerailError(f"{directory} has no checkpoint{'' if step is None else f' of step {step}'}")
    if not kept:
        with plain_checkpoints.opened(Path(source)) as bundle:
            _fill_by_name(model, bundle, names or {}, str(source))
        return
    with StoredCheckpoint(directory, kept[-1]) as stored:
        if names:
            _fill_by_name(model, stored.bundle(), names, str(source))
        else:
            _fill(model, stored)


def _fill_by_name(model: Model, bundle: Bundle, names: dict[str, str], source: str) -> None:
    stored, found, problems = bundle.describe(), [], []
    for weight in model.weights:
        parts = (path := variables.path(weight)).split("/")
        choices = [f"model/{path}", *("/".join(parts[index:]) for index in range(max(1, len(parts) - 1)))]
        key = next((choice for choice in [names.get(path), *choices] if choice in stored), None)
        if key is None:
            problems.append(f"{path} is not there")
        elif stored[key][1] != list(weight.shape):
            problems.append(f"{path} is {list(weight.shape)} and {key} is {stored[key][1]}")
        else:
            found.append((weight, key))
    if problems:
        raise RerailError(f"{source} does not fit the model ({'; '.join(problems[:8])}): map the names with `names`")
    for weight, key in found:
        weight.assign(bundle.read(key))
