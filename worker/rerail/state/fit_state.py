"""The part of a rank's state that only a `fit` has."""

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Mapping

from rerail.feeds.feed import Feed
from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Logs, Model
from rerail.objects import values
from rerail.state.callback_state import CallbackStates
from rerail.state.snapshot import RankRecord, Snapshot


class FitState:
    """The callbacks' attributes, the place in the validation data, and how far the epoch under way has come."""

    def __init__(
        self,
        model: Model,
        callbacks: CallbackStates,
        validation: Feed | None,
        design: Callable[[], Mapping[str, object]],
    ) -> None:
        self._design = design
        self._model, self.callbacks, self._validation = model, callbacks, validation
        self.logs: Logs = {}
        """The last step's."""

    def added_to(self, record: RankRecord, arrays: values.Arrays) -> RankRecord:
        return dataclasses.replace(
            record,
            stop_training=bool(self._model.stop_training),
            design=self._design(),
            whole_metrics=True,
            keras=adapters.of(self._model).name,
            logs=values.encode(self.logs, arrays),
            architecture=self._architecture,
            validation=self._validation.position() if self._validation else None,
        )

    def restore(self, snapshot: Snapshot, *, is_last: bool) -> None:
        record = snapshot.record
        self.callbacks.restore(record.callbacks, snapshot.arrays, is_last=is_last)
        if not snapshot.finished:  # a finished stage that is given more epochs goes on, even if it had stopped early
            self._model.stop_training = record.stop_training
            self.logs = values.decode(record.logs, snapshot.arrays) or {}

    @functools.cached_property
    def _architecture(self) -> str | None:
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            config = adapters.of(self._model).keras.saving.serialize_keras_object(self._model)
            return json.dumps({**config, "compile_config": None})
        return None
