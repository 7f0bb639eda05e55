"""Running the user's script as Python would, and saying how it ended."""

import contextlib
import importlib.util
import os
import runpy
import socket
import sys
import traceback
import types
from pathlib import Path

from rerail.errors import RerailError
from rerail.protocol import TRACEBACK_FOLLOWS, Exit, Launch, Report, Settings
from rerail.trainer import session
from rerail.trainer.channel import Channel

_PACKAGE = str(Path(__file__).parent.parent)


def run(launch: Launch, line: socket.socket) -> None:
    """Returns, for the interpreter to shut down as usual, only if the script succeeded."""
    channel = Channel(line)
    session.begin(launch, channel)
    try:
        from rerail.training import exporting, setup

        setup.configure(launch)
        try:
            execute(launch.settings)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        export = exporting.finish()
        session.current.push_files()
        channel.send(Report(exit=Exit(kind="finished", export=export)))
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else 1
        if not isinstance(request.code, int):
            print(request.code, file=sys.stderr)
        channel.end(Exit(kind="raised", code=code, message=f"the script called sys.exit({request.code!r})"))
    except RerailError as error:
        channel.end(Exit(kind="refused", code=1, message=str(error)))
    except BaseException as error:
        text = _traceback(error)
        print(f"{TRACEBACK_FOLLOWS}\n{text}\nrerail: session {launch.assignment.session} ends here", file=sys.stderr)
        channel.end(Exit(kind="raised", code=1, message=text))


def execute(settings: Settings) -> None:
    home = settings.module_path or os.getcwd()
    path = os.path.abspath(settings.script) if settings.script else None
    if path and not os.path.isfile(path):
        raise RerailError(f"script {settings.script} does not exist (looked in {home})")
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)) if path else home)
    sys.argv = [settings.script or "-m", *settings.args]
    if settings.work_in_files:
        os.chdir(session.directory())
        if settings.module_path:
            _link_data_files(Path(settings.module_path))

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


def _traceback(error: BaseException) -> str:
    """Without the frames that only launched the script."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<frozen")):
        frames = frames.tb_next
    if isinstance(error, SyntaxError) and frames and not frames.tb_next:
        frames = None
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
