"""How a dealing has turned out, as JSON."""

import os
from collections.abc import Callable

import tensorflow as tf

from rerail.aliases import Json, Parsed

Outcome = list[Parsed]
NOT_SHARED: Outcome = ["not shared"]
"""Of a dealing that has raised what cannot be told to another process, which then makes it itself."""
_ABOUT_THE_PATH = FileExistsError, FileNotFoundError, NotADirectoryError, IsADirectoryError
_OF_TENSORFLOW = {kind.__name__: kind for kind in (tf.errors.NotFoundError, tf.errors.AlreadyExistsError)}
ERRORS = (*_ABOUT_THE_PATH, *_OF_TENSORFLOW.values())
"""Those that a script may rely on, and that would come again."""


def of(action: Callable[[], Json]) -> Outcome:
    try:
        return ["value", action()]
    except _ABOUT_THE_PATH as error:
        return ["error", error.errno, None if error.filename is None else os.fsdecode(error.filename)]
    except tuple(_OF_TENSORFLOW.values()) as error:
        return ["error", type(error).__name__, error.message]


def is_error(outcome: Outcome) -> bool:
    return bool(outcome[0] == "error")


def value(outcome: Outcome) -> Parsed:
    if not is_error(outcome):
        return outcome[1]
    _, code, subject = outcome
    raise (
        _OF_TENSORFLOW[code](None, None, subject)
        if code in _OF_TENSORFLOW
        else OSError(code, os.strerror(code or 0), subject)
    )
