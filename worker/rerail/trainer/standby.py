"""The standby: a process that has imported TensorFlow, has run no op, and forks a trainer for each session.

It takes a launch from the agent, with the trainer's line and output as file descriptors, and answers with the
trainer's process id and later with its exit status.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys

from rerail import messages
from rerail.messages import LAUNCH_HEADER, Forked, Launch, Ready, Reaped
from rerail.processes import kill_group
from rerail.trainer.import_noise import without_import_noise

_MODULES = (
    "numpy.random",
    "rerail.trainer.script",
    "rerail.trainer.setup",
    "rerail.trainer.terminal",
    "rerail.loop.fit",
    "rerail.loop.batches",
    "rerail.trainer.rank",
)


def main() -> None:
    agent = socket.socket(fileno=int(sys.argv[1]))
    if sys.argv[2] == "warm":
        warm_up()
    agent.sendall(messages.encode(Ready()))
    launch, line = _serve(agent)

    from rerail.trainer import script, terminal

    terminal.connect(launch.settings.console)
    script.run(launch, line)


def warm_up() -> None:
    gc.disable()
    with without_import_noise():
        for module in ("tensorflow", "keras"):
            importlib.import_module(module)
        # If a private name is gone, the trainer meets the same error, and can report it.
        with contextlib.suppress(ImportError, AttributeError):
            for module in _MODULES:
                importlib.import_module(module)

            from rerail.trainer import kernels

            kernels.register()
    gc.freeze()  # or each trainer's first collection would touch, and so copy, every page
    gc.enable()


def _serve(agent: socket.socket) -> tuple[Launch, socket.socket]:
    """Forks a trainer for each launch that the agent sends. It returns only in such a trainer."""
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake.fileno())
    trainers: set[int] = set()
    with contextlib.suppress(ConnectionError):
        while True:
            readable, _, _ = select.select([agent, woken], [], [])
            if woken in readable:
                woken.recv(4096)
                _reap(agent, trainers)
            if agent not in readable:
                continue
            header, descriptors, _, _ = socket.recv_fds(agent, LAUNCH_HEADER.size, 2)
            if not header:
                break
            launch = Launch.from_json(agent.recv(LAUNCH_HEADER.unpack(header)[0], socket.MSG_WAITALL))
            line, output = descriptors
            if (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for inherited in (agent, woken, wake):
                    inherited.close()
                os.dup2(output, 1)
                os.dup2(output, 2)
                os.close(output)
                os.set_inheritable(line, False)
                return launch, socket.socket(fileno=line)
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)  # from both sides, so that the group exists before anyone signals it
            trainers.add(pid)
            os.close(line)
            os.close(output)
            agent.sendall(messages.encode(Forked(pid=pid)))
    for pid in trainers:
        kill_group(pid)
    os._exit(0)


def _reap(agent: socket.socket, trainers: set[int]) -> None:
    for pid in list(trainers):
        reaped, status = os.waitpid(pid, os.WNOHANG)
        if reaped:
            trainers.remove(pid)
            kill_group(pid)  # whatever the script left running
            agent.sendall(messages.encode(Reaped(pid=pid, status=os.waitstatus_to_exitcode(status))))


if __name__ == "__main__":
    main()
