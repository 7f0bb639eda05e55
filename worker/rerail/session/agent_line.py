"""The trainer's line to its agent."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

from rerail import messages
from rerail.messages import Begin, Ended, Heal, Heartbeat, Progressed, Request
from rerail.protocol import Activity, Exit, Progress
from rerail.rundir import outages
from rerail.session.orders import Orders

_HEARTBEAT_SECONDS = 1.0
_STACK_AFTER_SECONDS = 3.0


class AgentLine:
    """Sends progress and heartbeats, and receives orders. Without a socket, as under plain `python`, it is silent."""

    def __init__(self, connection: socket.socket | None = None) -> None:
        self.orders = Orders()
        self.progress = Progress()
        """The trainer's progress, as last reported."""
        self.catching_up = False
        """Whether this is a healing's newcomer. A pause then waits until the group can take a checkpoint."""
        self._connection = connection
        self._sending = threading.Lock()
        self._progressed = time.monotonic()
        self._waiting = self._pauses_held = False
        if connection:
            os.register_at_fork(after_in_child=self._disconnect)
            threading.Thread(target=self._listen, args=(connection,), name="rerail-orders", daemon=True).start()
            threading.Thread(target=self._beat, name="rerail-heartbeat", daemon=True).start()

    def send(self, message: messages.Local) -> None:
        if self._connection:
            with self._sending:
                self._connection.sendall(messages.encode(message))

    def report(self, **changes: object) -> None:
        """Changes fields of `progress`, and sends it."""
        self.progress = self.progress.but(**changes)
        self._progressed = time.monotonic()
        self.send(Progressed(progress=self.progress))

    @contextlib.contextmanager
    def busy_with(self, activity: Activity) -> Iterator[None]:
        """Reports the activity, and afterwards the one before."""
        before = self.progress.activity
        self.report(activity=activity)
        try:
            yield
        finally:
            self.report(activity=before)

    @contextlib.contextmanager
    def waiting_for_peers(self) -> Iterator[None]:
        """Lets the controller tell a rank that hangs from those that wait for it."""
        before, self._waiting = self._waiting, True
        try:
            yield
        finally:
            self._waiting = before

    def hold_pauses(self, held: bool) -> None:
        """With `held`, a pause is left to the loop, which first takes a checkpoint.
        Otherwise it takes effect at once."""
        self._pauses_held = held

    def end(self, how: Exit) -> NoReturn:
        """Reports the end and waits for the agent's kill.

        The script is not unwound, and the process stays: its peers may still be reading its last message.
        """
        sys.stdout.flush()
        sys.stderr.flush()
        self.send(Ended(exit=how))
        while True:
            time.sleep(3600)

    def _disconnect(self) -> None:
        """Closes the line in a child that the script forks,
        which must neither speak for the trainer nor hold it open."""
        if self._connection:
            os.close(self._connection.detach())
        self._connection = None

    def _listen(self, connection: socket.socket) -> None:
        try:
            for order in map(messages.decode, connection.makefile("rb")):
                if isinstance(order, (Begin, Heal, Request)):
                    self.orders.add(order)
                self._pause_unless_held()
        finally:
            os.killpg(0, signal.SIGKILL)  # the agent is gone, and nobody else would end this process or its children

    def _pause_unless_held(self) -> None:
        if (self.orders.pause or self.orders.resize) and not (self._pauses_held or self.catching_up):
            self.send(Ended(exit=Exit(kind="paused")))

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            self._pause_unless_held()
            silent = time.monotonic() - self._progressed > _STACK_AFTER_SECONDS and self.progress.activity != "script"
            stack = _main_stack() if silent else ""
            self.send(Heartbeat(waiting=self._waiting, stack=stack, storage=outages.waiting_for()))


def _main_stack() -> str:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return "".join(traceback.format_stack(frame, limit=12))
