"""Which pods can be used, and which are lost."""

from datetime import timedelta

from rerail_controller.model import Event, Pod, Turn

DIVERGED = "Diverged"
"""Why a session ends in which one rank's variables were not the others'."""
_CONFIRMED_AFTER = timedelta(seconds=10)
_NOT_READY_AFTER = timedelta(seconds=20)
_ALONE_AFTER = timedelta(seconds=30)
_FIRST_ANSWER_WITHIN = timedelta(minutes=2)
_TAKEN_WITHIN = timedelta(minutes=2)
_CLOCKS_APART = timedelta(seconds=5)
_AVOID_NODE_FOR = timedelta(minutes=3)


def cut_off(turn: Turn, pod: Pod) -> bool:
    """Whether the pod counts as lost. Silence is seldom enough, since the fault may be the controller's own: usually
    the kubelet or another agent must confirm it."""
    if stranded(turn, pod):
        return True
    if pod.silent_since is None or pod.ended:
        return False
    silence = (turn.now - pod.silent_since) / (1 << silences_before(turn, pod))
    if silence < _CONFIRMED_AFTER or (silence < _FIRST_ANSWER_WITHIN and not has_answered(turn, pod)):
        return False
    if not pod.ready and silence >= _NOT_READY_AFTER:
        return True
    heard = [other.agent for other in turn.observed.pods if other.agent and other.silent_since is None]
    ranks = {rank for rank, member in enumerate(turn.status.members) if member.uid == pod.uid}
    if any(agent.session == turn.status.session and ranks & set(agent.unreachable_ranks) for agent in heard):
        return True
    # A pod that is not training has no peers to ask, and replacing it tears nothing down.
    training = ranks and not turn.status.between_sessions and not ignores_its_session(turn, pod)
    return bool(heard) and not training and silence >= _ALONE_AFTER


def has_answered(turn: Turn, pod: Pod) -> bool:
    """Whether its agent has ever been heard: by this controller, by the one before it, or by the kubelet."""
    return bool(pod.agent) or pod.probed or any(member.uid == pod.uid for member in turn.status.members)


def silences_before(turn: Turn, pod: Pod) -> int:
    """How often pods had been replaced for their silence when this one was made. Each time doubles its own limits."""
    return sum(time <= pod.created + _CLOCKS_APART for time in turn.status.silences)


def stranded(turn: Turn, pod: Pod) -> bool:
    """Whether the pod was put on a dead node. Kubernetes would leave it there for five minutes, or for ever.

    A live kubelet reports on a pod at once, before it mounts a volume or pulls an image.
    """
    if pod.unclaimed_since is None or pod.ended:
        return False
    patience = _CONFIRMED_AFTER if pod.node in turn.status.avoided_nodes else _FIRST_ANSWER_WITHIN
    return turn.now - pod.unclaimed_since >= patience


def avoid_node(turn: Turn, node: str) -> None:
    """New pods prefer other nodes for a while, since the scheduler may still believe in this one."""
    turn.status.avoided_nodes[node] = turn.now + _AVOID_NODE_FOR


def note_stranded_pods(turn: Turn) -> None:
    """Reports each stranded pod and avoids its node.
    That is not prolonged, so a slow kubelet gets a long wait again."""
    for pod in turn.observed.pods:
        if pod.node and not pod.leaving and stranded(turn, pod):
            if pod.node not in turn.status.avoided_nodes:
                avoid_node(turn, pod.node)
            message = f"pod {pod.name} is replaced, because the node {pod.node} has not begun to start it"
            turn.events.append(Event("NoAnswer", message, warning=True))


def ignores_its_session(turn: Turn, pod: Pod) -> bool:
    """Whether the pod is a member of the newest session, and has not taken it although it has had long enough."""
    status = turn.status
    if not (status.members and pod.agent and pod.agent.session != status.session):
        return False
    session = status.sessions[-1]
    overdue = session.resumed_step is None and (session.ended or turn.now) - session.started >= _TAKEN_WITHIN
    return overdue and any(member.uid == pod.uid for member in status.members)


def usable(turn: Turn, pod: Pod) -> bool:
    """Whether the pod is, or may become, a worker of the next session."""
    if pod.leaving or pod.ended or pod.revision != turn.job.revision or cut_off(turn, pod):
        return False
    if (
        (cause := turn.status.last_failure)
        and cause.pod == pod.name
        and (cause.reason == DIVERGED or (cause.reason == "NodeLost" and pod.silent_since))
    ):
        return False
    if pod.unschedulable and pod.follows and not any(other.holds_node for other in turn.observed.pods):
        return False  # it may go anywhere now, but the scheduler would not try it again for five minutes
    return not (turn.status.between_sessions and not pod.silent_since and ignores_its_session(turn, pod))


def warm(turn: Turn, pod: Pod) -> bool:
    return usable(turn, pod) and pod.silent_since is None and pod.agent is not None and pod.agent.warm


def warm_pods(turn: Turn) -> list[Pod]:
    return [pod for pod in turn.observed.pods if warm(turn, pod)]
