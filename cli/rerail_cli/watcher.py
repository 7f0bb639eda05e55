"""Running a local job in front of the user: its output, its events and a live line of progress."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from rerail.protocol import TRACEBACK_FOLLOWS, Settings
from rerail.text import plain
from rerail_cli.output import err, out, print_lines, say
from rerail_cli.repeats import Repeats
from rerail_controller.local import LocalJob
from rerail_controller.model import Event
from rerail_controller.spec import Controls
from rerail_controller.status import Status

_UNSAID = ("SessionStarted", "Paused", "Suspended", "Succeeded", "Failed")
_OWN, _WARNING = "rerail: ", "rerail: warning: "
_BAR_AFTER_PROMPT_SECONDS = 1.0
"""How long the bar stays hidden after a prompt, since the next prompt's text may come before it is announced."""


class Watcher:
    """Shows a local job's output, events and progress, and answers Ctrl-C."""

    def __init__(
        self, title: str, *, quiet: bool = False, on_turn: Callable[[LocalJob], None] = lambda _: None
    ) -> None:
        self._quiet, self._also = quiet, on_turn
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(24),
            TextColumn("{task.fields[detail]}", markup=False),
        )
        self._bar = Progress(
            *columns,
            TimeRemainingColumn(),
            console=err,
            refresh_per_second=3,
            transient=True,
            disable=not err.is_terminal,
        )
        self._task = self._bar.add_task(title, total=None, detail="starting")
        self._in_traceback: set[int | None] = set()
        self._shown: set[str] = set()
        self._console = err if err.is_terminal and out.is_terminal else out  # above the bar, not through it
        self._repeats = Repeats()
        self._session: str | None = None
        self._several = False
        self._prompted = -math.inf
        self.events: list[Event] = []
        self.interrupted = False

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._release(math.inf)
        self._hide_bar()

    def _hide_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def run(self, name: str, controls: Controls, settings: Settings, working_directory: Path | None = None) -> Status:
        """Runs the job. The first Ctrl-C checkpoints and stops it.
        A second stops it at once, as does one at a prompt."""
        self._several = controls.workers > 1

        async def main() -> Status:
            job = LocalJob(
                name,
                controls,
                settings,
                on_event=self._event,
                on_output=self._output,
                on_prompt=self._prompt,
                on_turn=self._turn,
                tick_seconds=0.05 if self._quiet else 0.4,
                working_directory=working_directory,
            )
            running = asyncio.create_task(job.run())

            def interrupt(number: int) -> None:
                if job.at_prompt:  # no step is made there, and so no checkpoint
                    self.interrupted = True
                    print_lines([""], self._console)
                    running.cancel()
                elif self.interrupted and number == signal.SIGINT:  # a closed terminal sends SIGHUP twice
                    running.cancel()
                elif not self.interrupted:
                    self.interrupted = True
                    say("stopping at a checkpoint; Ctrl-C again stops at once")
                    job.suspend()

            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    asyncio.get_running_loop().add_signal_handler(number, interrupt, number)
            with contextlib.suppress(asyncio.CancelledError):
                await running
            return job.status

        with self:
            return asyncio.run(main())

    def _event(self, event: Event) -> None:
        self.events.append(event)
        if event.reason in _UNSAID or self._quiet:
            return
        # Another rank may print the same warning, earlier or later.
        if not event.warning or self._repeats.add(0, [f"{_WARNING}{event.message}"], time.monotonic()):
            say(f"{'warning: ' if event.warning else ''}{event.message}", "yellow" if event.warning else "dim")

    def _output(self, rank: int | None, lines: list[str]) -> None:
        shown = []
        for line in [] if self._quiet else lines:
            # rerail's own lines come as events too, and a traceback comes once, not from every rank in every session.
            if line.startswith(_OWN):
                (self._in_traceback.add if line == TRACEBACK_FOLLOWS else self._in_traceback.discard)(rank)
                shown += [line] if rank and line.startswith(_WARNING) else []
            elif rank not in self._in_traceback:
                shown.append(line)
        if rank is not None and self._several:
            shown = self._repeats.add(rank, shown, time.monotonic())
        print_lines(shown, self._console)

    def _release(self, now: float) -> None:
        print_lines([f"[rank {rank}] {line}" for rank, line in self._repeats.due(now)], self._console)

    def _prompt(self, text: str) -> None:
        self._prompted = time.monotonic()
        self._hide_bar()
        print_lines([text], self._console, end="")

    def _turn(self, job: LocalJob) -> None:
        self._also(job)
        status, lead = job.status, job.agents().get(0)
        self._release(time.monotonic() if status.session == self._session and status.order else math.inf)
        if status.session != self._session:
            self._session = status.session
            self._repeats.keep(status.sessions[-1].survivors if status.sessions else ())
        if job.at_prompt:
            self._prompted = time.monotonic()
            self._hide_bar()
        elif time.monotonic() - self._prompted > _BAR_AFTER_PROMPT_SECONDS:
            self._bar.start()
        cause = status.last_failure
        if cause and "\n" in cause.message and cause.message not in self._shown and not self._quiet:
            self._shown.add(cause.message)
            err.print(cause.message)
        detail = status.message or status.phase.lower()
        if lead and status.phase == "Running" and not status.message:
            progress = lead.progress
            metrics = "  ".join(f"{name} {value:.4g}" for name, value in list(progress.logs.items())[:3])
            detail = f"step {status.progress}  epoch {progress.epoch}/{progress.epochs}  {metrics}"
        self._bar.update(self._task, completed=status.step, total=status.total_steps, detail=plain(detail))
