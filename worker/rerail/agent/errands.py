"""`python -m rerail.agent.errands`: what the command line runs in a pod, where a job's run directory can be seen."""

import contextlib
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from rerail.errors import RerailError
from rerail.rundir import listing, removal, sending, stores
from rerail.rundir.directory import RunDirectory

_IN_USE = Path("/tmp/.rerail-in-use")
"""Each errand touches this file for as long as it runs."""
_IDLE_SECONDS = 20


def _linger() -> None:
    """A helper pod's command. It ends by itself if the command line that made the pod was killed."""
    _IN_USE.touch()
    while time.time() - _IN_USE.stat().st_mtime < _IDLE_SECONDS:
        time.sleep(1)


def _attend() -> None:
    """Ends this process when its stdin closes, since a container runtime lets it run on once the connection is cut."""
    while not select.select([0], [], [], 2)[0]:
        with contextlib.suppress(OSError):
            _IN_USE.touch()
    os._exit(1)


def _send_logs(location: str, rank: str, *, follow: bool) -> None:
    sending.send_logs(stores.open_store(location), None if rank == "all" else int(rank), follow=follow)


_ERRANDS: dict[str, Callable[..., None]] = {
    "answer": print,
    "checkpoints": lambda location: print(json.dumps(listing.checkpoints(RunDirectory.at(location)))),
    "follow": lambda location, rank: _send_logs(location, rank, follow=True),
    "logs": lambda location, rank: _send_logs(location, rank, follow=False),
    "names": lambda location: print(json.dumps(stores.open_store(location).list(""))),
    "remove": lambda location: removal.remove(RunDirectory.at(location)),
    "rollback": lambda location, step: RunDirectory.at(location).roll_back(int(step)),
    "tar": lambda location, *folders: sending.send_tar(stores.open_store(location), list(folders)),
}


def main(errand: str, *arguments: str) -> None:
    if errand == "linger":
        return _linger()
    threading.Thread(target=_attend, daemon=True).start()
    try:
        return _ERRANDS[errand](*arguments)
    except (OSError, RerailError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
