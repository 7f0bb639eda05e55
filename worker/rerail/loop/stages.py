"""The stages that the script has come through in this process."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rerail.errors import RerailError
from rerail.frameworks.interfaces import Model
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import Call, Manifest
from rerail.session import call_site
from rerail.session.cursor import Cursor


class _Attempt(NamedTuple):
    """A `fit` that has raised."""

    call: object
    stage: int
    model: Model
    """Held, so that no other takes its id."""


class Stages:
    """It alone moves the cursor from one stage to another."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.ends: list[CheckpointName] = []
        """The last checkpoint of each stage that the script has finished."""
        self.calls: dict[int, Call] = {}
        """By stage."""
        self.shifted = False
        """Whether the script has skipped or loaded something that it did not when its stages were first made."""
        self.is_retry = False
        """Whether the `fit` under way is made again after an exception."""
        self._first_step = 0
        self._begun: int | None = None
        self._failed: _Attempt | None = None
        self._left_a_loop = False

    @contextlib.contextmanager
    def attempt(self, model: Model) -> Iterator[None]:
        """Around a `fit`. One that raised, and that a loop makes again with the same model, stays the same stage.

        The failure may not come again in the next session, whose first attempt must then find the checkpoint.
        """
        call = id(model), call_site.stack()
        self.is_retry = False
        if self._failed and self._failed.call == call:
            self.is_retry, self._cursor.stage = True, self._failed.stage
        self._failed, self._begun = None, None
        try:
            yield
        except BaseException:
            self._failed = None if self._begun is None else _Attempt(call, self._begun, model)
            raise
        finally:
            self.is_retry = False

    def move_to(self, stage: int) -> None:
        self._cursor.stage = stage

    def move_within(self, step: int, epoch: int) -> None:
        self._cursor.step, self._cursor.epoch = step, epoch

    def note_calls(self, calls: Mapping[int, Call], *, shifted: bool) -> None:
        self.calls |= calls
        self.shifted |= shifted

    def pass_by(self, passed: Sequence[Manifest], next_step: int | None) -> None:
        """For stages that the script has not called again. `next_step` is the first of the stage after, if known."""
        self.ends += [manifest.name for manifest in passed if manifest.finished]
        self._cursor.step = next_step or max([self._cursor.step, *(manifest.step for manifest in passed)])

    def begin(self) -> int:
        """Returns the step at which this stage was first attempted."""
        self._begun = self._cursor.stage
        self._first_step = self._first_step if self.is_retry else self._cursor.step
        if self._left_a_loop:
            raise RerailError("a stage cannot follow a rerail.batches loop that was left early: let the loop end")
        return self._first_step

    def note_end(self, checkpoint: CheckpointName) -> None:
        self.ends.append(checkpoint)

    def note_loop_left(self) -> None:
        self._left_a_loop = True

    def leave(self) -> None:
        self._cursor.stage += 1
