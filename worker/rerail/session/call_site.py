"""Whose code a frame runs, and where in the script a call is made.

A call is told from others in the narrowest way that survives what may come before it is made again:

- `stack` names it within one process, by its frames' lines.
- `innermost` names a dealing by the text of one line. So `epochs` can be raised in a statement that also makes a
  folder's name from the clock.
- `current` names a stage by all the statements that lead to it, and by the rounds of their loops.
"""

import functools
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
import zlib
from collections.abc import Container
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Literal, NamedTuple

from rerail.session import statements

Author = Literal["script", "python", "library", "keeper", "rerail", "patch"]
"""script: the main module's package, and any code that is not installed.
keeper: a library that keeps a cache or a store of its own, which several processes may use at once.
patch: rerail's code that stands in for a function of Python's or a library's, and so acts for its caller."""
RERAIL: tuple[Author, ...] = "rerail", "patch"

_KEEPERS = {
    *("datasets", "filelock", "huggingface_hub", "kagglehub", "mlflow"),
    *("tensorboard", "tensorflow_datasets", "tensorflow_hub", "wandb"),
}
_PYTHON = sysconfig.get_paths()["stdlib"], "<frozen "
_OWN_FOLDER = str(Path(__file__).parent.parent) + os.sep


class Site(NamedTuple):
    """The innermost line of the script's that has led to a call."""

    name: str
    """It is the same in every process, and survives an edit of the script's other lines."""
    through_library: bool
    is_the_scripts: bool
    """Whether there is such a line, and not only rerail's call of a library's hook."""


class Chain(NamedTuple):
    """All that has led to a call."""

    statements: tuple[int, ...]
    """A checksum of each statement on the way that is in the script's folder."""
    rounds: list[list[object]]
    """For each loop around it, the values that tell its rounds apart. None may be known."""


def author(frame: FrameType) -> Author:
    return _author(frame.f_code.co_filename, str(frame.f_globals.get("__name__")), sys.modules.get("__main__"))


def author_of(thing: type | FunctionType | ModuleType) -> Author:
    module = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
    return _author(getattr(sys.modules.get(module), "__file__", None) or "", module, sys.modules.get("__main__"))


def author_of_file(file: str) -> Author:
    return _author(file, "", sys.modules.get("__main__"))


@functools.cache
def _author(file: str, module: str, main: ModuleType | None) -> Author:
    """`main` is part of the cache's key, since `python -m` imports a package before it runs a module of it."""
    package = module.partition(".")[0]
    main_package = (getattr(main, "__package__", None) or "__main__").partition(".")[0]
    if package == "rerail" or file.startswith(_OWN_FOLDER):
        return "patch" if module.startswith("rerail.outside.") else "rerail"
    if package in ("__main__", main_package) or file == getattr(main, "__file__", None):
        return "script"
    if "-packages" in file:
        return "keeper" if package in _KEEPERS else "library"
    if file.startswith(_PYTHON) or (not file and package in sys.stdlib_module_names):
        return "python"
    return "library" if file.startswith("<") else "script"


def is_in_scripts_folder(file: str) -> bool:
    """Only such code counts for what a run stores of its script: the statements, and the hash."""
    return "-packages" not in file and _lies_in_scripts_folder(os.path.realpath(file))


def _lies_in_scripts_folder(path: str) -> bool:
    if "-packages" in path or not (main := main_file()):  # thousands of installed modules are asked about
        return False
    return path.startswith(os.path.dirname(os.path.realpath(main)) + os.sep) and os.path.isfile(path)


def main_file() -> str | None:
    """None where there is no script, as in a notebook."""
    return getattr(sys.modules["__main__"], "__file__", None)


def script_files() -> list[str]:
    """The script's file, and the imported modules that lie in its folder or are links into it, as a ConfigMap's are."""
    modules = [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    main = main_file()
    files = {vars(module).get("__file__") for module in modules} | {main, main and os.path.realpath(main)}
    named = {file for file in files if isinstance(file, str)}
    inside = set(filter(_lies_in_scripts_folder, named))
    linked = {os.path.realpath(file) for file in named - inside if author_of_file(file) == "script"}
    return sorted(inside.union(filter(_lies_in_scripts_folder, linked)))


def statements_of_script() -> set[int]:
    return {checksum for file in script_files() for checksum in statements.checksums(file).values()}


def caller(frame: FrameType, *, past: Container[Author]) -> FrameType:
    """The first frame, from this one outwards, whose author is none of these."""
    while frame.f_back and author(frame) in past:
        frame = frame.f_back
    return frame


def stack() -> list[tuple[CodeType, int]]:
    return [(frame.f_code, frame.f_lineno) for frame in _frames()]


def innermost(kind: str, *, keepers_too: bool = False) -> Site | None:
    """None for a keeper's own call, and for that of a library that is being imported."""
    frame: FrameType | None = sys._getframe(1)
    function, through_library = "", False
    while frame and (who := author(frame)) not in ("script", "rerail"):
        if who != "patch":
            if (who == "keeper" and not keepers_too) or frame.f_code.co_name == "<module>":
                return None
            function, through_library = function or frame.f_code.co_name, through_library or who != "python"
        frame = frame.f_back
    line = _line(frame.f_code, frame.f_lineno) if frame and who == "script" else ""
    return Site(f"{kind} {line} {function}", through_library, bool(line))


@functools.cache
def _line(code: CodeType, number: int) -> str:
    text = code.co_qualname + linecache.getline(code.co_filename, number).strip()
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def current() -> Chain:
    """It is empty where there is no script."""
    frames = _frames_of_script()
    rounds: list[list[object]] = []
    for frame in frames:
        rounds += statements.rounds(frame)
        # A search, such as KerasTuner's or Optuna's, takes its rounds from a record of its own.
        trial = frame.f_locals.get("trial")
        rounds += [[number] for name in ("trial_id", "number") if (number := getattr(trial, name, None)) is not None]
    own = (statements.checksum_at(frame) for frame in frames if is_in_scripts_folder(frame.f_code.co_filename))
    return Chain(tuple(checksum for checksum in own if checksum is not None), rounds)


def line_of_script() -> str:
    """Names the innermost line in the script's folder that has led here."""
    own = [frame for frame in _frames_of_script() if is_in_scripts_folder(frame.f_code.co_filename)]
    return f"line {own[-1].f_lineno} of {Path(own[-1].f_code.co_filename).name}" if own else "a library's line"


def _frames() -> list[FrameType]:
    """From the outermost in, without rerail's own."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe()) if author(frame) not in RERAIL][::-1]


def _frames_of_script() -> list[FrameType]:
    """From the script's top level in."""
    return list(itertools.dropwhile(lambda frame: frame.f_code.co_filename != main_file(), _frames()))
