"""Where this process stands: its rank, its peers and its settings. Asking loads no TensorFlow."""

import atexit
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rerail.protocol import Assignment, Launch, Notice, Report, Settings
from rerail.rundir import stores
from rerail.rundir.mirroring import Mirror
from rerail.text import plain
from rerail.trainer.channel import Channel


@dataclass
class Session:
    """Under plain `python` there is no assignment, and no settings until `fit` is given a directory."""

    assignment: Assignment | None = None
    settings: Settings | None = None
    channel: Channel = field(default_factory=Channel)
    home: Path | None = None
    """The agent's scratch folder."""
    _mirror: Mirror | None = None
    _said: set[str] = field(default_factory=set)
    _put_off: list[Callable[[], None]] = field(default_factory=list)

    @property
    def rank(self) -> int:
        return self.assignment.rank if self.assignment else 0

    @property
    def workers(self) -> int:
        return len(self.assignment.peers) if self.assignment else 1

    @property
    def ahead(self) -> bool:
        """Whether this is an understudy, beside which the last session's trainer still runs."""
        return bool(self.assignment and self.assignment.understudy)

    def await_cue(self) -> None:
        """Comes before all that would disturb a running session, or that depends on how it ends."""
        if self.ahead:
            self.channel.send(Report(ready=True))
            self.assignment = self.channel.cue.result()
            if self._mirror:
                self._mirror.pull(outdated=True)
            for action in self._put_off:
                action()

    def on_cue(self, action: Callable[[], None]) -> None:
        """At once, except in an understudy."""
        if self.ahead:
            self._put_off.append(action)
        else:
            action()

    def scratch_folder(self) -> Path | None:
        """Where temporary files do not outlive a killed trainer. None without an agent."""
        if not (self.home and self.assignment):
            return None
        (folder := self.home / self.assignment.session).mkdir(exist_ok=True)
        return folder

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="rerail-", dir=self.scratch_folder()) as folder:
            yield Path(folder)

    def mirror(self) -> Mirror | None:
        """The copy of an object store's `files/`, made when it is first asked for."""
        if not self._mirror and self.settings and stores.is_url(self.settings.directory):
            if not self.home:
                self.home = Path(tempfile.mkdtemp(prefix="rerail-"))
                atexit.register(shutil.rmtree, self.home, ignore_errors=True)
            mirror = Mirror(stores.open_store(self.settings.directory), self.home)
            mirror.pull()
            self._mirror = mirror
        return self._mirror

    def push_files(self) -> None:
        if self._mirror and not self.ahead:
            self._mirror.push()

    def pull_files(self) -> None:
        if self._mirror:
            self._mirror.pull()

    def announce(self, reason: str, message: str, *, warning: bool = True) -> None:
        """Tells the user once, through rank 0."""
        if self.rank == 0 and message not in self._said:
            self._said.add(message)
            message = plain(message)
            print(f"rerail: {'warning: ' if warning else ''}{message}", file=sys.stderr, flush=True)
            self.channel.send(Report(notice=Notice(reason=reason, message=message, warning=warning)))


current = Session()


def begin(launch: Launch, channel: Channel) -> None:
    assignment = current.assignment = launch.assignment
    current.settings, current.home, current.channel = launch.settings, Path(launch.scratch), channel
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
    if mirror := current.mirror():
        return mirror.folder
    files = Path(current.settings.directory).absolute() / "files"
    files.mkdir(exist_ok=True)
    return files
