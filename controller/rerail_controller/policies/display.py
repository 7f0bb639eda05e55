"""The parts of the status that only restate the rest, for people and for `kubectl wait`."""

from datetime import timedelta

from rerail.text import plain
from rerail_controller.model import Event, Pod, Turn
from rerail_controller.policies import healing, health, outcome, slowness
from rerail_controller.status import Condition, Use

_USUAL_START = timedelta(seconds=60)
_STORAGE = "waiting for storage at "
_HEALS_FIRST = "replacing the lost worker first, so that the others' steps can be saved"


def refresh(turn: Turn) -> None:
    status, workers = turn.status, turn.job.controls.workers
    status.workers, status.selector = len(status.present), f"rerail.dev/job={turn.job.name},rerail.dev/rank"
    status.ready = f"{0 if status.finished else min(workers, len(health.warm_pods(turn)))}/{workers}"
    status.progress = f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)
    status.avoided_nodes = {node: until for node, until in status.avoided_nodes.items() if until > turn.now}
    status.spending = _spending(turn)
    if not status.finished:
        said, status.message = status.message, plain(_message(turn))
        if status.message.startswith(_STORAGE) and not said.startswith(_STORAGE):
            turn.events.append(Event("WaitingForStorage", status.message, warning=True))
        if slowness.SLOW in status.message and slowness.SLOW not in said:
            turn.events.append(Event("SlowStart", status.message, warning=True))

    failed = status.phase == "Failed" and status.last_failure
    error = agent.progress.checkpoint_error if (agent := turn.agents().get(0)) else None
    wanted = [
        ("Running", status.phase == "Running", status.phase, ""),
        ("Succeeded", status.phase == "Succeeded", status.phase, ""),
        ("Failed", bool(failed), failed.reason if failed else status.phase, status.message if failed else ""),
        ("Reconciling", status.phase in ("Pending", "Queued", "Starting", "Recovering"), status.phase, ""),
        ("Stalled", bool(failed), failed.reason if failed else status.phase, status.message if failed else ""),
        ("CheckpointFailing", bool(error), "WriteFailed" if error else "NoFailure", ""),
    ]
    before = {condition.type: condition for condition in status.conditions}
    status.conditions = []
    for kind, holds, reason, message in wanted:
        same = kind in before and (before[kind].status == "True") == holds
        if kind == "CheckpointFailing" and error:
            message = before[kind].message if same else error  # it names each checkpoint, and would force a write
        since = before[kind].last_transition_time if same else turn.now.replace(microsecond=0)
        status.conditions.append(
            Condition(
                type=kind,
                status="True" if holds else "False",
                reason=reason,
                message=message,
                last_transition_time=since,
            )
        )


def _spending(turn: Turn) -> Use:
    phase = turn.status.phase
    if phase in ("Running", "Suspended", "Queued"):
        return "training" if phase == "Running" else "suspended"
    if (
        turn.status.between_sessions
        and sum(bool(pod.agent) and health.usable(turn, pod) for pod in turn.observed.pods) < turn.job.controls.workers
    ):
        return "waiting"
    return "recovery" if phase == "Recovering" else "startup"


def _message(turn: Turn) -> str:
    status = turn.status
    if turn.observed.queued and status.phase != "Suspended":
        return turn.observed.queued
    if status.phase == "Suspended":
        return ""
    heard = [pod.agent for pod in turn.observed.pods if pod.agent and not (pod.ended or pod.silent_since)]
    if storage := min(filter(None, (agent.storage for agent in heard)), default=None):
        return _STORAGE + storage
    staying = [pod for pod in turn.observed.pods if not pod.leaving]
    if status.phase == "Running":
        reason = _reason(turn, [pod for pod in staying if not _just_starting(turn, pod)])
        absent = status.absent and f"standing in for {healing.named(status.absent)}"
        return status.not_finite or "; ".join(filter(None, [absent or "", reason and f"short of pods: {reason}"]))
    if turn.job.controls.suspend and healing.is_pending(turn):
        return ": ".join(filter(None, [_HEALS_FIRST, _reason(turn, staying)]))
    if status.between_sessions and (reason := _reason(turn, staying)):
        return reason
    if status.phase == "Recovering" and status.last_failure:
        return outcome.summary(status.last_failure)
    if not status.between_sessions and (
        silent := [pod.name for pod in turn.members() if pod and health.ignores_its_session(turn, pod)]
    ):
        return f"the controller cannot reach pod {silent[0]}"
    return "waiting for pods" if status.between_sessions else "starting the script"


def _reason(turn: Turn, pods: list[Pod]) -> str:
    def why(pod: Pod) -> str | None:
        return (pod.agent and pod.agent.problem) or slowness.why_slow(turn, pod) or pod.waiting

    return turn.observed.obstacle or next((f"pod {pod.name}: {reason}" for pod in pods if (reason := why(pod))), "")


def _just_starting(turn: Turn, pod: Pod) -> bool:
    return pod.waiting in ("ContainerCreating", "PodInitializing") and turn.now - pod.created < _USUAL_START
