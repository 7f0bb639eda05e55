"""A `ModelCheckpoint`'s `best` on the ranks that do not run it. The script may read that on every rank."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Callback, Model
from rerail.frameworks.replacement import Replacement, replaced


class _Unsaved:
    """A model whose saving does nothing."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __getattr__(self, name: str) -> object:
        return (lambda *_, **__: None) if name in ("save", "save_weights") else getattr(self._model, name)


def keeper(saver: Any, model: Model, unseen: Callable[[], AbstractContextManager[None]]) -> Callback:
    """A callback that calls Keras's own hooks on the `saver`, and not a subclass's, without a file or any output."""
    classes = adapters.of(saver).keras.callbacks
    classes.Callback.set_model(saver, _Unsaved(model))

    def call(hook: str, *arguments: object, **named: object) -> None:
        with unseen(), replaced([Replacement(saver, "verbose", 0), Replacement(saver, "filepath", "unsaved")]):
            getattr(classes.ModelCheckpoint, hook)(saver, *arguments, **named)

    hooks = ["on_epoch_begin", "on_epoch_end", *([] if saver.save_freq == "epoch" else ["on_train_batch_end"])]
    made: Callback = classes.LambdaCallback(**{hook: functools.partial(call, hook) for hook in hooks})
    return made
