"""The functions that every Keras way to save, export or load a model ends in."""

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import keras
from keras.src import export
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_api, saving_lib
from keras.src.utils import io_utils
from tensorflow.python.saved_model import load as saved_model_load
from tensorflow.python.saved_model import save as saved_model_save

WRITERS = (
    (saving_lib, "save_model"),
    (saving_lib, "save_weights_only"),
    (legacy_h5_format, "save_model_to_hdf5"),
    (keras.saving.KerasFileEditor, "save"),
    (export, "export_litert"),
    (export, "export_onnx"),
    (export, "export_openvino"),
    (saved_model_save, "save_and_return_nodes"),
)
"""Each takes the path as its second argument."""
READERS = (
    (saving_lib, "load_model"),
    (saving_lib, "load_weights_only"),
    (saving_api, "load_weights"),
    (legacy_h5_format, "load_model_from_hdf5"),
    (saved_model_load, "load_partial"),
)


def patch(
    *,
    writing: Callable[[Path], AbstractContextManager[Path]],
    reading: Callable[[], AbstractContextManager[None]],
    on_refused_overwrite: Callable[[object], None],
) -> None:
    """A save to a local path goes to the one that `writing` yields instead, and a load runs inside `reading`."""
    for owner, name in WRITERS:
        setattr(owner, name, _redirected(getattr(owner, name), writing))
    for owner, name in READERS:
        setattr(owner, name, _inside(getattr(owner, name), reading))
    # With `overwrite=False` Keras asks at the terminal, and a trainer has none.
    io_utils.ask_to_proceed_with_overwrite = on_refused_overwrite


def _redirected(save: Callable[..., Any], writing: Callable[[Path], AbstractContextManager[Path]]) -> Any:
    @functools.wraps(save)
    def save_elsewhere(*positional: Any, **named: Any) -> Any:
        call = inspect.signature(save).bind(*positional, **named)
        parameter = list(call.signature.parameters)[1]
        path = call.arguments[parameter]
        if not isinstance(path, (str, os.PathLike)) or "://" in str(path):
            return save(*positional, **named)
        with writing(Path(path)) as elsewhere:
            call.arguments[parameter] = str(elsewhere)
            return save(*call.args, **call.kwargs)

    return save_elsewhere


def _inside(load: Callable[..., Any], reading: Callable[[], AbstractContextManager[None]]) -> Any:
    @functools.wraps(load)
    def load_inside(*positional: Any, **named: Any) -> Any:
        with reading():
            return load(*positional, **named)

    return load_inside
