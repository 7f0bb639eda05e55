"""One trainer, as its agent sees it."""

import asyncio
import contextlib
import math
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rerail.agent import temporary
from rerail.agent.forking import Standby, StandbyLostError
from rerail.agent.logs import Log
from rerail.agent.pulse import FROZEN_SECONDS, Pulse
from rerail.protocol import Assignment, Commit, Exit, Launch, Notice, Progress, Report
from rerail.trainer.channel import kill_group

_MESSAGE_LIMIT = 8000
_NOTICE_LIMIT = 20
_HELD_LIMIT = 1 << 20
_FIRST_TO_GO = 1000


class Trainer:
    def __init__(self, launch: Launch, changed: Callable[[], None], log: Log) -> None:
        self.launch = launch
        self._changed = changed
        self.log = log
        self.pid: int | None = None
        self.progress = Progress()
        self.commit: Commit | None = None
        self.notices: list[Notice] = []
        self.exit: Exit | None = None
        self.waiting = False
        self.stacks = ""
        self.longest_silence = 0.0
        self.progressed = self.ended = time.monotonic()
        self._pulse = Pulse()
        self._oom_kills = _oom_kills()
        self._tail = b""
        self.ready = False
        self._held = bytearray() if launch.assignment.understudy else None
        """An understudy's output, which is shown only if it becomes the trainer."""
        self._finished: Exit | None = None
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._orders: asyncio.StreamWriter | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, standby: Standby) -> None:
        line, far_line = socket.socketpair()
        output, far_output = os.pipe()
        reports, self._orders = await asyncio.open_unix_connection(sock=line, limit=1 << 24)
        lines = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), os.fdopen(output, "rb")
        )
        self._tasks = [asyncio.create_task(self._read(reports)), asyncio.create_task(self._pass_on(lines))]
        self._tasks.append(asyncio.create_task(self._conclude(list(self._tasks))))
        try:
            self.pid = await standby.launch(self.launch, line=far_line.fileno(), output=far_output)
        except StandbyLostError:
            self.lose_standby(standby)
        finally:
            far_line.close()
            os.close(far_output)
        if self._held is not None:
            self._set_oom_score(_FIRST_TO_GO)

    def promote(self, assignment: Assignment) -> None:
        """Makes an understudy the trainer."""
        self.tell(assignment.model_dump_json())
        self.progressed = time.monotonic()
        self._pulse.beat()
        _show(self._held or b"")
        self._held = None
        self._oom_kills = _oom_kills()
        self._set_oom_score(None)
        if self.exit:
            self.log.end(self.exit)

    def _set_oom_score(self, score: int | None) -> None:
        """None for the agent's own."""
        with contextlib.suppress(OSError):
            text = Path("/proc/self/oom_score_adj").read_text() if score is None else str(score)
            if not self._status.done():
                Path(f"/proc/{self.pid}/oom_score_adj").write_text(text)

    def discount_oom_kill(self) -> None:
        """If there has been one, it was of another process."""
        self._oom_kills = min(self._oom_kills + 1, _oom_kills())

    def tell(self, order: str) -> None:
        if self._orders and not self.exit:
            self._orders.write(f"{order}\n".encode())

    def kill(self) -> None:
        if self.pid and not self._status.done():
            kill_group(self.pid)

    def stop(self) -> None:
        """Kills it for no fault of its own."""
        self.kill()
        self._end(Exit(kind="stopped"))
        self.note_status(-signal.SIGKILL)

    def lose_standby(self, standby: Standby) -> None:
        """Only the standby can learn how a trainer ends, so a trainer does not outlive it."""
        self.kill()
        if standby.frozen:
            self._end(Exit(kind="frozen", message="its standby gave no sign of life"))
        self.note_status(-signal.SIGKILL)

    def remove_temporary_files(self) -> None:
        temporary.remove(self.launch.temporary, finished=bool(self.exit and self.exit.kind == "finished"))

    def note_status(self, status: int) -> None:
        if not self._status.done():
            self._status.set_result(status)

    def check_pulse(self) -> None:
        """The script's own code may wait for anything, with the GIL held, so there only a stopped process counts."""
        idle_limit = math.inf if self.progress.activity == "script" else FROZEN_SECONDS
        if self.pid and not self.exit and self._pulse.frozen(self.pid, idle_limit=idle_limit):
            self._end(Exit(kind="frozen", message=f"no sign of life for {FROZEN_SECONDS:.0f} s\n{self.stacks}".strip()))
            self.kill()

    def _end(self, how: Exit) -> None:
        if not self.exit:
            self.exit = how.model_copy(update={"message": how.message[-_MESSAGE_LIMIT:]})
            self.ended = time.monotonic()
            if self._held is None:
                self.log.end(self.exit)
            self._changed()

    async def _read(self, reports: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            async for line in reports:
                if line.endswith(b"\n"):  # a kill can cut the last one short
                    self._take(Report.model_validate_json(line))

    def _take(self, report: Report) -> None:
        now = time.monotonic()
        self._pulse.beat()
        self.log.note(report)
        if report.waiting is not None:
            self.waiting, self.stacks = report.waiting, report.stacks or ""
        if new := report.progress:
            old, self.progress = self.progress, new
            if old.activity == "training" and old.steps_done:
                self.longest_silence = max(self.longest_silence, now - self.progressed)
            self.progressed = now
            if _milestones(old) != _milestones(new):
                self._changed()
        if report.ready:
            self.ready = True
            self._changed()
        if report.commit:
            previous, self.commit = self.commit, report.commit
            if not previous:  # the first clears the count of failures, so it cannot wait for the next poll
                self._changed()
        if report.notice and len(self.notices) < _NOTICE_LIMIT:
            self.notices.append(report.notice)
            self._changed()
        if report.exit and report.exit.kind == "finished":
            self._finished = report.exit  # not yet: its exit handlers run and its open files are flushed
        elif report.exit and not self._finished:
            self._end(report.exit)

    async def _pass_on(self, lines: asyncio.StreamReader) -> None:
        while chunk := await lines.read(1 << 16):
            self._tail = (self._tail + chunk)[-2000:]
            self.log.add(chunk)
            if self._held is None:
                _show(chunk)
            else:
                self._held = (self._held + chunk)[-_HELD_LIMIT:]

    async def _conclude(self, readers: list[asyncio.Task[None]]) -> None:
        status = await self._status
        await asyncio.wait(readers, timeout=1)  # its last words; a child that escaped may hold the pipes open
        if self._orders:
            self._orders.close()
        if status == 0 and self.progress.activity == "script":
            self._end(self._finished or Exit(kind="finished"))
        elif status >= 0:
            tail = self._tail.decode(errors="replace")
            self._end(Exit(kind="raised", code=status, message=f"{tail}\nexited with status {status}".strip()))
        elif status == -signal.SIGKILL and _oom_kills() > self._oom_kills:
            self._end(Exit(kind="oom", code=128 - status, message="ran out of memory"))
        else:
            self._end(Exit(kind="killed", code=128 - status, message=f"killed by {_signal_name(-status)}"))


def _show(output: bytes | bytearray) -> None:
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()


def _milestones(progress: Progress) -> tuple[object, ...]:
    return progress.steps_done > 0, progress.resumed_step, progress.calls, progress.checkpoint_error


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _oom_kills() -> int:
    """How many processes of this container the kernel has killed for memory, under cgroup v2 or v1."""
    for path in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"):
        with contextlib.suppress(OSError, KeyError, ValueError):
            return int(dict(line.split() for line in Path(path).read_text().splitlines())["oom_kill"])
    return 0
