"""Beginning, steering and ending sessions."""

from datetime import timedelta

from rerail.protocol import Assignment, Order, session_number
from rerail.rundir.names import session_id
from rerail_controller.model import Event, Pod, Turn
from rerail_controller.policies import health, outcome
from rerail_controller.policies.diagnosis import Verdict
from rerail_controller.status import Member, SessionSummary

_REMEMBERED = 10
_LAST_MOMENT = timedelta(seconds=5)
_AVOID_NODE_FOR = timedelta(minutes=3)


def begin(turn: Turn) -> None:
    """Starts a session if enough pods are warm. Survivors keep their ranks."""
    status, workers = turn.status, turn.job.controls.workers
    warm = {pod.uid: pod for pod in sorted(health.warm_pods(turn), key=lambda pod: (pod.created, pod.name))}
    if len(warm) < workers or (status.retry_time and turn.now < status.retry_time):
        return
    kept = {rank: warm.pop(it.uid) for rank, it in enumerate(status.members[:workers]) if it.uid in warm}
    others = iter(warm.values())
    pods = [kept.get(rank) or next(others) for rank in range(workers)]

    states = [pod.agent for pod in turn.observed.pods if pod.agent]
    taken = filter(None, [status.session, *(it.session for it in states)])
    number = 1 + max(*map(session_number, taken), *(it.newest_session for it in states), 0)
    status.session, status.order, status.retry_time = session_id(number, turn.job.uid), "train", None
    status.members = [_member(pod) for pod in pods]
    status.sessions = [*status.sessions, SessionSummary(id=status.session, started=turn.now)][-_REMEMBERED:]
    if status.phase != "Recovering":
        status.phase = "Starting"
    turn.events.append(Event("SessionStarted", f"session {status.session} started with {workers} workers"))


def _member(pod: Pod) -> Member:
    assert pod.agent
    return Member(
        pod=pod.name, uid=pod.uid, node=pod.node, address=pod.address(pod.agent.port), agent=pod.address(pod.agent_port)
    )


def steer(turn: Turn) -> None:
    """Chooses the order for a session that is sound. A pause is never taken back."""
    if turn.status.order not in ("pause", "finish"):
        order = _order(turn)
        turn.status.order = "resize" if turn.status.order == "resize" and order != "pause" else order


def _order(turn: Turn) -> Order:
    controls, members = turn.job.controls, [pod for pod in turn.members() if pod]
    if controls.suspend or outcome.overdue(turn) or any(pod.revision != turn.job.revision for pod in members):
        return "pause"
    enough = len(health.warm_pods(turn)) >= controls.workers
    if leaving := [pod for pod in members if pod.leaving]:
        # Training on is worth it only while a replacement is on its way, which may need the room of the pod that goes.
        blocked = turn.observed.obstacle or any(pod.unschedulable for pod in turn.observed.pods)
        late = any(pod.deadline and pod.deadline - turn.now < _LAST_MOMENT for pod in leaving)
        return "pause" if enough or blocked or late or turn.status.phase != "Running" else "handover"
    return "resize" if enough and len(members) != controls.workers else "train"


def end(turn: Turn, verdict: Verdict) -> None:
    status, cause = turn.status, verdict.cause
    status.order = None
    status.sessions[-1].ended, status.sessions[-1].reason = turn.now, cause.reason
    status.sessions[-1].message = outcome.summary(cause)[:300]
    if verdict.kind == "planned":
        status.phase = "Pending"
        turn.events.append(Event("Paused", f"session {status.session} paused at step {status.step}"))
        return
    if cause.reason == "NodeLost" and cause.node:
        status.avoided_nodes[cause.node] = turn.now + _AVOID_NODE_FOR  # the scheduler still believes in it
    status.phase = "Recovering"
    outcome.count(turn, verdict)
    if not status.finished:
        status.restarts += 1
        status.causes[cause.reason] = status.causes.get(cause.reason, 0) + 1


def assignments(turn: Turn) -> list[tuple[Pod, Assignment]]:
    status = turn.status
    if not (status.session and status.order):
        return []
    acknowledged = status.checkpoint.name if status.checkpoint else None
    behind = [
        (rank, pod)
        for rank, pod in enumerate(turn.members())
        if pod and pod.agent and not pod.ended
        # Only rank 0 acts on an acknowledgement.
        if (pod.agent.session, pod.agent.order) != (status.session, status.order)
        or (rank == 0 and pod.agent.acknowledged != acknowledged)
    ]
    common = Assignment(
        session=status.session,
        rank=0,
        peers=tuple(it.address for it in status.members),
        agents=tuple(it.agent for it in status.members),
        acknowledged=acknowledged,
        order=status.order,
        run_id=turn.job.uid.replace("-", ""),
        after=next((it.message for it in status.sessions[-2:-1]), None),
    )
    return [(pod, common.model_copy(update={"rank": rank})) for rank, pod in behind]
