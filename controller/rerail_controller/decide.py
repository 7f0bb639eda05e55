"""From what is observed of a job to what must be done. Both back ends run it, and it does no I/O."""

from datetime import datetime, timedelta

from rerail_controller.model import Actions, Job, Observed, Turn
from rerail_controller.policies import (
    diagnosis,
    display,
    health,
    holds,
    outcome,
    pods,
    progress,
    rollback,
    room,
    sessions,
    slowness,
)
from rerail_controller.status import Status

_ROUTINE = {
    *("step", "total_steps", "progress", "loss", "checkpoint"),
    *("seconds", "step_seconds", "update_time", "sessions", "members"),
}
"""The fields of a status that change all the time."""


def decide(job: Job, observed: Observed, now: datetime) -> Actions:
    turn = Turn(job, observed, now, observed.status.model_copy(deep=True))
    status = turn.status
    if status.phase == "Failed" and job.generation != status.observed_generation:
        outcome.reopen(turn)
    status.observed_generation, released = job.generation, []
    status.edition = job.edition or status.edition
    if not status.finished:
        _advance(turn)
        slowness.note_silent_pods(turn)
        health.note_stranded_pods(turn)
        released = room.give_back(turn)
        display.refresh(turn)
    if not turn.events and _can_wait(observed.status, status, job.status_interval):
        turn.status = status = observed.status

    create, delete = pods.plan(turn)
    ttl = job.controls.ttl_seconds_after_finished
    return Actions(
        status=status,
        events=tuple(turn.events),
        create=tuple(create),
        delete=tuple({pod.uid: pod for pod in (*delete, *released)}.values()),
        force=tuple(pods.abandoned(turn)),
        assign=tuple(sessions.assignments(turn)),
        label=tuple(pods.labels(turn)),
        delete_job=bool(
            status.completion_time and ttl is not None and now >= status.completion_time + timedelta(seconds=ttl)
        ),
    )


def _advance(turn: Turn) -> None:
    """Moves the status on: judges the running session, and then may begin the next one in the same turn."""
    status = turn.status
    progress.account(turn)
    rollback.show(turn)
    room.note_shortage(turn)
    if not status.between_sessions:
        progress.absorb(turn)
        if verdict := diagnosis.diagnose(turn):
            sessions.end(turn, verdict)
        else:
            sessions.choose_order(turn)
            outcome.conclude(turn)
            sessions.take_newcomers_in(turn)
    if status.between_sessions:
        outcome.refuse(turn)
    if not status.finished:
        outcome.count_failed_starts(turn)
    if not status.between_sessions:
        return

    if holds.overdue(turn):
        message = f"active for more than {turn.job.controls.active_deadline_seconds} s; stopped at step {status.step}"
        outcome.fail(turn, turn.failure("DeadlineExceeded", message), message)
    elif holds.in_force(turn):
        holds.enter(turn)
    else:
        holds.leave(turn)
        sessions.begin(turn)


def _can_wait(stored: Status, new: Status, interval: timedelta) -> bool:
    """Whether the new status differs from the stored one only in progress, and need not be written yet."""
    if not (stored.update_time and new.update_time) or new.update_time - stored.update_time >= interval:
        return False
    facts = [(status.model_dump(exclude=_ROUTINE), status.checkpoint is None) for status in (stored, new)]
    return facts[0] == facts[1]
