"""Comparing how two runs ended."""

import hashlib

import numpy as np

from rerail.checkpoint.stored import StoredCheckpoint
from rerail.rundir.directory import RunDirectory
from rerail.state import callback_state

FinalState = dict[str, np.ndarray]


def read(directory: RunDirectory) -> FinalState:
    """Every variable and History at the end of each stage, and of the last checkpoint."""
    checkpoints = directory.checkpoints()
    last = {manifest.stage: name for name, manifest in checkpoints.items()}
    state: FinalState = {}
    for stage, name in last.items():
        prefix = f"stage {stage + 1}: " if len(last) > 1 else ""
        with StoredCheckpoint(directory, name) as stored:
            record, model = stored.record(), stored.bundle()
            state |= {prefix + variable.name: model.read(variable.name) for variable in record.variables}
            history = callback_state.history_in(record.callbacks, stored.arrays())
            state |= {f"{prefix}history/{key}": np.array(values) for key, values in history.items()}
    return state


def differences(first: FinalState, second: FinalState) -> list[str]:
    return [
        name
        for name in {**first, **second}
        if name not in first or name not in second or _bytes(first[name]) != _bytes(second[name])
    ]


def digest(state: FinalState) -> str:
    return hashlib.sha256(b"".join(map(_bytes, state.values()))).hexdigest()[:16]


def _bytes(array: np.ndarray) -> bytes:
    """The memory of an array of text holds only addresses."""
    return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
