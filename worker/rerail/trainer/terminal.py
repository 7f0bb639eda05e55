"""A script that talks to a person: `input()` and the debugger.

The only worker of a `rerail run` shares that command's stdin. Any other has nobody to talk to.
"""

import contextlib
import functools
import io
import os
import pdb
import select
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from rerail.messages import Prompt
from rerail.protocol import Console, Exit
from rerail.session import identity

_POLL_SECONDS = 0.1
_SKIPPED = "a breakpoint is skipped: the debugger needs `rerail run --workers 1`"
_QUIT = "the debugger was quit, or its input ended; the same command goes on from the last checkpoint"


def connect(console: Console | None) -> None:
    if console:
        reader = io.BufferedReader(_Input(console.pid))
        sys.stdin = io.TextIOWrapper(reader, encoding=sys.stdin.encoding, errors=sys.stdin.errors)
        _attend_debugger()
    else:
        _skip_breakpoints()


@contextlib.contextmanager
def _at_prompt() -> Iterator[None]:
    session = identity.current()
    session.wait_for_rank()  # an understudy would take what is typed for the trainer
    session.line.send(Prompt(open=True))
    try:
        yield
    finally:
        session.line.send(Prompt(open=False))


class _Input(io.RawIOBase):
    """The command's stdin.

    The agent is in a session of its own, so the terminal does no job control for a trainer, and sends it no SIGTTIN.
    This does it instead: after Ctrl-Z, or in the background, what is typed belongs to the shell.
    """

    name = "<stdin>"

    def __init__(self, command: int) -> None:
        self._command = command

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def isatty(self) -> bool:
        return os.isatty(0)

    def readinto(self, buffer: Any) -> int:
        with _at_prompt():
            while not (select.select([0], [], []) and self._may_read()):
                time.sleep(_POLL_SECONDS)
            return os.readv(0, [buffer])

    def _may_read(self) -> bool:
        if not self.isatty():
            return True
        _, _, group, _, _, foreground, *_ = Path(f"/proc/{self._command}/stat").read_text().rpartition(")")[2].split()
        return foreground in (group, "-1")


def _attend_debugger() -> None:
    """Tells the agent of the debugger's prompts, and ends the run when it is quit. As an exception, which Keras could
    wrap, that would count as a crash."""
    interaction = pdb.Pdb.interaction

    def attended(debugger: pdb.Pdb, *positional: Any, **named: Any) -> None:
        with _at_prompt():
            interaction(debugger, *positional, **named)
        if debugger.quitting and os.getpid() == trainer:
            identity.current().line.end(Exit(kind="refused", code=1, message=_QUIT))

    trainer = os.getpid()
    pdb.Pdb.interaction = attended  # type: ignore[method-assign, assignment]


def _skip_breakpoints() -> None:
    """Skips breakpoints, except those of a debugger that has input of its own, such as a socket."""
    set_trace = pdb.Pdb.set_trace

    def skipping(debugger: pdb.Pdb, frame: FrameType | None = None, **named: Any) -> None:
        if debugger.stdin is sys.__stdin__:
            _warn_once()
        else:
            set_trace(debugger, frame or sys._getframe(1), **named)

    pdb.Pdb.set_trace = skipping  # type: ignore[method-assign, assignment]


@functools.cache
def _warn_once() -> None:
    session = identity.current()
    if session.rank:  # only rank 0 can announce, and it may never reach this breakpoint
        print(f"rerail: warning: {_SKIPPED}", file=sys.stderr, flush=True)
    session.announce("BreakpointSkipped", _SKIPPED)
