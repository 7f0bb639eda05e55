"""Pods that are slow to start or to answer: saying why, and giving their replacements longer."""

from datetime import timedelta

from rerail_controller.model import Event, Pod, Turn
from rerail_controller.policies import health

SLOW = "it is slow to start"
_USUAL_ANSWER, _USUAL_IMPORT = timedelta(seconds=20), timedelta(seconds=60)
_REMEMBERED_FOR = timedelta(hours=3)


def why_slow(turn: Turn, pod: Pod) -> str | None:
    """Why a running pod is not warm yet, if it should be. The text has no time in it, since each change is a write."""
    if pod.copying_since and not pod.ended and turn.now - pod.copying_since >= _USUAL_ANSWER:
        return f"{SLOW}, and rerail is still being copied into it{_resources(pod)}"
    if not pod.host or pod.ended or (pod.agent and (pod.agent.warm or pod.agent.session)):
        return None
    age = turn.now - (pod.started or pod.created)
    if not health.has_answered(turn, pod) and age >= _USUAL_ANSWER:
        return f"{SLOW}, and its agent has not answered yet{_resources(pod)}"
    if pod.agent and age >= _USUAL_IMPORT:
        return f"{SLOW}, and is still importing TensorFlow{_resources(pod)}"
    return None


def note_silent_pods(turn: Turn) -> None:
    """Tells of each pod that is given up for its silence.

    The pod may only have been starved, and so may the next. So unless it had got as far as a checkpoint, the time goes
    into `status.silences`, which doubles the silence that later pods are allowed.
    """
    status = turn.status
    if status.finished:
        return
    status.silences = [time for time in status.silences if turn.now - time < _REMEMBERED_FOR]
    for pod in turn.observed.pods:
        if pod.leaving or not pod.silent_since or not health.cut_off(turn, pod):
            continue
        member = any(listed.uid == pod.uid for listed in status.members)
        proven = member and status.checkpoint and status.checkpoint.time > pod.created
        if not proven and health.silences_before(turn, pod) == len(status.silences):
            status.silences.append(turn.now)
        if not (status.last_failure and status.last_failure.pod == pod.name and status.last_failure.time == turn.now):
            seconds = (turn.now - pod.silent_since).total_seconds()
            message = f"pod {pod.name} is replaced, because it has not answered for {seconds:.0f} s{_resources(pod)}"
            turn.events.append(Event("NoAnswer", message, warning=True))


def _resources(pod: Pod) -> str:
    if not pod.in_cluster:
        return ""
    limits = [f"{name} {limit}" for name, limit in (("cpu", pod.cpu_limit), ("memory", pod.memory_limit)) if limit]
    own = f"its limits ({', '.join(limits)}) may be too low, or " if limits else ""
    return f": {own}the node {pod.node} may be overloaded or lost"
