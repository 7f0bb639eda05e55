"""The trainer's line to its agent."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import Future
from typing import NoReturn

from rerail.protocol import Assignment, Exit, Progress, Report

_HEARTBEAT_SECONDS = 1.0
_STACKS_AFTER_SECONDS = 3.0


class Channel:
    """Without a socket, as under plain `python`, reports go nowhere."""

    def __init__(self, line: socket.socket | None = None) -> None:
        self._line = line
        self._sending = threading.Lock()
        self._progressed = time.monotonic()
        self.progress = Progress()
        self.checkpoint_wanted = False
        self.pause_wanted = False
        self.resize_wanted = False
        self.unsaved_work = False
        """While this is false, a pause needs no checkpoint and takes effect at once."""
        self.waiting = False
        """Whether the main thread is inside an operation that needs the other ranks."""
        self.cue: Future[Assignment] = Future()
        """What makes an understudy the trainer."""
        if line:
            os.register_at_fork(after_in_child=self._disconnect)
            threading.Thread(target=self._listen, args=(line,), name="rerail-orders", daemon=True).start()
            threading.Thread(target=self._beat, name="rerail-heartbeat", daemon=True).start()

    def _disconnect(self) -> None:
        """A child that the script forks does not speak for the trainer, nor keep its line open."""
        if self._line:
            os.close(self._line.detach())
        self._line = None

    def send(self, report: Report) -> None:
        if self._line:
            with self._sending:
                # A script's text can hold bytes that are not UTF-8, which pydantic refuses to write as JSON.
                text = json.dumps(report.model_dump(exclude_none=True), ensure_ascii=False)
                self._line.sendall(text.encode(errors="replace") + b"\n")

    def update(self, **changes: object) -> None:
        self.progress = self.progress.model_copy(update=changes)
        self._progressed = time.monotonic()
        self.send(Report(progress=self.progress))

    def end(self, how: Exit) -> NoReturn:
        """Reports the end and waits for the agent's kill.

        The script is not unwound, and the process stays: its peers may still be reading its last message.
        """
        sys.stdout.flush()
        sys.stderr.flush()
        self.send(Report(exit=how))
        while True:
            time.sleep(3600)

    def _listen(self, line: socket.socket) -> None:
        try:
            for order in line.makefile("r"):
                if order.startswith("{"):
                    self.cue.set_result(Assignment.model_validate_json(order))
                if order.strip() == "checkpoint":
                    self.checkpoint_wanted = True
                self.pause_wanted |= order.strip() == "pause"
                self.resize_wanted |= order.strip() == "resize"
                self._pause_if_idle()
        finally:
            os.killpg(0, signal.SIGKILL)  # the agent is gone, and nobody else would end this process or its children

    def _pause_if_idle(self) -> None:
        if (self.pause_wanted or self.resize_wanted) and not self.unsaved_work:
            self.send(Report(exit=Exit(kind="paused")))

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            self._pause_if_idle()
            silent = time.monotonic() - self._progressed > _STACKS_AFTER_SECONDS and self.progress.activity != "script"
            self.send(Report(waiting=self.waiting, stacks=_main_stack() if silent else ""))


def kill_group(pid: int) -> None:
    """A trainer, and whatever it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _main_stack() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return "".join(traceback.format_stack(frame, limit=12))
