"""Which pods can be used, and which are lost."""

from datetime import timedelta

from rerail_controller.model import Pod, Turn

_CONFIRMED_AFTER = timedelta(seconds=10)
_NOT_READY_AFTER = timedelta(seconds=20)
_ALONE_AFTER = timedelta(seconds=30)


def cut_off(turn: Turn, pod: Pod) -> bool:
    """Silence alone is not enough, since the fault may be the controller's own. Somebody else must see it too."""
    if pod.silent_since is None or pod.ended:
        return False
    silence = turn.now - pod.silent_since
    if not pod.ready and silence >= _NOT_READY_AFTER:
        return True
    heard = [other.agent for other in turn.observed.pods if other.agent and other.silent_since is None]
    ranks = {rank for rank, member in enumerate(turn.status.members) if member.uid == pod.uid}
    if any(it.session == turn.status.session and ranks & set(it.unreachable_ranks) for it in heard):
        return silence >= _CONFIRMED_AFTER
    # A pod that is not training has no peers to ask, and replacing it tears nothing down.
    return bool(heard) and not (ranks and turn.status.order) and silence >= _ALONE_AFTER


def usable(turn: Turn, pod: Pod) -> bool:
    """Whether it is, or may become, a worker of the next session."""
    return not (pod.leaving or pod.ended or pod.revision != turn.job.revision or cut_off(turn, pod))


def warm(turn: Turn, pod: Pod) -> bool:
    return usable(turn, pod) and pod.silent_since is None and pod.agent is not None and pod.agent.warm


def warm_pods(turn: Turn) -> list[Pod]:
    return [pod for pod in turn.observed.pods if warm(turn, pod)]
