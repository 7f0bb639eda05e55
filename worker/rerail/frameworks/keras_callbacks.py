"""What Keras's own callbacks keep that a resume makes anew. A subclass's other attributes are the script's."""

from typing import Any

import tensorflow as tf

from rerail.frameworks import adapters, variables
from rerail.frameworks.interfaces import Callback

_OF_CLASS = {
    "Callback": ("params", "model", "_model"),
    "CSVLogger": ("append", "append_header", "csv_file", "writer"),
    "ProgbarLogger": (
        *("epochs", "progbar", "seen", "stateful_metrics", "target", "verbose"),
        *("_called_in_fit", "_predict_step", "_test_step", "_train_step"),
    ),
    "TensorBoard": ("_prev_summary_state", "_writers"),
}
# Keras turns min_delta's sign while it makes monitor_op, and would turn a restored one again.
_OF_MONITORS = "monitor_op", "min_delta"


def kept(thing: object, attributes: dict[str, object]) -> dict[str, object]:
    """Those of an object's attributes that may be state."""
    if not isinstance(thing, adapters.classes("callbacks.Callback")):
        return attributes
    kinds = [kind for kind in _OF_CLASS if isinstance(thing, adapters.classes(f"callbacks.{kind}"))]
    made_again = {name for kind in kinds for name in _OF_CLASS[kind]}
    made_again.update(_OF_MONITORS if hasattr(thing, "monitor_op") else ())
    if isinstance(thing, adapters.classes("callbacks.History")):  # a log may be a variable, such as the learning rate
        attributes["history"] = {name: list(map(as_value, logs)) for name, logs in thing.history.items()}
    return {name: value for name, value in attributes.items() if name not in made_again}


def as_value(log: object) -> object:
    return tf.convert_to_tensor(variables.local(log)) if variables.is_variable(log) else log


def acts_in_steps(callback: Callback) -> bool:
    """Whether one of Keras's own callbacks that write files does so between two steps of an epoch."""
    return any(getattr(callback, name, "epoch") != "epoch" for name in ("save_freq", "update_freq"))


class _WhileEmpty:
    """A `CSVLogger`'s `append_header`. A resumed fit's file has the header, and a later fit may begin it anew."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __bool__(self) -> bool:
        return not self._logger.csv_file.tell()


def note_restored(thing: Any) -> None:
    """Mends what a restored callback of Keras's lacks: a `CSVLogger` must know whether its file has a header, and a
    `ModelCheckpoint` with a `save_freq` needs its comparison before the epoch ends."""
    if isinstance(thing, adapters.classes("callbacks.CSVLogger")) and thing.keys:
        thing.append_header = _WhileEmpty(thing)
    compares = isinstance(thing, adapters.classes("callbacks.ModelCheckpoint")) and thing.best is not None
    if compares and getattr(thing, "monitor_op", True) is None and thing.save_freq != "epoch":
        thing._set_monitor_op()
