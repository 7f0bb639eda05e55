"""Running the user's script as Python would, and saying how it ended."""

import contextlib
import functools
import importlib.util
import os
import posix
import runpy
import socket
import sys
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from rerail.errors import RerailError, importing_frameworks
from rerail.messages import Ended, Launch
from rerail.protocol import TRACEBACK_FOLLOWS, Exit, Settings
from rerail.session import identity
from rerail.session.agent_line import AgentLine
from rerail.text import plain
from rerail.trainer import tracebacks

_LAST_MESSAGE_SECONDS = 0.3


def run(launch: Launch, line: socket.socket) -> None:
    """Runs the script. It returns, for the interpreter to shut down as usual, only if the script has succeeded."""
    identity.begin(launch, AgentLine(line))
    pid, started_in = os.getpid(), os.getcwd()

    def run_script() -> None:
        with importing_frameworks():
            from rerail.loop import run as runs
            from rerail.trainer import setup

            setup.configure(launch)
        os._exit = functools.partial(_finish_and_exit, pid)
        course = runs.current().course
        try:
            with course.followed():
                execute(launch.settings, started_in)
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                if os.getpid() == pid:
                    course.end(error)
                raise
        if os.getpid() == pid:
            _finish()

    _report_errors(pid, run_script)


def _finish() -> None:
    from rerail.loop import run as runs

    run, session = runs.current(), identity.current()
    run.course.end(None)
    with run.course.unseen():
        if not run.past.directory:
            other = " or model.fit" if session.takes_over else ", and its model.fit is not taken over (see --take-over)"
            session.announce(
                "NothingTrained", f"the script never called rerail.fit{other}, so nothing was checkpointed"
            )
        folder = run.exporter.after_script()
        run.course.push_files()
    run.course.follow_exit_handlers()
    session.line.send(Ended(exit=Exit(kind="finished", export=folder)))


def _finish_and_exit(pid: int, status: int) -> NoReturn:
    """`os._exit`, with which scripts get past threads that will not end. It must not cost them their export."""
    if status == 0 and os.getpid() == pid and identity.current().line.progress.activity == "script":
        _report_errors(pid, _finish)
        exit_at_once()
    posix._exit(status)


def exit_at_once() -> NoReturn:
    """Exits with status 0, and without unwinding the script."""
    time.sleep(_LAST_MESSAGE_SECONDS)  # the other ranks may still be reading this one's part of the last collective
    posix._exit(0)


def _report_errors(pid: int, action: Callable[[], None]) -> None:
    """Tells the agent of an exception in the trainer. In a child that the script has forked, Python deals with it."""
    try:
        action()
    except BaseException as error:
        if os.getpid() != pid:
            raise
        identity.current().line.end(_exit_for(error))


def _exit_for(error: BaseException) -> Exit:
    from rerail.exchange.peer_loss import peer_loss_behind

    if identity.current().workers > 1 and (lost := peer_loss_behind(error)):
        return Exit(kind="peer", message=str(lost))
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
        code = error.code if isinstance(error.code, int) else 1
        return Exit(kind="raised", code=code, message=f"the script called sys.exit({error.code!r})")
    assignment = identity.current().assignment
    if isinstance(error, RerailError) and assignment and (assignment.survivors or assignment.understudy):
        # A restart may get past this error, since its trainers start in the usual way.
        return Exit(kind="unhealed", message=plain(str(error)))
    if isinstance(error, RerailError):
        return Exit(kind="refused", code=1, message=plain(str(error)))
    text = tracebacks.describe(error)
    print(f"{TRACEBACK_FOLLOWS}\n{text}\nrerail: session {identity.current().id} ends here", file=sys.stderr)
    return Exit(kind="raised", code=1, message=text)


def enter_folder(settings: Settings) -> None:
    """Changes to the folder that the script is to run in."""
    if settings.work_in_files:
        os.chdir(identity.directory())
        if settings.module_path:
            _link_data_files(Path(settings.module_path))


def execute(settings: Settings, started_in: str) -> None:
    """`started_in` is the folder that a relative path of the script refers to."""
    home = settings.module_path or started_in
    path = os.path.normpath(os.path.join(started_in, settings.script)) if settings.script else None
    if path and not os.path.isfile(path):
        raise RerailError(f"script {settings.script} does not exist (looked in {home})")
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)) if path else home)
    sys.argv = [settings.script or "-m", *settings.args]
    if path:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
        return
    module = settings.module or ""
    try:
        missing = importlib.util.find_spec(module) is None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        missing = True
    if missing:
        raise RerailError(f"there is no module named {module} (looked in {home} and the installed packages)")
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _link_data_files(code: Path) -> None:
    """A script that opens a file beside it by a relative path finds it in a pod's working directory too."""
    for file in (*code.glob("[!.]*"), *code.glob("[!.]*/**/*")):
        if file.is_file() and file.suffix != ".py":
            with contextlib.suppress(OSError):  # it is there already, or this storage has no links
                (link := file.relative_to(code)).parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)
