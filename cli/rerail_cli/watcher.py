"""Running a local job in front of the user: its output, its events and a live line of progress."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from rerail.protocol import TRACEBACK_FOLLOWS, Settings
from rerail.text import plain
from rerail_cli.output import err, out, print_lines, say
from rerail_controller.local import LocalJob
from rerail_controller.model import Event
from rerail_controller.spec import Controls
from rerail_controller.status import Status

_UNSAID = ("SessionStarted", "Paused", "Suspended", "Succeeded", "Failed")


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
        self.events: list[Event] = []
        self.interrupted = False

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def run(self, name: str, controls: Controls, settings: Settings) -> Status:
        """The first Ctrl-C checkpoints and stops. A second one stops at once."""

        async def main() -> Status:
            job = LocalJob(
                name,
                controls,
                settings,
                on_event=self._event,
                on_output=self._output,
                on_turn=self._turn,
                tick_seconds=0.05 if self._quiet else 0.4,
            )
            running = asyncio.create_task(job.run())

            def interrupt() -> None:
                if self.interrupted:
                    running.cancel()
                else:
                    self.interrupted = True
                    say("stopping at a checkpoint; Ctrl-C again stops at once")
                    job.suspend()

            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                asyncio.get_running_loop().add_signal_handler(number, interrupt)
            with contextlib.suppress(asyncio.CancelledError):
                await running
            return job.status

        with self:
            return asyncio.run(main())

    def _event(self, event: Event) -> None:
        self.events.append(event)
        if event.reason not in _UNSAID and not self._quiet:
            say(f"{'warning: ' if event.warning else ''}{event.message}", "yellow" if event.warning else "dim")

    def _output(self, rank: int | None, lines: list[str]) -> None:
        shown = []
        for line in [] if self._quiet else lines:
            # rerail's own lines come as events too, and a traceback comes once, not from every rank in every session.
            if line.startswith("rerail: "):
                (self._in_traceback.add if line == TRACEBACK_FOLLOWS else self._in_traceback.discard)(rank)
            elif rank not in self._in_traceback:
                shown.append(f"[rank {rank}] {line}" if rank else line)
        print_lines(shown, err if err.is_terminal and out.is_terminal else out)  # above the bar, not through it

    def _turn(self, job: LocalJob) -> None:
        self._also(job)
        status, lead = job.status, job.agents().get(0)
        cause = status.last_failure
        if cause and "\n" in cause.message and cause.message not in self._shown and not self._quiet:
            self._shown.add(cause.message)
            err.print(cause.message)
        detail = status.message or status.phase.lower()
        if lead and status.phase == "Running":
            progress = lead.progress
            metrics = "  ".join(f"{name} {value:.4g}" for name, value in list(progress.logs.items())[:3])
            detail = f"step {status.progress}  epoch {progress.epoch}/{progress.epochs}  {metrics}"
        self._bar.update(self._task, completed=status.step, total=status.total_steps, detail=plain(detail))
