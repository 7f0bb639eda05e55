"""Taking a checkpoint with all ranks, without holding training up.

take ─► a step follows ─► each rank writes its files ─► all vote "written" ─► receipts ─► rank 0 writes the manifest
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import tensorflow as tf

from rerail.checkpoint import heap, writer
from rerail.checkpoint.pace import Pace
from rerail.checkpoint.policy import Decision, Policy
from rerail.checkpoint.recorder import Recorder
from rerail.checkpoint.writer import WRITE_ERRORS, Receipt
from rerail.exchange.ballot import Ballot, Tally
from rerail.exchange.group import Group
from rerail.messages import Committed
from rerail.outside.course import Course
from rerail.protocol import Commit
from rerail.rundir import outages
from rerail.rundir.records import Manifest
from rerail.session.identity import Session
from rerail.state.snapshot import Snapshot


class SaveFailedError(OSError):
    """A checkpoint that a pause or the end of a stage depends on could not be written."""


class Checkpointer:
    """Sees each of a stage's checkpoints through, one at a time, and tells its `Policy` what has happened."""

    def __init__(self, recorder: Recorder, session: Session, group: Group, course: Course) -> None:
        """The step at which the stage stands needs no checkpoint."""
        self._recorder = recorder
        self._followed_session = "" if group.alone else session.id
        """A later one needs a record, and then a checkpoint. A newcomer is alone until it takes its place."""
        self._recording: Future[None] | None = None
        self._directory, self._session, self._group, self._course = recorder.directory, session, group, course
        self._pace = Pace(session.settings.every, time.monotonic())
        self._policy = Policy(self._pace.steps, session.cursor.step)
        self._thread = ThreadPoolExecutor(
            1, "rerail-checkpoint", outages.wait_only_while, (lambda: self._policy.urgent,)
        )
        # The checkpoint in flight is held, then being written, then being committed.
        self._held: tuple[Manifest, Snapshot] | None = None
        self._writing: tuple[Manifest, Future[Receipt]] | None = None
        self._committing: Future[None] | None = None
        self._copies: dict[str, tf.Tensor] = {}
        """A large snapshot's variables. The writer empties it once they are on the local disk."""
        self._taken_time = self._cost = 0.0
        self._changes = group.changes
        self.blocked_seconds = 0.0
        # Rank 0's background thread sets these two, and tells `_pace` the cost, when it commits.
        self.failures = 0
        self.error: str | None = None
        """On rank 0, why the last checkpoint failed, until one succeeds."""
        self.iterator_bytes = 0
        """The size of the largest iterator state in the last checkpoint."""

    def ballot(self) -> Ballot:
        self._follow_changes()
        orders = self._session.line.orders
        timed = self._group.leads and self._idle() and self._pace.due_by_clock(time.monotonic())
        if self._recording:  # a new session takes a checkpoint as soon as it can
            timed = self._recording.done()
        return Ballot(
            checkpoint=orders.take_checkpoint_request() or timed,
            written=bool(self._writing and self._writing[1].done()),
            pause=orders.pause,
            resize=orders.resize,
            leave=orders.leave,
        )

    def note_tally(self, tally: Tally) -> None:
        self._follow_changes()
        self._policy = self._policy.after_tally(tally)
        if tally.all_written and self._writing:
            with self.timing_stall():
                self._collect_receipts()

    def _follow_changes(self) -> bool:
        """A checkpoint needs all who began it, so the one in flight is dropped. Returns whether the members are new."""
        if self._changes == self._group.changes:
            return False
        self._changes, self._held, self._writing = self._group.changes, None, None
        self._policy, self._copies = self._policy.after_regrouping(), {}
        if self._group.leads and self._followed_session != self._session.id:
            self._followed_session, self._recording = self._session.id, self._thread.submit(self._try_to_record)
        return True

    def _try_to_record(self) -> None:
        """`_wait_for_record` tries again, and waits for the end of an outage."""
        with contextlib.suppress(OSError):
            self._recorder.record_healing()

    def _wait_for_record(self) -> None:
        if self._recording:
            self._recording.result()
            self._recording = None
            self._recorder.record_healing()
        self._group.barrier()

    def has_one_in_flight(self, before: int) -> bool:
        """On rank 0: whether a checkpoint of a step before this one is yet to be committed, or to fail."""
        return self._policy.taken_step < before and not self._idle()

    def save_first_step(self) -> None:
        """Training will wait for that commit. Every rank must call this."""
        self._policy = self._policy.after_request().with_urgency(True)

    def due_by_count(self, step: int) -> bool:
        return self._policy.is_counted(step)

    def decide(self, step: int, *, resizable: bool) -> Decision:
        self._follow_changes()
        return self._policy.decide(step, writing=bool(self._writing), resizable=resizable)

    def take(self, manifest: Manifest, snapshot: Callable[[], Snapshot]) -> None:
        """Holds a snapshot, in place of any that is held. `start_write_after_step` or `flush` writes it.

        The write waits because the stage may end with no further step, and its last checkpoint has the same name.
        """
        self._follow_changes()
        changes = self._group.changes
        if not self._idle():
            self._session.line.report(activity="saving")
        self.wait_for_commit()
        if self._policy.unrecorded and self._group.changes == changes:
            self._wait_for_record()
        if self._group.changes != changes:
            return
        with self.timing_stall():
            self._policy, self._taken_time = self._policy.after_taking(manifest.step), time.monotonic()
            self._pace.note_start(self._taken_time)
            self._held = manifest, snapshot()
            self._copies = self._held[1].variables if heap.is_large(self._held[1]) else {}
        self._trim_while_copied()

    def start_write_after_step(self, excess_seconds: float) -> float:
        """Returns how much of the step's time was lost to a snapshot, if one was held.

        The step after a snapshot is slower than usual, by `excess_seconds`, because it copies the variables.
        """
        self._follow_changes()
        self._trim_while_copied()
        if not self._held:
            return 0
        self._start_writing()
        self._charge(excess_seconds)
        if self._policy.urgent:
            self._session.line.report(activity="saving")
            self.wait_for_commit()
            self._policy = self._policy.with_urgency(False)
        return excess_seconds

    def flush(self) -> None:
        """Returns on every rank only once the last snapshot is committed."""
        self._policy = self._policy.with_urgency(True)
        self._start_writing()
        self.wait_for_commit()
        self._policy = self._policy.with_urgency(False)
        if error := self._group.from_rank_zero(self.error):
            raise SaveFailedError(f"could not save step {self._policy.taken_step} to {self._directory}: {error}")

    def flush_for_leaving(self) -> None:
        """The rank must go even if its checkpoint fails, which has been announced. The others hold its state,
        so nobody waits for the end of an outage."""
        self._policy = self._policy.after_leaving()
        self._start_writing()
        self.wait_for_commit()
        self._group.barrier()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def timing_stall(self) -> Iterator[None]:
        """Counts the time inside as lost to the checkpoint in flight, or to the one about to begin."""
        started = time.monotonic()
        yield
        self._charge(time.monotonic() - started)

    def _trim_while_copied(self) -> None:
        if self._copies:
            with self.timing_stall():
                heap.trim()

    def _charge(self, seconds: float) -> None:
        self._cost += seconds
        self.blocked_seconds += seconds

    def _idle(self) -> bool:
        return not (self._held or self._writing or (self._committing and not self._committing.done()))

    def _start_writing(self) -> None:
        if self._held:
            (manifest, snapshot), self._held = self._held, None
            self._writing = (
                manifest,
                self._thread.submit(
                    writer.write, self._directory, self._session, self._course, manifest, snapshot, self._group.seat
                ),
            )

    def wait_for_commit(self) -> None:
        """That is no cost to `_pace`, whose own checkpoints never wait. An outage would put the next off for hours."""
        started = time.monotonic()
        if self._writing:
            self._collect_receipts()
        if self._committing:
            self._committing.result()
        self.blocked_seconds += time.monotonic() - started

    def _collect_receipts(self) -> None:
        assert self._writing
        (manifest, receipt), self._writing = self._writing, None
        self._copies = {}  # a write that has failed has not emptied it
        receipts = self._group.gather_records(receipt.result())
        if self._follow_changes():
            return
        self._policy = self._policy.after_writing(failed=any(each.error for each in receipts))
        sizes = [file.size for each in receipts for name, file in each.files.items() if name.endswith(".iterator")]
        self.iterator_bytes = max(sizes, default=0)
        cost, self._cost = self._cost + max(receipt.cpu_seconds for receipt in receipts), 0
        if self._group.leads:
            self._committing = self._thread.submit(self._commit, manifest, receipts, cost, self._taken_time)

    def _commit(self, manifest: Manifest, receipts: list[Receipt], cost: float, taken_time: float) -> None:
        """On rank 0, in the background."""
        cpu, error = time.thread_time(), next(filter(None, (receipt.error for receipt in receipts)), None)
        started = time.monotonic()
        if not error:
            try:
                manifest = writer.commit(self._directory, self._session, manifest, receipts)
            except WRITE_ERRORS as failure:
                error = str(failure)
        self.error = error
        if error:
            self.failures += 1
            scratch = next(filter(None, (receipt.scratch for receipt in receipts)), None)
            where = f"are failing in {scratch}, where they are written first" if scratch else None
            message = f"checkpoints {where or f'to {self._directory} are failing'}; training goes on"
            self._session.announce("CheckpointFailed", message)
            with contextlib.suppress(OSError), outages.once():  # a later prune removes what this leaves
                self._directory.remove(manifest.name)
            return
        self._pace.note_cost(cost + time.thread_time() - cpu)
        self._pace.note_store_time(max(receipt.store_seconds for receipt in receipts) + time.monotonic() - started)
        seconds, size = time.monotonic() - taken_time, sum(file.size for file in manifest.files.values())
        commit = Commit(name=str(manifest.name), step=manifest.step, time=time.time(), seconds=seconds, size=size)
        self._session.line.send(Committed(commit=commit))
        met_outage = outages.waited_since(taken_time) or any(receipt.met_outage for receipt in receipts)
        if not met_outage and (advice := self._pace.advise_on_grace(seconds, self._session.settings.grace_seconds)):
            self._session.announce("GraceTooShort", advice)
        if not self._session.assignment:  # under plain `python` there is no agent to prune
            with contextlib.suppress(OSError):
                self._directory.prune(manifest.name, self._session.settings.retention)
