"""What a script's own `tf.train.Checkpoint` and `CheckpointManager` remember of their saves.

They cannot be saved by their attributes, as other objects are: the counter is made only by the first save, and a
manager keeps each save's time, which differs between the ranks.
"""

import collections
import time
from typing import Any

import tensorflow as tf

KINDS = tf.train.Checkpoint, tf.train.CheckpointManager


def state_of(saver: Any) -> tuple[int, list[str]]:
    """The count of saves, and the checkpoints that a manager has yet to remove."""
    if isinstance(saver, tf.train.CheckpointManager):
        return state_of(saver.checkpoint)[0], saver.checkpoints
    return 0 if saver._save_counter is None else int(saver._save_counter), []


def set_state(saver: Any, state: tuple[int, list[str]]) -> None:
    count, kept = state
    if isinstance(saver, tf.train.CheckpointManager):
        saver._maybe_delete = collections.OrderedDict.fromkeys(kept, time.time())
        saver._latest_checkpoint, saver = kept[-1] if kept else None, saver.checkpoint
    if count:
        saver.save_counter.assign(count)


def keep_savable(refilled: Any) -> None:
    """TensorFlow refuses to save a layer that has a list in which an inner list was replaced."""
    if getattr(refilled, "_non_append_mutation", False):
        refilled._non_append_mutation = False
