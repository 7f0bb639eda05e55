"""The parts of a trainer that outlast a stage."""

import contextlib
import functools
import uuid
from collections.abc import Iterable, Iterator

from rerail.errors import RerailError
from rerail.exchange.group import Group
from rerail.frameworks import adapters, variables
from rerail.frameworks.replacement import Replacement, replaced
from rerail.loop.exporter import Exporter
from rerail.loop.stages import Stages
from rerail.outside.course import Course
from rerail.outside.patches import file_patches
from rerail.recovery.past import Past
from rerail.rundir.directory import RunDirectory
from rerail.rundir.names import session_id
from rerail.session import identity
from rerail.session.identity import Session


class Run:
    """It holds the parts, and counts the script's calls that are under way."""

    def __init__(self, session: Session) -> None:
        self.session, self.cursor = session, session.cursor
        self.group = Group.of(session)
        self.course = Course(session, self.group)
        self.past = Past(session, self.group, self.course)
        self.stages = Stages(self.cursor)
        self.exporter = Exporter(session, self.course)
        self.tracked: dict[str, object] = {}
        self.open_calls = 0
        """The `fit`, `evaluate` and `batches` calls that are under way."""
        self.local_fits = 0
        """The calls of Keras's own `fit` that are under way."""
        self._lock = contextlib.ExitStack()

    @property
    def seed(self) -> int:
        """The script's own, if it has set one."""
        seeding = self.session.seeding
        own = variables.tensorflow_seed() if seeding.own_seed == "tensorflow" else adapters.loaded()[-1].script_seed()
        return seeding.seed if own is None else own

    def track(self, name: str, thing: object) -> None:
        self.tracked[name] = thing

    @contextlib.contextmanager
    def collective_call(self, *, defer_join: bool = False) -> Iterator[contextlib.ExitStack]:
        """Around each `fit`, `evaluate` and `batches`. Yields a stack for what must be closed afterwards.

        Joining makes a lone worker's understudy wait for its session. With `defer_join` it can trace its step first.
        """
        line, course, is_outermost = self.session.line, self.course, not self.open_calls
        with (
            line.busy_with("restoring"),
            course.unseen(),
            contextlib.ExitStack() as stack,
            course.ending_if_a_peer_is_lost(),
        ):
            # By the count, the controller sees a rank that has ended while the others wait in a call.
            line.report(calls=line.progress.calls + is_outermost)
            if is_outermost:
                stack.enter_context(replaced(self._patches_under_python()))
                stack.callback(lambda: course.before_stage(self.cursor.stage))
            self.past.note_code()
            if defer_join and not self.group.alone:
                self.session.when_ranked(self.past.join)
            else:
                self.past.join()
            self.open_calls += 1
            try:
                yield stack
            except BaseException as error:
                if self.session.is_understudy:  # the script might go on, with this call's collectives still to come
                    self.session.give_up(f"the understudy's fit raised {error!r:.200}")
                raise
            finally:
                self.open_calls -= 1

    @contextlib.contextmanager
    def local_fit(self) -> Iterator[None]:
        """Around a `fit` that is left to Keras."""
        self.local_fits += 1
        try:
            yield
        finally:
            self.local_fits -= 1

    def _patches_under_python(self) -> Iterable[Replacement]:
        """A trainer has them from its start. Under plain `python` only the callbacks' files are followed."""
        return file_patches(self.course.dealings) if self.course.dealings and not self.session.assignment else ()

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


@functools.cache
def current() -> Run:
    return Run(identity.current())
