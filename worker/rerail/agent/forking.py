"""The agent's handle on the standby process."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable

from rerail.agent import requirements
from rerail.agent.pulse import FROZEN_SECONDS, Pulse, has_ended
from rerail.protocol import LAUNCH_HEADER, SETTINGS_VARIABLE, TOKEN_VARIABLE, Launch, Settings

_IDLE_IMPORT_SECONDS = 300.0
"""An import may wait long for an image that is loaded lazily, or for a network file system."""
_DEFAULTS = {
    "KERAS_BACKEND": "tensorflow",
    "PYTHONUNBUFFERED": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",  # or every lost peer fills the log with aborted collectives
    "OPENBLAS_NUM_THREADS": "1",  # a process with threads cannot be forked
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # transparent huge pages spare a new trainer most of its page faults
    # A peer that starts 0.2 s late would cost a whole second of back-off, and a proxy would capture the all-reduce.
    "TF_GRPC_DEFAULT_OPTIONS": "grpc.initial_reconnect_backoff_ms=20,grpc.enable_http_proxy=0",
}


class StandbyLostError(Exception):
    pass


class Standby:
    def __init__(self, settings: Settings, on_end: Callable[[int, int], None]) -> None:
        self._settings = settings
        self._on_end = on_end
        self._started: asyncio.Queue[int | None] = asyncio.Queue()
        self._line, self._far_end = socket.socketpair()
        self._pulse = Pulse()
        self._ready = self._launching = False
        self._trainers: set[int] = set()
        self.frozen = False

    async def run(self, on_ready: Callable[[], None]) -> int:
        """Returns the standby's exit status."""
        environment = {
            k: v for k, v in (_DEFAULTS | os.environ).items() if k not in (TOKEN_VARIABLE, SETTINGS_VARIABLE)
        }
        if packages := requirements.folder():
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), environment.get("PYTHONPATH")]))
        with self._far_end:
            # -P keeps the working directory off the path until the script is known.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "rerail.trainer.standby"),
                *(str(self._far_end.fileno()), "warm" if self._settings.standby else "cold"),
                pass_fds=[self._far_end.fileno()],
                stdin=asyncio.subprocess.DEVNULL,
                env=environment,
            )
        reader, writer = await asyncio.open_unix_connection(sock=self._line.dup())
        watching = asyncio.create_task(self._kill_if_frozen(process))
        try:
            async for line in reader:
                self._pulse.beat()
                word, *numbers = line.decode().split()
                if word == "ready":
                    self._ready = True
                    on_ready()
                elif word == "started":
                    self._launching = False
                    self._trainers.add(int(numbers[0]))
                    self._started.put_nowait(int(numbers[0]))
                else:
                    await asyncio.sleep(0)  # `launch` must return a process id before its end is told
                    self._trainers.discard(int(numbers[0]))
                    self._on_end(int(numbers[0]), int(numbers[1]))
        except ConnectionError:
            pass
        except asyncio.CancelledError:
            process.kill()
            raise
        finally:
            watching.cancel()
            self._started.put_nowait(None)
            writer.close()
            self._line.close()
            await process.wait()
        return process.returncode or 0

    async def _kill_if_frozen(self, process: asyncio.subprocess.Process) -> None:
        """Only while it owes an answer: a trainer that runs does not need it, and would die with it."""
        while not self.frozen:
            await asyncio.sleep(0.5)
            if not self._ready:
                self.frozen = self._pulse.frozen(process.pid, idle_limit=_IDLE_IMPORT_SECONDS)
            elif self._launching or any(map(has_ended, self._trainers)):
                # At once if it is stopped, or the trainer's peers would be blamed before its death is known.
                self.frozen = self._pulse.frozen(process.pid, idle_limit=FROZEN_SECONDS, stop_limit=0)
            else:
                self._pulse.beat()
        with contextlib.suppress(ProcessLookupError):
            process.kill()

    async def launch(self, launch: Launch, *, line: int, output: int) -> int:
        self._launching = True
        body = launch.model_dump_json().encode()
        try:
            socket.send_fds(self._line, [LAUNCH_HEADER.pack(len(body))], [line, output])
            await asyncio.get_running_loop().sock_sendall(self._line, body)
        except OSError:
            raise StandbyLostError from None
        if (pid := await self._started.get()) is None:
            raise StandbyLostError
        return pid
