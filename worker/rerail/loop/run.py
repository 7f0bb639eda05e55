"""What this process knows of the run: its group, its directory, and how far the script has come."""

import contextlib
import functools
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, TypeVar

import tensorflow as tf

from rerail.aliases import Model
from rerail.checkpoint import join
from rerail.checkpoint.checkpointer import Checkpointer
from rerail.checkpoint.reader import SavedStage
from rerail.checkpoint.stored import StoredCheckpoint
from rerail.errors import RerailError
from rerail.exchange.group import Group
from rerail.exchange.peer_loss import PeerLost
from rerail.healing.backup import Backup, HeldStage
from rerail.healing.healer import Healer
from rerail.healing.rankless_group import RanklessGroup
from rerail.loop.cursor import Cursor
from rerail.private import adapters, variables
from rerail.protocol import Exit, session_number
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName, session_id
from rerail.rundir.records import Call, Manifest
from rerail.session import call_site, identity
from rerail.session.code_hash import code_hash
from rerail.session.identity import Session
from rerail.state.finite import Soundness

T = TypeVar("T")


class _Attempt(NamedTuple):
    """A `fit` that has raised."""

    call: object
    stage: int
    model: Model
    """Held, so that no other takes its id."""


class Run:
    """What outlasts a stage."""

    def __init__(self, session: Session) -> None:
        self.session, self.cursor = session, Cursor()
        self.group = _group_of(session)
        self.directory: RunDirectory | None = None
        """Set once the ranks have joined."""
        self.run_id = session.run_id
        self.recovers = False
        """Whether only a fault lies between the checkpoint and this session, and no edit or new start."""
        self.stage_ends: list[CheckpointName] = []
        """The last checkpoint of each stage that the script has finished."""
        self.calls: dict[int, Call] = {}
        """By stage."""
        self.shifted = False
        """Whether the script has skipped or loaded something that it did not when its stages were first made."""
        self.is_retry = False
        """Whether the `fit` under way is made again after an exception."""
        self.begun: int | None = None
        """The stage that the `fit` under way has begun."""
        self.joined = False
        self.tracked: dict[str, object] = {}
        self.model_files: set[str] = set()
        """The paths of the stages' `ModelCheckpoint` callbacks."""
        self.last_model: Model | None = None
        self.last_soundness: Soundness | None = None
        """That model's."""
        self.exported = False
        self.left_a_loop = False
        """Whether the script has left a `batches` loop before its end."""
        self.open_calls = 0
        """The `fit`, `evaluate` and `batches` calls that are under way."""
        self.local_fits = 0
        """The calls of Keras's own `fit` that are under way."""
        self.takes_over: Callable[[], bool] = lambda: False
        """Whether `model.fit` means `rerail.fit` in this run."""
        self._saved: dict[int, StoredCheckpoint] = {}
        self._failed: _Attempt | None = None
        self._code: str | None = None
        self._lock = contextlib.ExitStack()
        self.checkpointer: Checkpointer | None = None
        """That of the stage under way."""
        self.healer: Healer | None = None
        if self.group.workers > 1 and session.settings.heal:
            self.healer = Healer(session, self.group, lambda: self.cursor.step, self._record_healing)
        elif self.group.workers > 1:
            session.line.report(no_healing="healing is off")

    @property
    def seed(self) -> int:
        """The script's own, if it has set one."""
        seeding = self.session.seeding
        own = variables.tensorflow_seed() if seeding.own_seed == "tensorflow" else adapters.loaded()[-1].script_seed()
        return seeding.seed if own is None else own

    @contextlib.contextmanager
    def collective_call(self, *, defer_join: bool = False) -> Iterator[contextlib.ExitStack]:
        """Around each `fit`, `evaluate` and `batches`. Yields a stack for what must be closed afterwards.

        Joining makes an understudy wait for its session. With `defer_join` it can trace its step before that.
        """
        line, before = self.session.line, self.session.line.progress.activity
        # By the count, the controller sees a rank that has ended while the others wait in a call.
        line.report(calls=line.progress.calls + 1, activity="restoring")
        with contextlib.ExitStack() as stack, self.ending_if_a_peer_is_lost():
            stack.callback(line.report, activity=before)
            if self._code is None and (self.session.is_newcomer or self.group.rank == 0):
                self._code = code_hash()
            if not defer_join:
                self.session.wait_until_begun()
            self.session.when_begun(self.join)
            if self.healer and not self.open_calls:
                self.session.when_begun(functools.partial(self.healer.open_call, call_site.checksum()))
                stack.callback(self.healer.close_opening)
            self.open_calls += 1
            try:
                yield stack
            except BaseException as error:
                if self.session.is_understudy:  # the script might go on, with this call's collectives still to come
                    line.end(Exit(kind="unhealed", message=f"the understudy's fit raised {error!r:.200}"))
                raise
            finally:
                self.open_calls -= 1

    @contextlib.contextmanager
    def ending_if_a_peer_is_lost(self) -> Iterator[None]:
        """The script never sees `PeerLost`: its handlers would save or report a model that is half trained."""
        try:
            yield
        except PeerLost as lost:
            self.end_for_loss(lost)

    def end_for_loss(self, lost: PeerLost) -> NoReturn:
        self.session.line.end(Exit(kind="peer", message=str(lost)))

    def note_strategy_collective(self) -> None:
        if self.healer:
            self.healer.rule_out("the script sums or gathers through a tf.distribute strategy")

    @contextlib.contextmanager
    def attempt(self, model: Model) -> Iterator[None]:
        """Around a `fit`. One that raised, and that a loop makes again with the same model, stays the same stage.

        The failure may not come again in the next session, whose first attempt must then find the checkpoint.
        """
        call = id(model), [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
        self.is_retry = False
        if self._failed and self._failed.call == call:
            self.is_retry, self.cursor.stage = True, self._failed.stage
        self._failed, self.begun = None, None
        try:
            yield
        except BaseException:
            self._failed = None if self.begun is None else _Attempt(call, self.begun, model)
            raise
        finally:
            self.is_retry = False

    def join(self) -> None:
        """Agrees with the other ranks, once, on the checkpoints to resume from."""
        session = self.session
        session.wait_until_begun()
        if self.joined or not session.settings.directory:
            return
        self.joined, self.directory = True, RunDirectory.at(session.settings.directory)
        if self.healer and session.is_newcomer:
            self._join_survivors(self.healer, self.directory)
            return
        joined = join.join(session, self.directory, self.group, self._code or "", take_over=self.takes_over())
        self.run_id, self._saved = joined.run_id, {stored.manifest.stage: stored for stored in joined.stages}
        self.recovers = joined.recovers
        if self.healer:
            self.healer.memory.run_id = self.run_id
        step = joined.stages[-1].name.step if joined.stages else 0
        if joined.stages and not session.assignment:
            session.announce("Resumed", f"resuming {self.directory} from step {step}", warning=False)
        session.line.report(resumed_step=step, step=step)

    def _join_survivors(self, healer: Healer, directory: RunDirectory) -> None:
        """The stages before theirs come from checkpoints, as in any resume."""
        session = self.session
        head, _ = directory.head(before=session_number(session.id))
        if head and head.code != self._code:
            healer.give_up("the script has been edited, or imports other files on this rank than on rank 0")
        healer.meet()
        assert healer.memory.backup
        latest = directory.latest() if self.group.rank == 0 else None
        if latest and latest.step > healer.memory.backup.manifest.step:
            # Its callbacks would take their files back to before that checkpoint, which a restart may yet need.
            healer.give_up("the last backup is older than the last checkpoint")
        self.run_id, self.recovers = healer.memory.run_id, True
        for name in filter(None, map(CheckpointName.parse, healer.memory.backup.manifest.earlier)):
            with StoredCheckpoint(directory, name, session.folders.scratch()) as stored:
                stored.verify()
            self._saved[stored.manifest.stage] = stored
        self._record_healing()

    def _record_healing(self) -> None:
        if self.group.rank == 0:
            assert self.directory
            if self.checkpointer:
                self.checkpointer.wait_for_own_commit()
            join.record_healing(self.session, self.directory, self._code or "", take_over=self.takes_over())

    def _backup(self) -> Backup | None:
        """The one that a newcomer has yet to restore."""
        return self.healer.memory.backup if self.healer and self.group.channel.alone else None

    def saved_stage(self) -> SavedStage | HeldStage | None:
        """For the stage that is beginning."""
        self.begun = self.cursor.stage
        if self.left_a_loop:
            raise RerailError("a stage cannot follow a rerail.batches loop that was left early: let the loop end")
        if (backup := self._backup()) and backup.manifest.stage == self.cursor.stage:
            return HeldStage(backup, self.group.rank)
        stored = self._saved.get(self.cursor.stage)
        return SavedStage(stored, self.group.rank, self.group.workers) if stored else None

    def manifests(self) -> dict[int, Manifest]:
        """Of the checkpoints that this session resumes from, by stage."""
        held = [backup.manifest] if (backup := self._backup()) else []
        return {it.stage: it for it in (*(stored.manifest for stored in self._saved.values()), *held)}

    def use_directory(self, location: str) -> None:
        """For `fit(directory=...)` under plain `python`, where this process is its own controller."""
        directory = RunDirectory.at(location)
        if given := self.session.settings.directory:
            if str(directory) != str(RunDirectory.at(given)):
                self.session.announce("DirectoryIgnored", f"the run directory is {given}, not fit's {location}")
            return
        if self.cursor.stage:
            raise RerailError("give `directory` to the script's first rerail.fit: it holds every stage")
        directory.prepare()
        self._lock.enter_context(directory.exclusively())
        self.session.begin_alone(session_id(directory.newest_number() + 1, uuid.uuid4().hex), str(directory))
        self.session.follow(directory.head()[0])


def _group_of(session: Session) -> Group:
    if session.is_understudy and session.workers > 1:
        return RanklessGroup(session)
    peers = session.assignment.peers if session.assignment else ()
    nccl = session.settings.exchange == "nccl"
    return Group(session.rank, peers, session.line.waiting_for_peers, secret=session.secret, nccl=nccl)


@functools.cache
def current() -> Run:
    return Run(identity.current())


def run_id() -> str:
    """An id that stays the same in every session of the run, as an experiment tracker needs."""
    run = current()
    return run.run_id if run.directory else run.session.run_id


def strategy() -> tf.distribute.Strategy:
    """The group's `MultiWorkerMirroredStrategy`, for a hand-written loop. One worker gets the default strategy."""
    return current().group.strategy


def track(name: str, thing: T) -> T:
    """Adds `thing` to the checkpoints of the stages that follow, and returns it.

    It is a variable, a Keras layer, optimizer or metric, a `tf.Module`, a `tf.random.Generator`, or an object whose
    `get_state()` gives numbers, text, arrays, lists and dicts for its `set_state(state)`. Each rank keeps its own.
    """
    variable = variables.is_variable(thing) or isinstance(thing, tf.random.Generator) or hasattr(thing, "variables")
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
    session = run.session
    session.line.report(calls=session.line.progress.calls + 1)
    if session.rank > 0:
        with run.ending_if_a_peer_is_lost():
            run.group.barrier()
        session.folders.pull_files()
    yield
    if session.rank == 0:
        session.push_files()
        with run.ending_if_a_peer_is_lost():
            run.group.barrier()
