"""Noticing the step at which a stage's weights turn NaN or infinite, and telling the user how to go back."""

import contextlib
import math
import time

from rerail.checkpoint.checkpointer import Checkpointer
from rerail.frameworks.interfaces import Logs
from rerail.loop.run import Run
from rerail.messages import Request
from rerail.rundir import outages, spoilt
from rerail.state.finite import Soundness

_SHARE_OF_TIME = 0.005


class WeightWatch:
    """Rank 0 looks at every weight whenever the loss ceases to be finite, and as often as 0.5% of the time allows."""

    def __init__(self, run: Run, soundness: Soundness, checkpointer: Checkpointer | None, since: int | None) -> None:
        """`since` is what the checkpoint that the stage resumes from has recorded."""
        self._run, self._soundness, self._checkpointer = run, soundness, checkpointer
        self.since = since
        """The first step after which they were found so, unless they have been mended."""
        self._next_look = 0.0
        self._loss_was_finite, self._told = True, False

    def note_step(self, logs: Logs) -> None:
        if not self._run.group.leads:
            return
        loss = logs.get("loss", 0.0)
        was_finite, self._loss_was_finite = self._loss_was_finite, not isinstance(loss, float) or math.isfinite(loss)
        if was_finite != self._loss_was_finite or time.monotonic() >= self._next_look:
            self.look()
        # A checkpoint from before may still be on its way, and would be the one to go back to.
        if self.since is not None and not (self._checkpointer and self._checkpointer.has_one_in_flight(self.since)):
            self.tell()

    def look(self) -> None:
        started = time.thread_time()
        sound = self._soundness.weights_are_sound()
        self._next_look = time.monotonic() + (time.thread_time() - started) / _SHARE_OF_TIME
        line = self._run.session.line
        if sound:
            self.since, self._told = None, False
            if line.progress.spoilt:
                line.report(spoilt=None)
        elif self.since is None:
            self.since = self._run.cursor.step
            line.orders.add(Request(action="checkpoint"))  # so that the run directory tells of it too

    def tell(self) -> None:
        if self.since is None or self._told or not self._run.group.leads:
            return
        session, directory, self._told = self._run.session, self._run.past.directory, True
        message = f"the weights are NaN or infinite from step {self.since} on"
        if directory:
            with contextlib.suppress(OSError), outages.briefly():
                where = spoilt.place(str(directory), session.settings.job)
                message = spoilt.advice(spoilt.finite_steps(directory), self.since, where)
        session.line.report(spoilt=message)
        session.announce("NotFinite", message)
