"""What this process knows of the run: its group, its directory, and how far the script has come."""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from rerail.errors import RerailError
from rerail.private import variables
from rerail.protocol import Settings, session_number
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName, session_id
from rerail.session import identity as sessions
from rerail.training import joining
from rerail.training.group import Group
from rerail.training.stored import StoredCheckpoint


class Run:
    def __init__(self, session: sessions.Session) -> None:
        self.session = session
        self.channel = session.line
        self.group = Group(session)
        self.directory: RunDirectory | None = None
        self.identity = session.assignment.session if session.assignment else ""
        self.run_id = uuid.uuid4().hex
        self.stage = self.step = 0
        self.finals: list[CheckpointName] = []
        """The last checkpoint of each stage that the script has passed."""
        self.tracked: dict[str, Any] = {}
        self.model_files: set[str] = set()
        self.last_model: Any = None
        self.exported = False
        self.abandoned = False
        """Whether the script has left a `batches` loop before its end."""
        self._saved: dict[int, StoredCheckpoint] = {}
        self._code: str | None = None
        self._lock = contextlib.ExitStack()

    @property
    def settings(self) -> Settings:
        return self.session.settings

    @property
    def seed(self) -> int:
        """The script's own, if it has set one."""
        own = variables.script_seed()
        return self.settings.seed if own is None else own

    def use_directory(self, location: str) -> None:
        """For `fit(directory=...)` under plain `python`, where this process is its own controller."""
        directory = RunDirectory.at(location)
        if self.session.settings.directory:
            if str(directory) != str(RunDirectory.at(self.settings.directory)):
                self.session.announce(
                    "DirectoryIgnored", f"the run directory is {self.settings.directory}, not fit's {location}"
                )
            return
        if self.stage:
            raise RerailError("give `directory` to the script's first rerail.fit: it holds every stage")
        directory.prepare()
        self._lock.enter_context(directory.exclusively())
        self.identity = session_id(directory.newest_number() + 1, uuid.uuid4().hex)
        self.session.begin_alone(self.identity, str(directory))

    def join(self) -> None:
        if self.directory or not self.session.settings.directory:
            return
        self.session.wait_until_begun()
        self.directory = RunDirectory.at(self.settings.directory)
        record, stages = joining.join(self.session, self.identity, self._code or "", self.directory, self.group)
        self.run_id = record.run_id
        self._saved = {stored.manifest.stage: stored for stored in stages}
        start = stages[-1].name.step if stages else 0
        if self._saved and not self.session.assignment:
            self.session.announce("Resumed", f"resuming {self.directory} from step {start}", warning=False)
        self.channel.report(resumed_step=start, step=start)

    def saved_stage(self) -> tuple[StoredCheckpoint, bool] | None:
        """The current stage's checkpoint, and whether it is the run's latest."""
        self.join()
        if self.abandoned:
            raise RerailError("a stage cannot follow a rerail.batches loop that was left early: let the loop end")
        if self.stage not in self._saved:
            return None
        return self._saved[self.stage], self.stage == max(self._saved)

    @property
    def repeating(self) -> bool:
        """Whether an earlier session got past this place in the script, or into the stage that follows it."""
        return any(stage >= self.stage for stage in self._saved)

    @contextlib.contextmanager
    def call(self, *, ahead: bool = False) -> Iterator[None]:
        """Around each call that needs every rank. The count shows a rank that has left the others waiting.

        With `ahead`, an understudy goes on into the call, until that asks for its checkpoint.
        """
        before = self.channel.progress.activity
        self.channel.report(calls=self.channel.progress.calls + 1, activity="restoring")
        try:
            if self._code is None and self.group.rank == 0:
                self._code = joining.code_hash()
            if not (ahead and self.session.is_understudy):
                self.join()
            yield
        finally:
            self.channel.report(activity=before)


@functools.cache
def current() -> Run:
    return Run(sessions.current())


def run_id() -> str:
    """An id that stays the same in every session of the run, as an experiment tracker needs."""
    run = current()
    if run.directory or not run.session.settings.directory:
        return run.run_id
    head, _ = RunDirectory.at(run.settings.directory).head(before=session_number(run.identity))
    return joining.run_id_after(head, run.session)


def strategy() -> Any:
    """The group's `MultiWorkerMirroredStrategy`, for a hand-written loop. One worker gets the default strategy."""
    return current().group.strategy


def track(name: str, thing: Any) -> Any:
    """Adds `thing` to the checkpoints of the stages that follow, and returns it.

    It is a variable, a Keras layer, optimizer or metric, a `tf.Module`, a `tf.random.Generator`, or an object whose
    `get_state()` gives numbers, text, arrays, lists and dicts for its `set_state(state)`. Each rank keeps its own.
    """
    variable = isinstance(thing, (tf.Variable, keras.Variable, tf.random.Generator)) or hasattr(thing, "variables")
    if not variable and not (hasattr(thing, "get_state") and hasattr(thing, "set_state")):
        raise RerailError(
            f"cannot track {name!r}, a {type(thing).__name__}: give it `get_state` and `set_state` methods"
        )
    current().tracked[name] = thing
    return thing


@contextlib.contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the block before the others do, so that a download is made once and found by the rest."""
    run = current()
    run.channel.report(calls=run.channel.progress.calls + 1)
    if run.group.rank > 0:
        run.group.barrier()
        run.session.folders.pull_files()
    yield
    if run.group.rank == 0:
        run.session.push_files()
        run.group.barrier()
