"""Telling the agent how training goes."""

import time
from dataclasses import dataclass

from rerail.checkpoint.checkpointer import Checkpointer
from rerail.frameworks.interfaces import Logs
from rerail.session.agent_line import AgentLine
from rerail.session.cursor import Cursor
from rerail.step.logs import scalars

_REPORT_SECONDS = 0.1
_SMOOTHING = 0.1
_WAIT_MEMORY_SECONDS = 10.0
_WAIT_STEP_SECONDS = 1.0


@dataclass(frozen=True)
class StepTime:
    """What one step took on this rank."""

    seconds: float
    cpu_seconds: float
    input_seconds: float
    """The wait for its batch, before it."""
    exchange_seconds: float = 0
    """The part of `seconds` that went on sending to the other ranks, and on waiting for them."""


def follow_wait(share: float, *, waited: float, seconds: float) -> float:
    """The share of time spent waiting for other ranks, after one more step of `seconds`.

    It follows the clock, and a long step counts as a short one, so that only a lasting wait moves it far.
    """
    weight = min(seconds, _WAIT_STEP_SECONDS) / _WAIT_MEMORY_SECONDS
    return share + weight * (waited / seconds - share) if seconds else share


class ProgressReporter:
    """Adds one stage's figures to those of the stages before it, and reports them ten times a second at most."""

    def __init__(self, line: AgentLine, cursor: Cursor, checkpointer: Checkpointer | None) -> None:
        self._line, self._cursor, self._checkpointer = line, cursor, checkpointer
        self._before = line.progress
        self._steps, self._step_seconds, self._input_seconds = 0, 0.0, 0.0
        self._exchange_seconds = self.validation_seconds = self.callback_seconds = 0.0
        self._sent, self._last_step = 0.0, time.monotonic()
        self._usual_rows = self._usual_interval = self._usual_step_seconds = 0.0
        self._wait_share = self._before.peer_wait_share
        self._logs: Logs = {}

    def excess_seconds(self, seconds: float, steps: int) -> float:
        """By how much some steps were slower than usual."""
        return max(0.0, seconds - (steps * self._usual_step_seconds or seconds))

    def note_step(self, rows: int, took: StepTime, logs: Logs, steps: int = 1) -> None:
        """Or several, with the rows and the time of all."""
        now = time.monotonic()
        interval, self._last_step = now - self._last_step, now
        self._steps += steps
        self._step_seconds += took.seconds
        self._input_seconds += took.input_seconds
        self._exchange_seconds += min(took.exchange_seconds, took.seconds)
        weight = 1.0 if self._steps <= 2 else _SMOOTHING  # the first step pays for optimizing the graph
        self._usual_rows += weight * (rows - self._usual_rows)
        self._usual_interval += weight * (interval - self._usual_interval)
        self._usual_step_seconds += weight * (took.seconds / steps - self._usual_step_seconds)
        waited = max(0.0, took.seconds - took.cpu_seconds)
        self._wait_share = follow_wait(self._wait_share, waited=waited, seconds=interval)
        self._logs.update(logs)
        if now - self._sent >= _REPORT_SECONDS or self._line.progress.activity != "training":
            self.send(activity="training")

    def note_logs(self, logs: Logs) -> None:
        self._logs.update(logs)

    def send_if_due(self) -> None:
        """Shows that validation is moving."""
        if time.monotonic() - self._sent >= _REPORT_SECONDS:
            self.send()

    def send(self, **changes: object) -> None:
        """`changes` are more fields of `Progress`."""
        self._sent, before = time.monotonic(), self._before
        if checkpointer := self._checkpointer:
            changes |= {
                "checkpoint_seconds": before.checkpoint_seconds + checkpointer.blocked_seconds,
                "checkpoint_failures": before.checkpoint_failures + checkpointer.failures,
                "checkpoint_error": checkpointer.error,
            }
        self._line.report(
            step=self._cursor.step,
            steps_done=before.steps_done + self._steps,
            step_seconds=before.step_seconds + self._step_seconds,
            input_seconds=before.input_seconds + self._input_seconds,
            exchange_seconds=before.exchange_seconds + self._exchange_seconds,
            validation_seconds=before.validation_seconds + self.validation_seconds,
            callback_seconds=before.callback_seconds + self.callback_seconds,
            samples_per_second=self._usual_rows / self._usual_interval if self._usual_interval else 0.0,
            peer_wait_share=self._wait_share,
            logs=scalars(self._logs),
            **changes,
        )
