"""One trainer, as its agent sees it."""

import asyncio
import contextlib
import math
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from rerail import messages
from rerail.agent import memory, temporary
from rerail.agent.logs import Log
from rerail.agent.pulse import FROZEN_SECONDS, Pulse
from rerail.agent.standby import Standby, StandbyLostError
from rerail.messages import (
    Announced,
    Begin,
    Committed,
    Ended,
    Heal,
    Healed,
    Heartbeat,
    Launch,
    Progressed,
    Prompt,
    Ready,
    Request,
    Stranded,
)
from rerail.processes import kill_group
from rerail.protocol import Assignment, Commit, Exit, Notice, Progress

_MESSAGE_LIMIT = 8000
_NOTICE_LIMIT = 20
_HELD_LIMIT = 1 << 20
_STOPPED_SECONDS_IF_HEALED = 2.5
"""How long a trainer may be stopped by a signal where a healing can replace it, and so lose no step."""
COUNTS = (
    *("steps_done", "step_seconds", "input_seconds", "exchange_seconds", "validation_seconds", "callback_seconds"),
    *("checkpoint_seconds", "checkpoint_failures"),
)
"""The fields of `Progress` that only grow."""


class Trainer:
    """Follows a trainer's messages and output, and concludes how it ended. An understudy is one too."""

    def __init__(self, launch: Launch, changed: Callable[[], None], log: Log) -> None:
        self.launch, self.log = launch, log
        self.assignment = launch.assignment
        """The trainer's current assignment. A survivor's is newer than the one in its launch."""
        self.pid: int | None = None
        self.ready: Ready | None = None
        self.progress = Progress()
        self.heartbeat = Heartbeat(waiting=False, stack="")
        self.commit: Commit | None = None
        self.notices: list[Notice] = []
        self.exit: Exit | None = None
        self.longest_silence = 0.0
        self.progressed = self.ended = time.monotonic()
        self._changed, self._pulse, self._oom = changed, Pulse(), memory.OomWatch()
        self._tail = b""
        self._stranded: Exit | None = None
        self._healing = False
        """Whether it is a survivor in a session that has not trained yet."""
        self._before = Progress()
        """Where the trainer's counts stood when its current session began to train."""
        self._prompts = 0
        self._held = bytearray() if launch.assignment.understudy else None
        """An understudy's output, which is shown only if it becomes the trainer."""
        self._finished: Exit | None = None
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._orders: asyncio.StreamWriter | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, standby: Standby) -> None:
        line, far_line = socket.socketpair()
        pipe, far_pipe = os.pipe()
        incoming, self._orders = await asyncio.open_unix_connection(sock=line, limit=1 << 24)
        output = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), os.fdopen(pipe, "rb")
        )
        self._tasks = [asyncio.create_task(self._read(incoming)), asyncio.create_task(self._pass_on(output))]
        self._tasks.append(asyncio.create_task(self._conclude(list(self._tasks))))
        try:
            self.pid = await standby.launch(self.launch, line=far_line.fileno(), output=far_pipe)
        except StandbyLostError:
            self.lose_standby(standby)
        finally:
            far_line.close()
            os.close(far_pipe)
        if self._held is not None:
            self._set_oom_score(memory.FIRST_TO_GO)

    def promote(self, assignment: Assignment, log: Log) -> None:
        """Makes an understudy the trainer. Only now is it known whose `log` its output belongs in."""
        self.assignment, self.log = assignment, log
        log.add(bytes(self._held or b""))
        self.tell(Begin(assignment=assignment))
        self.progressed = time.monotonic()
        self._pulse.beat()
        _show(self._held or b"")
        self._held = None
        self._oom = memory.OomWatch()
        self._set_oom_score(None)

    def survive(self, assignment: Assignment, log: Log) -> None:
        """Takes the trainer into a session that heals. Its output and journal go to that session's `log`."""
        self.log.end(self._stranded or Exit(kind="peer"))
        self.assignment, self.log, self.notices = assignment, log, []
        self._stranded, self._healing, self.progressed = None, True, time.monotonic()
        self.tell(Heal(assignment=assignment))
        if how := self.exit:
            self.exit = None
            self._end(how)

    @property
    def shown_exit(self) -> Exit | None:
        """The trainer's end as the controller is told it. One that waits for a healing shows as having lost a peer."""
        return self.exit or self._stranded

    @property
    def session_progress(self) -> Progress:
        """The trainer's progress, with counts for this session alone. Its own counts run on through its sessions."""
        now = self.progress
        before = now if self._healing else self._before
        changes = {name: getattr(now, name) - getattr(before, name) for name in COUNTS}
        changes |= {"resumed_step": None} if self._healing else {}
        return now.but(**changes | ({"no_healing": now.no_healing or "its trainer had ended"} if self.exit else {}))

    def tell(self, order: Begin | Heal | Request) -> None:
        if self._orders and not self.exit:
            self._orders.write(messages.encode(order))

    def kill(self) -> None:
        if self.pid and not self._status.done():
            kill_group(self.pid)

    def stop(self) -> None:
        """Kills the trainer for no fault of its own."""
        self.kill()
        self._end(Exit(kind="stopped"))
        self.note_status(-signal.SIGKILL)

    def discard(self, *, keep_scratch: bool = False) -> None:
        """Stops the trainer, and cleans up in the background. A kept scratch folder loses only its session's part."""
        self.stop()
        spent = Path(self.launch.scratch, self.launch.assignment.session if keep_scratch else "")
        asyncio.get_running_loop().run_in_executor(None, self.clean_up)
        asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, spent, True)

    def lose_standby(self, standby: Standby) -> None:
        """Kills the trainer because its standby has ended. Only a standby can learn how its trainers end."""
        self.kill()
        if standby.frozen:
            self._end(Exit(kind="frozen", message="its standby gave no sign of life"))
        self.note_status(-signal.SIGKILL)

    def end_if_frozen(self) -> None:
        """Kills a trainer that gives no sign of life. In the script's own code only a stopped process counts, since
        that code may wait for anything with the GIL held."""
        stop_limit = FROZEN_SECONDS if self.progress.no_healing else _STOPPED_SECONDS_IF_HEALED
        idle_limit = math.inf if self.progress.activity == "script" or self.at_prompt else FROZEN_SECONDS
        if self.pid and not self.exit and self._pulse.frozen(self.pid, idle_limit=idle_limit, stop_limit=stop_limit):
            limit = stop_limit if self._pulse.stopped else FROZEN_SECONDS
            message = f"no sign of life for {limit:g} s\n{self.heartbeat.stack}".strip()
            self._end(Exit(kind="frozen", message=message))
            self.kill()

    def note_status(self, status: int) -> None:
        if not self._status.done():
            self._status.set_result(status)

    def discount_oom_kill(self) -> None:
        """Another process has been killed. If that was for memory, this trainer's death must not be put down to it."""
        self._oom.note_other_kill()

    def revise_exit(self, how: Exit) -> None:
        """Replaces a finished trainer's exit, once it is known what became of its export."""
        self.exit = how

    def clean_up(self) -> None:
        """Stores an ended trainer's log, and removes its unfinished saves. This blocks on storage."""
        if self._held is None:
            self.log.flush()
        temporary.remove_unfinished_saves(self.launch.temporary)

    @property
    def reached_its_end(self) -> bool:
        return bool(self._finished) or (self._status.done() and self._status.result() == 0)

    @property
    def at_prompt(self) -> bool:
        return self._prompts > 0 and not self.exit

    @property
    def silent_seconds(self) -> float:
        return 0 if self.at_prompt else time.monotonic() - self.progressed

    def _set_oom_score(self, score: int | None) -> None:
        if self.pid and not self._status.done():
            memory.set_oom_score(self.pid, score)

    def _end(self, how: Exit) -> None:
        """Records how the trainer ended, unless a cause is recorded already."""
        if not self.exit:
            if self._healing and self.assignment.waits_because and how.kind in ("peer", "paused", "finished"):
                how = Exit(kind="unhealed", message=self.progress.no_healing or "its trainer had ended")
            self.exit = how.but(message=how.message[-_MESSAGE_LIMIT:])
            self.ended = time.monotonic()
            if self._held is None:
                self.log.end(self.exit)
            self._changed()

    async def _read(self, incoming: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            async for line in incoming:
                if line.endswith(b"\n"):  # a kill can cut the last one short
                    self._pulse.beat()
                    self._take(messages.decode(line))

    def _take(self, message: messages.Local) -> None:
        match message:
            case Heartbeat():
                self.heartbeat = message
                self._oom.note_alive()
            case Progressed(progress=progress):
                self._note_progress(progress)
            case Prompt():
                self._prompts += 1 if message.open else -1
                self.progressed = time.monotonic()
                self._changed()
            case Committed(commit=commit):
                self.log.note_commit(commit)
                previous, self.commit = self.commit, commit
                if not previous:  # the first clears the count of failures, so it cannot wait for the next poll
                    self._changed()
            case Announced(notice=notice) if len(self.notices) < _NOTICE_LIMIT:
                self.notices.append(notice)
                self._changed()
            case Stranded() if message.session == self.assignment.session and not self.exit:
                self._stranded, self.ended = Exit(kind="peer", message=message.message), time.monotonic()
                self._changed()
            case Healed() if message.session == self.assignment.session and self._healing:
                self._healing, self._before = False, self.progress
                self.log.note_progress(self.session_progress)
                self._changed()
            case Ready():
                self.ready = self.ready or message
                self._changed()
            case Ended(exit=how) if how.kind == "finished":
                self._finished = how  # it counts once the process has run its exit handlers and flushed its files
            case Ended(exit=how) if not self._finished:
                self._end(how)

    def _note_progress(self, new: Progress) -> None:
        old, self.progress, now = self.session_progress, new, time.monotonic()
        self.log.note_progress(new := self.session_progress)
        if old.activity == "training" and old.steps_done:
            self.longest_silence = max(self.longest_silence, now - self.progressed)
        self.progressed = now
        if _milestones(old) != _milestones(new):
            self._changed()

    async def _pass_on(self, output: asyncio.StreamReader) -> None:
        while chunk := await output.read(1 << 16):
            self._tail = (self._tail + chunk)[-2000:]
            self.log.add(chunk)
            if self._held is None:
                _show(chunk)
            else:
                self._held += chunk
                del self._held[:-_HELD_LIMIT]

    async def _conclude(self, readers: list[asyncio.Task[None]]) -> None:
        status = await self._status
        await asyncio.wait(readers, timeout=1)  # for its last output, but a child that escaped may hold the pipes open
        if self._orders:
            self._orders.close()
        if status == 0 and self.progress.activity == "script":
            self._end(self._finished or Exit(kind="finished"))
        elif status >= 0:
            tail = self._tail.decode(errors="replace")
            self._end(Exit(kind="raised", code=status, message=f"{tail}\nexited with status {status}".strip()))
        elif self._oom.explains(status):
            self._end(Exit(kind="oom", code=128 - status, message=memory.ran_out()))
        else:
            self._end(Exit(kind="killed", code=128 - status, message=f"killed by {_signal_name(-status)}"))


def _show(output: bytes | bytearray) -> None:
    """Writes to stdout, and drops what cannot be written. In Python's buffer that would fail again at the exit."""
    rest = bytes(output)
    with contextlib.suppress(OSError):
        while rest and sys.stdout:
            rest = rest[os.write(sys.stdout.fileno(), rest) :]


def _milestones(progress: Progress) -> tuple[object, ...]:
    """The parts of the progress whose change the controller must hear of at once."""
    return (
        progress.steps_done > 0,
        progress.resumed_step,
        progress.calls,
        progress.checkpoint_error,
        progress.no_healing,
        progress.no_standing_in,
        progress.most_slices,
    )


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
