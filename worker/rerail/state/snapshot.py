"""A rank's state as one value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rerail.aliases import Parsed
from rerail.feeds.position import Position


class Noted(NamedTuple):
    """The state that reading a batch may change: that of the data's objects, and of callbacks, which may hold them."""

    data_attributes: Parsed
    callbacks: Parsed
    arrays: dict[str, np.ndarray]


class InputState(NamedTuple):
    """Where the input stands, with its iterator's state if that can be saved."""

    position: Position
    noted: Noted
    iterator: list[tf.Tensor] | None = None


class VariableSpec(NamedTuple):
    """What must agree for a stored variable to be restored."""

    name: str
    dtype: str
    shape: list[int | None] | None
    """None if even the number of its axes can change."""


@dataclass(frozen=True)
class RankRecord:
    """All of a rank's state but its tensors, stored as `worker-N.json`. `values.encode` gives objects their form."""

    position: Position
    variables: list[VariableSpec]
    own: list[str]
    """The names of those that can differ between ranks."""
    random: Parsed
    """Python's and NumPy's global generators."""
    tracked: Parsed
    script_random: Parsed = None
    """The global generators as they were when the script made the call."""
    data_attributes: Parsed = None
    """What has changed in the objects that make the batches."""
    next_batch: str | None = None
    """The fingerprint of the batch that such an object gave next, to check a resume by."""
    tables: Parsed = None
    """The contents of mutable lookup tables."""
    summaries: dict[str, Parsed] | None = None
    """Of each input that has one, by its name, to tell whether a later session has other data."""

    files: Parsed = None
    """Where the files that the script appends to ended, and how much it had sent to trackers."""
    unrestorable: str | None = None
    """What the stage depends on and no checkpoint can hold, and the mend."""
    # The rest is only in the record of a `fit`.
    callbacks: Parsed = None
    stop_training: bool = False
    design: Parsed = None
    """What callbacks have changed of the model's settings."""
    logs: Parsed = None
    """The last step's."""
    architecture: str | None = None
    """The model's config, for `rerail checkpoints export`. Nothing that resumes a run reads it."""
    keras: str = "keras"
    """The package that can read it."""
    validation: Position | None = None
    whole_metrics: bool = False
    """Whether the step's metrics are over all ranks' rows. Only `upgrades` reads it."""


@dataclass(frozen=True)
class Snapshot:
    """A rank's state at one moment. Training on does not change it."""

    record: RankRecord
    variables: dict[str, tf.Tensor]
    """By name. One that is taken for a checkpoint has only this rank's part of those that all ranks hold alike."""
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """The arrays that the record refers to."""
    iterator: list[tf.Tensor] | None = None
    """The state of a tf.data iterator, where there is one that can be saved."""
    finished: bool = False
    """Whether this is the state in which its stage ended."""
    are_sound: Callable[[Mapping[str, tf.Tensor]], bool] = lambda _: True
    """Whether some of its variables are free of NaN and infinity. That takes long, so its writer asks."""
