"""The variable `TF_CONFIG`, from which a script and the programs that it starts learn their rank."""

import json
import os
from collections.abc import Callable

from rerail.protocol import Assignment

_UNKNOWN = b"unknown, since rerail runs this script ahead of its session"
"""What a program that the script starts finds. It cannot wait, so it must not read a guess."""


def write(assignment: Assignment) -> None:
    task = {"type": "worker", "index": assignment.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": assignment.peers}, "task": task})


def withhold(wait: Callable[[], object]) -> None:
    """Until `reveal`, reading the variable in this process first calls `wait`."""
    environment = type(os.environ)
    usual = environment.__getitem__

    def read(self: "os._Environ[str]", name: str) -> str:
        if name == "TF_CONFIG" and _is_withheld():
            wait()
        return usual(self, name)

    os.environb[b"TF_CONFIG"] = _UNKNOWN
    environment.__getitem__ = read  # type: ignore[method-assign]


def reveal(assignment: Assignment) -> None:
    if _is_withheld():
        write(assignment)


def _is_withheld() -> bool:
    """It no longer is once the script has set its own."""
    return os.environb.get(b"TF_CONFIG") == _UNKNOWN
