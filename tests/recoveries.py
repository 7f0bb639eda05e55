"""Where each session of a run went on. Equal bits cannot show that, since a start from zero ends with them too."""

import json
from dataclasses import dataclass
from pathlib import Path

from rerail.rundir import journal, stores


@dataclass
class Recovery:
    """A session that trained on after an earlier one had ended."""

    session: str
    reached: int
    """The last step that was seen before it."""
    kept: int
    """What it had to keep: all steps in a healing, and otherwise those of the last checkpoint."""
    first_step: int


def recoveries(directory):
    """In their order, without the sessions that only took a newcomer in. Rank 0's journals have the steps."""
    records = {path.stem: json.loads(path.read_text()) for path in Path(directory).glob("sessions/*.json")}
    journals = journal.read(stores.open_store(str(directory))) if records else {}
    found, reached, saved = [], 0, 0
    for session in sorted({*records, *journals}):
        entries = [entry for rank, entry in journals.get(session, ()) if rank == 0]
        steps = [entry.step for entry in entries if entry.event == "progress"]
        ways = [entry.kind for entry in entries if entry.event == "healing"]
        if record := records.get(session):
            origin = record["ancestors"][0]["step"] if record["ancestors"] else 0
            if record["workers"] is None:  # a rollback, or a fresh start
                reached = saved = origin
            saved = max(saved, origin)  # a kill can come between a commit and its entry
        if steps and reached and ways != ["joining"]:
            found.append(Recovery(session, reached, reached if ways else saved, steps[0]))
        reached = steps[-1] if steps else reached
        saved = max([saved, *(entry.step for entry in entries if entry.event == "commit")])
    return found


def assert_progress_kept(directory):
    for recovery in recoveries(directory):
        assert recovery.kept, f"the fault came before the first checkpoint, so {directory} began again: {recovery}"
        assert recovery.first_step >= recovery.kept, f"{directory} made saved steps again: {recovery}"
