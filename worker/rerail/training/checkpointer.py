"""Taking a checkpoint with all ranks, without holding training up.

snapshot ─► each rank writes its files ─► all vote "written" ─► receipts to rank 0 ─► rank 0 writes the manifest
"""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from rerail.messages import Committed
from rerail.protocol import Commit
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import Manifest
from rerail.training import writing
from rerail.training.pacing import Pace
from rerail.training.run import Run


class SaveFailedError(OSError):
    pass


class Checkpointer:
    """At most one checkpoint is in flight."""

    def __init__(self, run: Run) -> None:
        assert run.directory
        self._run, self._directory, self._group = run, run.directory, run.group
        self._pace = Pace(run.settings.every, time.monotonic())
        self._thread = ThreadPoolExecutor(1, "rerail-checkpoint")
        self._writing: tuple[Manifest, Future[dict[str, Any]]] | None = None
        self._held: writing.Snapshot | None = None
        self._committing: Future[None] | None = None
        self._started = self._cost = 0.0
        self._asked = self._warned = self._failing = False
        self._saved_step = run.step
        self.blocked_seconds = 0.0
        self.failures = 0
        self.error: str | None = None
        self.iterator_bytes = 0

    def votes(self) -> tuple[bool, bool]:
        """(a checkpoint is wanted, this rank's files are written)"""
        wanted = self._run.channel.orders.take_checkpoint_request()
        timed = self._group.rank == 0 and self._idle() and self._pace.due_by_clock(time.monotonic())
        return wanted or timed, bool(self._writing and self._writing[1].done())

    def count(self, wanted: int, written: int) -> None:
        self._asked = self._asked or wanted > 0
        if written == self._group.workers:
            self._timed(self._collect)

    def due(self) -> bool:
        """A count waits for a slow write, so that it bounds the steps at risk, but not for storage that is failing."""
        counted = self._pace.due_by_count(self._run.step) and not (self._failing and self._writing)
        return self.behind() and (self._asked or counted)

    def behind(self) -> bool:
        return self._run.step > self._saved_step

    def charge(self, seconds: float) -> None:
        """Counts time that training lost to the checkpoint in flight, or to the one about to begin."""
        self._cost += seconds
        self.blocked_seconds += seconds

    def take(self, snapshot: Callable[[], writing.Snapshot]) -> None:
        """Holds a snapshot until `release`, in place of any that is held."""
        if not self._idle():
            self._run.channel.report(activity="saving")
        self._timed(self.settle)
        self._asked, self._saved_step, self._started = False, self._run.step, time.monotonic()
        self._pace.note_start(self._started)
        self._held = snapshot()
        self.charge(time.monotonic() - self._started)

    def release(self) -> None:
        if self._held:
            self._writing, self._held = (self._held.manifest, self._thread.submit(self._write, self._held)), None

    def _idle(self) -> bool:
        return not (self._held or self._writing or (self._committing and not self._committing.done()))

    def confirm(self) -> CheckpointName:
        """Returns on every rank only once the last snapshot is committed."""
        self.release()
        self._timed(self.settle)
        if error := self._group.gather(self.error)[0]:
            raise SaveFailedError(f"could not save step {self._run.step} to {self._directory}: {error}")
        return CheckpointName.of(self._run.step, self._run.identity)

    def settle(self) -> None:
        if self._writing:
            self._collect()
        if self._committing:
            self._committing.result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _timed(self, action: Callable[[], None]) -> None:
        started = time.monotonic()
        action()
        self.charge(time.monotonic() - started)

    def _check_grace(self, seconds: float) -> None:
        """A pod that is deleted keeps half of its grace period for its last checkpoint."""
        grace = self._run.settings.grace_seconds
        if seconds > grace / 2 and not self._warned:
            self._warned = True
            self._run.session.announce(
                "GraceTooShort",
                f"a checkpoint took {seconds:.1f} s and a deleted pod has {grace:g} s, so an eviction may lose steps: "
                f"set the template's terminationGracePeriodSeconds to {math.ceil(3 * seconds) + 5} or more",
            )

    def _write(self, snapshot: writing.Snapshot) -> dict[str, Any]:
        try:
            return writing.write(self._directory, snapshot, self._group.rank)
        except (OSError, tf.errors.OpError) as error:
            return {"error": f"rank {self._group.rank}: {error}"}

    def _collect(self) -> None:
        assert self._writing
        (manifest, written), self._writing = self._writing, None
        receipts = self._group.gather(written.result())
        self._failing = any("error" in receipt for receipt in receipts)
        files = [it for receipt in receipts for it in receipt.get("files", {}).items()]
        self.iterator_bytes = max((it["size"] for name, it in files if name.endswith(".iterator")), default=0)
        cost, self._cost = self._cost + max(receipt.get("cost", 0) for receipt in receipts), 0
        if self._group.rank == 0:
            self._committing = self._thread.submit(self._commit, manifest, receipts, cost, self._started)

    def _commit(self, manifest: Manifest, receipts: list[dict[str, Any]], cost: float, started: float) -> None:
        name, cpu = CheckpointName.of(manifest.step, manifest.session), time.thread_time()
        error = next((receipt["error"] for receipt in receipts if "error" in receipt), None)
        if not error:
            try:
                manifest = writing.commit(self._directory, manifest, receipts)
            except (OSError, tf.errors.OpError) as failure:
                error = str(failure)
        self.error = error
        if error:
            self.failures += 1
            self._run.session.announce(
                "CheckpointFailed", f"checkpoints to {self._directory} are failing; training goes on"
            )
            with contextlib.suppress(OSError):
                self._directory.remove(name)
            return
        self._pace.note_cost(cost + time.thread_time() - cpu)
        size = sum(file.size for file in manifest.files.values())
        done = Commit(name=str(name), step=name.step, time=time.time(), seconds=time.monotonic() - started, size=size)
        self._run.channel.send(Committed(commit=done))
        self._check_grace(done.seconds)
        if not self._run.session.assignment:  # no controller will acknowledge it, and the lock keeps rivals out
            with contextlib.suppress(OSError):
                self._directory.prune(name, self._run.settings.retention)
