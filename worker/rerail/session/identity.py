"""Who this process is: its session, its rank, its peers and its settings."""

import functools
import os
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from rerail.errors import RerailError
from rerail.messages import Announced, Launch, Ready
from rerail.protocol import Assignment, Exit, Notice, Settings
from rerail.rundir import outages
from rerail.rundir.records import SessionRecord
from rerail.session import call_site, meaning, tf_config
from rerail.session.agent_line import AgentLine
from rerail.session.cursor import Cursor
from rerail.session.folders import Folders
from rerail.session.seeds import Seeding
from rerail.text import plain


class Session:
    """This process's part in a session. Under plain `python` it has no assignment, and is the only worker."""

    def __init__(self, launch: Launch | None = None, line: AgentLine | None = None) -> None:
        self.assignment: Assignment | None = launch.assignment if launch else None
        self.settings = launch.settings if launch else Settings(directory="")
        """The run's settings. Their `directory` is empty until there is a run directory."""
        self.id = launch.assignment.session if launch else ""
        self.secret = launch.secret if launch else ""
        self.run_id = (launch and launch.assignment.run_id) or uuid.uuid4().hex
        """The run's id. A first session takes the controller's,
        which holds even if it dies before it writes anything."""
        self.seeding = Seeding.of(self.settings.seed, None, self.run_id)
        self.line = line or AgentLine()
        self.line.catching_up = bool(
            launch and (launch.assignment.survivors or (self.is_understudy and self.workers > 1))
        )
        self.folders = Folders(Path(launch.scratch), self.id) if launch else Folders()
        self.slices = self.settings.slices
        self.cursor = Cursor()
        self._head: SessionRecord | None = None
        self._announced: set[str] = set()
        self._deferred: list[Callable[[], None]] = []

    @property
    def rank(self) -> int:
        """This worker's rank. In an understudy that has none yet, reading it blocks until its session begins."""
        if not self.has_rank and self.workers > 1:
            return self.real_assignment().rank
        return self.assignment.rank if self.assignment else 0

    @property
    def workers(self) -> int:
        return len(self.assignment.peers) if self.assignment else 1

    @property
    def is_understudy(self) -> bool:
        """Whether this process was started ahead of its session, and has not called `wait_until_begun` yet."""
        return bool(self.assignment and self.assignment.understudy)

    @property
    def has_rank(self) -> bool:
        """Whether this process knows its rank. Only an understudy that was started for any rank does not."""
        return not self.assignment or not self.assignment.understudy or self.assignment.ranked

    @property
    def is_newcomer(self) -> bool:
        """Whether this process was started in a healing, and has not come to where the survivors stand."""
        return self.line.catching_up

    def follow(self, head: SessionRecord | None) -> None:
        """Takes over the run's id and seed from the session before, if there is one."""
        self._head, self.run_id = head, head.run_id if head else self.run_id
        self.seeding = Seeding.of(self.settings.seed, head, self.run_id)
        self.slices = self.settings.slices or (head.slices if head else None)
        os.environ["RERAIL_RUN_ID"] = self.run_id
        if self.slices and self.slices < self.workers:
            raise RerailError(
                f"the run has {self.slices} slices, too few for {self.workers} workers: give it more slices"
            )

    @functools.cached_property
    def takes_over(self) -> bool:
        """Whether `model.fit` means `rerail.fit`. A run keeps its first choice, which decides how stages are counted.
        A new run follows the option, or else the script as it is at its first call."""
        asked, head = self.settings.take_over, self._head
        if not self.assignment:
            return False
        if head is None or head.code is None:  # the record of a fresh start has no code
            return not meaning.script_trains_by_rerail() if asked is None else asked
        if asked not in (None, head.take_over):
            was = "taken over" if head.take_over else "local to each worker"
            mend = "start again with `rerail run --fresh` to change that"
            self.announce_or_give_up("Edited", f"model.fit stays {was}, as when this run began: {mend}")
        return head.take_over

    def move_to(self, assignment: Assignment) -> None:
        """Makes a survivor or an understudy a member of a new session."""
        self.assignment = assignment
        self.id = os.environ["RERAIL_SESSION"] = assignment.session

    def note_healed(self) -> None:
        self.line.catching_up = False

    def begin_alone(self, session: str, directory: str) -> None:
        """Gives a process under plain `python` a run directory."""
        self.id, self.settings = session, Settings(directory=directory)
        outages.be_patient()

    def real_assignment(self) -> Assignment:
        """Waits until an understudy is given its assignment, and returns that. Any thread may ask, in a trace too."""
        if not self.line.orders.is_assigned:
            self.line.send(Ready(waits_at=call_site.line_of_script()))
        assignment = self.line.orders.wait_for_assignment()
        tf_config.reveal(assignment)
        return assignment

    def wait_until_begun(self) -> None:
        """An understudy stops here, before anything that would disturb the running session or depend on its end."""
        if self.is_understudy:
            self.line.send(Ready())
            self.move_to(assignment := self.line.orders.wait_for_assignment())
            tf_config.reveal(assignment)
            self.folders.pull_files(outdated=True)
            for action in self._deferred:
                action()

    def wait_for_rank(self) -> None:
        if not self.has_rank:
            self.wait_until_begun()

    def when_ranked(self, action: Callable[[], None]) -> None:
        """Runs the action now, or in an understudy without a rank once it has one."""
        if self.has_rank:
            action()
        else:
            self._deferred.append(action)

    def give_up(self, reason: str) -> NoReturn:
        """Ends this process and any healing, in favour of a restart from a checkpoint."""
        self.line.end(Exit(kind="unhealed", message=reason))

    def announce_or_give_up(self, reason: str, message: str) -> None:
        """Warns of a change from the session before. Survivors have not changed, so a newcomer gives up instead, and
        the restart that follows gives the warning."""
        if self.is_newcomer:
            self.give_up(message)
        self.announce(reason, message)

    def announce(self, reason: str, message: str, *, warning: bool = True) -> None:
        """Tells the user once, through rank 0."""
        if not self.has_rank:
            self.when_ranked(lambda: self.announce(reason, message, warning=warning))
        elif self.rank == 0 and message not in self._announced:
            self._announced.add(message)
            notice = Notice(reason=reason, message=plain(message), warning=warning)
            text = f"{'warning: ' if warning else ''}{notice.message}"
            print(*(f"rerail: {line}" for line in text.splitlines()), sep="\n", file=sys.stderr, flush=True)
            self.line.send(Announced(notice=notice))


_current = Session()


def current() -> Session:
    return _current


def begin(launch: Launch, line: AgentLine) -> Session:
    global _current
    _current, assignment = Session(launch, line), launch.assignment
    outages.be_patient()
    tf_config.write(assignment)
    os.environ["RERAIL_SESSION"] = assignment.session
    return _current


def num_workers() -> int:
    """How many workers train together."""
    return _current.workers


def directory() -> Path:
    """The folder for the script's own files: `files/` in the run directory, or the working directory without one."""
    location = _current.settings.directory
    return _current.folders.script_files(location) if location else Path.cwd()
