"""Where this process stands: its rank, its peers and its settings. Asking loads no TensorFlow."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rerail.protocol import Assignment, Notice, Report, Settings
from rerail.rundir.stores import is_url
from rerail.trainer.channel import Channel


@dataclass
class Session:
    """Under plain `python` there is no assignment, and no settings until `fit` is given a directory."""

    assignment: Assignment | None = None
    settings: Settings | None = None
    channel: Channel = field(default_factory=Channel)
    _said: set[str] = field(default_factory=set)

    @property
    def rank(self) -> int:
        return self.assignment.rank if self.assignment else 0

    @property
    def workers(self) -> int:
        return len(self.assignment.peers) if self.assignment else 1

    def announce(self, reason: str, message: str, *, warning: bool = True) -> None:
        """Tells the user once, through rank 0."""
        if self.rank == 0 and message not in self._said:
            self._said.add(message)
            print(f"rerail: {'warning: ' if warning else ''}{message}", file=sys.stderr, flush=True)
            self.channel.send(Report(notice=Notice(reason=reason, message=message, warning=warning)))


current = Session()


def begin(assignment: Assignment, settings: Settings, channel: Channel) -> None:
    current.assignment, current.settings, current.channel = assignment, settings, channel
    cluster = {"cluster": {"worker": assignment.peers}, "task": {"type": "worker", "index": assignment.rank}}
    os.environ["TF_CONFIG"] = json.dumps(cluster)
    os.environ["RERAIL_SESSION"] = assignment.session


def rank() -> int:
    """This worker's place in the group, from 0."""
    return current.rank


def num_workers() -> int:
    """How many workers train together."""
    return current.workers


def directory() -> Path:
    """The folder for the script's own files: `files/` in the run directory, or the working directory without one."""
    if not current.settings:
        return Path.cwd()
    location = current.settings.directory
    files = Path(tempfile.gettempdir() if is_url(location) else location).absolute() / "files"
    files.mkdir(exist_ok=True)
    return files
