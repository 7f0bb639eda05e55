"""What this process knows of the run: its group, its directory, and how far the script has come."""

import contextlib
import functools
import sys
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn, TypeVar

import tensorflow as tf

from rerail.aliases import Model
from rerail.checkpoint import join
from rerail.checkpoint.reader import SavedStage
from rerail.checkpoint.stored import StoredCheckpoint
from rerail.errors import RerailError
from rerail.exchange.group import Group
from rerail.exchange.notes import Notes
from rerail.frameworks import adapters, variables
from rerail.frameworks.replacement import Replacement, replaced
from rerail.recovery.arrival import Arrival
from rerail.exchange.healer import Healer
from rerail.recovery.live_stage import LiveStage
from rerail.session.cursor import Cursor
from rerail.outside.course import Course
from rerail.outside.patches import file_patches
from rerail.protocol import Exit, session_number
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import CheckpointName, session_id
from rerail.rundir.records import Call, Manifest
from rerail.session import identity
from rerail.session.code_hash import code_hash
from rerail.session.identity import Session
from rerail.state import upgrades
from rerail.state.finite import Soundness
from rerail.state.snapshot import RankRecord, VariableSpec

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
        self.course = Course(session, self.group, notes := Notes(self.group))
        self.directory: RunDirectory | None = None
        """Set once the ranks have joined."""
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
        self.first_step = 0
        """The step at which the stage under way was first attempted."""
        self.begun: int | None = None
        """The stage that the `fit` under way has begun."""
        self.tracked: dict[str, object] = {}
        self.last_model: Model | None = None
        self.last_soundness: Soundness | None = None
        """That model's."""
        self.exported: str | None = None
        """The folder of its exports."""
        self.left_a_loop = False
        """Whether the script has left a `batches` loop before its end."""
        self.open_calls = 0
        """The `fit`, `evaluate` and `batches` calls that are under way."""
        self.local_fits = 0
        """The calls of Keras's own `fit` that are under way."""
        self.takes_over: Callable[[], bool] = lambda: False
        """Whether `model.fit` means `rerail.fit` in this run."""
        self.arrival: Arrival | None = None
        """A newcomer's, until it has taken its place."""
        self._saved: dict[int, StoredCheckpoint] = {}
        self._failed: _Attempt | None = None
        self._code: str | None = None
        self._recorded = ""
        self._lock = contextlib.ExitStack()
        self.healer: Healer | None = None
        if self.group.size > 1 and session.settings.heal:
            self.healer = Healer(session, self.group, notes, lambda: self.cursor.step)
        elif self.group.size > 1:
            session.line.report(no_healing="healing is off")
        session.on_rank_asked = self._note_rank_asked

    @property
    def seed(self) -> int:
        """The script's own, if it has set one."""
        seeding = self.session.seeding
        own = variables.tensorflow_seed() if seeding.own_seed == "tensorflow" else adapters.loaded()[-1].script_seed()
        return seeding.seed if own is None else own

    def _note_rank_asked(self) -> None:
        if self.course.note_rank_asked():
            self.require_all("the script asks for its rank")

    def require_all(self, reason: str) -> None:
        """From now on no rank can stand in for another."""
        if self.healer:
            self.healer.require_all(reason)

    def give_up(self, reason: str) -> NoReturn:
        assert self.healer
        self.healer.give_up(reason)

    @contextlib.contextmanager
    def collective_call(self, *, defer_join: bool = False) -> Iterator[contextlib.ExitStack]:
        """Around each `fit`, `evaluate` and `batches`. Yields a stack for what must be closed afterwards.

        Joining makes a lone worker's understudy wait for its session. With `defer_join` it can trace its step first.
        """
        line, before, is_outermost = self.session.line, self.session.line.progress.activity, not self.open_calls
        # By the count, the controller sees a rank that has ended while the others wait in a call.
        line.report(calls=line.progress.calls + is_outermost, activity="restoring")
        with self.course.unseen(), contextlib.ExitStack() as stack, self.course.ending_if_a_peer_is_lost():
            stack.callback(line.report, activity=before)
            if is_outermost:
                stack.enter_context(replaced(self._patches_under_python()))
                stack.callback(lambda: self.course.before_stage(self.cursor.stage))
            if self._code is None and (self.group.alone or self.group.rank == 0):
                self._code = code_hash()
            self.session.when_ranked(self.join) if defer_join and not self.group.alone else self.join()
            self.open_calls += 1
            try:
                yield stack
            except BaseException as error:
                if self.session.is_understudy:  # the script might go on, with this call's collectives still to come
                    line.end(Exit(kind="unhealed", message=f"the understudy's fit raised {error!r:.200}"))
                raise
            finally:
                self.open_calls -= 1

    def _patches_under_python(self) -> Iterable[Replacement]:
        """A trainer has them from its start. Under plain `python` only the callbacks' files are followed."""
        return file_patches(self.course.dealings) if self.course.dealings and not self.session.assignment else ()

    def note_strategy_collective(self) -> None:
        self.group.on_work_by_rank("the script sums or gathers through a tf.distribute strategy")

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
        """Agrees with the other ranks, once, on the checkpoints to resume from. A newcomer only looks at those."""
        session = self.session
        if not self.group.alone:
            session.wait_until_begun()
        if self.directory or not session.settings.directory:
            return
        self.directory = RunDirectory.at(session.settings.directory)
        if self.healer and self.group.alone:
            head, _ = self.directory.head(before=session_number(session.id))
            if head and head.code != self._code:
                self.give_up("the script has been edited, or imports other files on this rank than on rank 0")
            self.arrival, self.recovers = Arrival(session, self.directory, self.healer, self.course), True
            return
        self.course.reload()
        joined = join.join(session, self.directory, self.group, self._code or "", take_over=self.takes_over())
        self._saved = {stored.manifest.stage: stored for stored in joined.stages}
        session.run_id, self.recovers, self._recorded = joined.run_id, joined.recovers, session.id
        step = joined.stages[-1].name.step if joined.stages else 0
        if joined.stages and not session.assignment:
            session.announce("Resumed", f"resuming {self.directory} from step {step}", warning=False)
        session.line.report(resumed_step=step, step=step)

    def record_session(self) -> None:
        """On rank 0, before the first checkpoint of a session that a healing has begun."""
        assert self.directory
        if (session := self.session.id) != self._recorded:
            join.record_healing(self.session, self.directory, self._code or "", take_over=self.takes_over())
            self._recorded = session

    def look_at_calls(self) -> Sequence[Call | None]:
        """`recorded_calls`, for a process that has not joined."""
        if self.arrival:
            self.arrival.look()
            return self.recorded_calls()
        directory = RunDirectory.at(self.session.settings.directory)
        return upgrades.manifest(directory.manifest(name)).calls if (name := directory.latest()) else ()

    def recorded_calls(self) -> Sequence[Call | None]:
        """By stage, as the newest checkpoint has them."""
        return manifests[max(manifests)].calls if (manifests := self.manifests()) else ()

    def will_skip(self) -> bool:
        """Whether the stage that is beginning has finished, and a later one has a checkpoint."""
        manifests, stage = self.manifests(), self.cursor.stage
        return stage in manifests and manifests[stage].finished and max(manifests) > stage

    def saved_variables(self) -> list[VariableSpec]:
        """Those of a stage that will be skipped."""
        return (self.arrival.stored if self.arrival else self._saved)[self.cursor.stage].record().variables

    def saved_stage(self, read_ahead: Callable[[SavedStage], None]) -> SavedStage | LiveStage | None:
        """For the stage that is beginning. A newcomer calls `read_ahead` while it waits to be taken in."""
        self.begun = self.cursor.stage
        self.first_step = self.first_step if self.is_retry else self.cursor.step
        if self.left_a_loop:
            raise RerailError("a stage cannot follow a rerail.batches loop that was left early: let the loop end")
        if self.arrival:
            return self.arrival.stage(self.cursor.stage, read_ahead)
        stored = self._saved.get(self.cursor.stage)
        return SavedStage(stored, self.group.rank, self.group.size) if stored else None

    def manifests(self) -> dict[int, Manifest]:
        """Of the checkpoints that this session resumes from, by stage."""
        if self.arrival:
            return self.arrival.manifests()
        return {stage: stored.manifest for stage, stored in self._saved.items()}

    def newest_record(self) -> RankRecord | None:
        return self._saved[max(self._saved)].record() if self._saved else None

    def use_directory(self, location: str) -> None:
        """For `fit(directory=...)` under plain `python`, where this process is its own controller."""
        with self.course.unseen():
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
        self.group.cut_into(self.session.slices)
        self.course.begin(directory, [])


def _group_of(session: Session) -> Group:
    return Group(
        (lambda: session.rank) if session.is_newcomer else session.rank,
        session.assignment.peers if session.assignment else (),
        session.line.waiting_for_peers,
        secret=session.secret,
        nccl=session.settings.exchange == "nccl",
        slices=session.slices,
    )


@functools.cache
def current() -> Run:
    return Run(identity.current())


def run_id() -> str:
    """An id that stays the same in every session of the run, as an experiment tracker needs."""
    return identity.current().run_id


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
    session.line.report(calls=session.line.progress.calls + (not run.open_calls))
    if session.rank > 0:
        with run.course.unseen(), run.course.ending_if_a_peer_is_lost():
            run.group.barrier()
            session.folders.pull_files()
    with run.course.followed(by_rank=True):
        yield
    if session.rank == 0:
        with run.course.unseen(), run.course.ending_if_a_peer_is_lost():
            session.push_files()
            run.group.barrier()
