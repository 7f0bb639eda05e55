"""Telling the agent how training goes."""

import time
from typing import Any

from rerail.training.checkpointer import Checkpointer
from rerail.training.run import Run

_REPORT_SECONDS = 0.1
_SMOOTHING = 0.1
_WAIT_MEMORY_SECONDS = 10.0
_WAIT_STEP_SECONDS = 1.0


def follow_wait(share: float, *, waited: float, seconds: float) -> float:
    """The share of time spent waiting for other ranks, after one more step of `seconds`.

    It follows the clock, and a long step counts as a short one, so that only a lasting wait moves it far.
    """
    weight = min(seconds, _WAIT_STEP_SECONDS) / _WAIT_MEMORY_SECONDS
    return share + weight * (waited / seconds - share) if seconds else share


class Reporter:
    def __init__(self, run: Run, checkpointer: Checkpointer | None) -> None:
        self._run, self._checkpointer = run, checkpointer
        self._base = run.channel.progress
        self._steps, self._step_seconds, self._input_seconds = 0, 0.0, 0.0
        self._sent = 0.0
        self._last = time.monotonic()
        self._rows = self._gap = 0.0
        self._wait_share = self._base.peer_wait_share
        self._logs: dict[str, Any] = {}
        self.usual_step_seconds = 0.0

    def note_step(
        self, *, rows: int, step_seconds: float, cpu_seconds: float, input_seconds: float, logs: dict[str, Any]
    ) -> None:
        now = time.monotonic()
        self._steps += 1
        self._step_seconds += step_seconds
        self._input_seconds += input_seconds
        weight = 1.0 if self._steps <= 2 else _SMOOTHING  # the first step pays for optimizing the graph
        self._rows += weight * (rows - self._rows)
        self._gap += weight * (now - self._last - self._gap)
        self.usual_step_seconds += weight * (step_seconds - self.usual_step_seconds)
        waited = max(0.0, step_seconds - cpu_seconds)
        self._wait_share = follow_wait(self._wait_share, waited=waited, seconds=now - self._last)
        self._last = now
        self._logs.update(logs)
        if now - self._sent >= _REPORT_SECONDS or self._run.channel.progress.activity != "training":
            self.send(activity="training")

    def note_logs(self, logs: dict[str, Any]) -> None:
        self._logs.update(logs)

    def pulse(self) -> None:
        """Shows that validation is moving."""
        if time.monotonic() - self._sent >= _REPORT_SECONDS:
            self.send()

    def send(self, **changes: object) -> None:
        self._sent = time.monotonic()
        if saver := self._checkpointer:
            changes |= {
                "checkpoint_seconds": self._base.checkpoint_seconds + saver.blocked_seconds,
                "checkpoint_failures": self._base.checkpoint_failures + saver.failures,
                "checkpoint_error": saver.error,
            }
        self._run.channel.report(
            step=self._run.step,
            steps_done=self._base.steps_done + self._steps,
            step_seconds=self._base.step_seconds + self._step_seconds,
            input_seconds=self._base.input_seconds + self._input_seconds,
            samples_per_second=self._rows / self._gap if self._gap else 0.0,
            peer_wait_share=self._wait_share,
            logs=scalars(self._logs),
            **changes,
        )


def scalars(logs: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in logs.items() if isinstance(value, (int, float))}
