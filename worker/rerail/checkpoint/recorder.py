"""Writing each session's record, which names the checkpoint that the session descends from."""

import sys
import time
from collections.abc import Callable

import tensorflow as tf

from rerail.checkpoint import plan
from rerail.frameworks import adapters
from rerail.protocol import session_number
from rerail.rundir import origins
from rerail.rundir.directory import POINTER, RunDirectory
from rerail.rundir.names import CheckpointName
from rerail.rundir.records import SessionRecord
from rerail.session.identity import Session


class Recorder:
    """Only rank 0's writes. A process that survives healings is in several sessions, and each needs its record."""

    def __init__(self, session: Session, directory: RunDirectory, code: str) -> None:
        """`code` is the script's hash."""
        self._session, self.directory, self._code = session, directory, code
        self._recorded = ""

    def record_healing(self) -> None:
        """The session descends from the newest checkpoint, which only a later restart will read and verify."""
        if self._session.id != self._recorded:
            self.record(self.directory.manifest)

    def record(self, verify: Callable[[CheckpointName], object]) -> SessionRecord:
        """Descends from the newest checkpoint for which `verify` raises no `DamagedError`."""
        session, directory, session_id = self._session, self.directory, self._session.id
        number = session_number(session_id)
        acknowledged = CheckpointName.parse(session.assignment.acknowledged if session.assignment else None)
        origin = origins.choose(directory, number=number, acknowledged=acknowledged, verify=verify)
        head = origin.head
        record = SessionRecord(
            session=session_id,
            run_id=head.run_id if head else session.run_id,
            created=time.time(),
            root=head.root if head else number,
            ancestors=origin.ancestors,
            workers=session.workers,
            slices=session.slices,
            job=session.assignment.run_id if session.assignment else None,
            seed=session.seeding.seed,
            own_seed=session.seeding.own_seed,
            threads=tf.config.threading.get_intra_op_parallelism_threads() or None,
            args=tuple(sys.argv[1:]),
            code=self._code,
            versions={"tensorflow": tf.__version__, **{adapter.name: adapter.version for adapter in adapters.loaded()}},
            take_over=session.takes_over,
        )
        directory.write_session(record)
        self._recorded = session_id

        if session.assignment and session.seeding.drawn and not session.assignment.survivors:
            option = "spec.seed" if session.settings.job else "--seed"
            message = f"this run has drawn the seed {record.seed}: give that as {option} to repeat it"
            session.announce("SeedDrawn", message, warning=False)
        step = origin.checkpoint.step if origin.checkpoint else 0
        for damage in origin.damage:
            session.announce("CheckpointDamaged", f"{damage}: falling back to step {step}")
        for edit in plan.session_edits(head, record) if head and origin.checkpoint else []:
            session.announce_or_give_up("Edited", edit)
        if not head and not directory.owns_pointer():
            message = (
                f"{directory}/{POINTER} is not rerail's and stays, so tf.train.latest_checkpoint will miss this run"
            )
            session.announce("NameTaken", message)
        return record
