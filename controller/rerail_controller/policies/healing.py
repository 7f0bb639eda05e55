"""Whether a session goes on from the state that the last one's trainers hold, or restarts from a checkpoint."""

from collections.abc import Sequence

from rerail_controller.model import Event, Pod, Turn
from rerail_controller.policies import health
from rerail_controller.status import SessionSummary

UNHEALED = "NotHealed"
"""Why a session ends whose healing has not come off."""
_LOSSES = ("Killed", "Frozen", "OutOfMemory", "PodDeleted", "PodFailed", "NodeLost", "PeerLost")
_DISTRUSTED = {
    "ScriptFailed": "the script had raised",
    health.DIVERGED: "the workers held different values",
    "Hung": "a rank had hung",
    "ExitedEarly": "a rank had left the script",
}


def plan(turn: Turn, pods: list[Pod], session: SessionSummary) -> None:
    """For a session of these pods that is about to follow the status's newest."""
    session.survivors, session.not_healed = _survivors(turn, pods)
    if session.not_healed and any(it.resumed_step is not None for it in turn.status.sessions):
        message = f"every rank starts again from the last checkpoint, because {session.not_healed}"
        turn.events.append(Event(UNHEALED, message))


def is_pending(turn: Turn) -> bool:
    """Whether survivors hold steps in memory that can be saved only once a healing has made the group whole."""
    if not turn.status.between_sessions:
        return turn.status.session_state == "healing"
    survivors, _ = _survivors(turn, [pod if pod and health.usable(turn, pod) else None for pod in turn.members()])
    return bool(survivors)


def _survivors(turn: Turn, pods: Sequence[Pod | None]) -> tuple[list[int], str | None]:
    """The ranks whose trainers can go on after a fault, or else why none can."""
    status = turn.status
    if status.phase != "Recovering" or not status.sessions or len(status.members) < 2:
        return [], None
    last = status.sessions[-1]
    if last.reason == UNHEALED:
        return [], last.message
    if last.reason not in _LOSSES:
        return [], _DISTRUSTED.get(last.reason or "", "the workers' state could not be trusted")
    if sum(bool(it.survivors) and it.resumed_step is None for it in status.sessions[-2:]) == 2:
        return [], "a rank was lost in each of two healings in a row"
    if len(pods) != len(status.members):
        return [], "the number of workers has changed"
    obstacles = _obstacles(turn, pods, last)
    survivors = [rank for rank, it in obstacles.items() if not it]
    return survivors, None if survivors else next(iter(obstacles.values()), "no trainer has survived")


def _obstacles(turn: Turn, pods: Sequence[Pod | None], last: SessionSummary) -> dict[int, str]:
    """For each rank whose trainer still runs, why it cannot go on. Empty if it can.

    One that was told to pause can, and the healed group then makes that pause.
    """
    obstacles = {}
    for rank, (pod, member) in enumerate(zip(pods, turn.status.members, strict=True)):
        agent = pod.agent if pod and pod.uid == member.uid else None
        # A survivor that has not heard of the last healing yet is as good as one that has.
        if agent and (agent.session == last.id or rank in last.survivors):
            if agent.order not in ("train", "handover", "leave", "pause"):
                obstacles[rank] = "the workers were told to stop"
            elif not agent.exit or agent.exit.kind == "peer":
                obstacles[rank] = agent.progress.no_healing
    return obstacles


def can_do_without(turn: Turn, leaving: list[Pod]) -> bool:
    """Whether the other members could heal, once these have left. Not if a healing has lately failed."""
    status, staying = turn.status, [pod for pod in turn.members() if pod and pod not in leaving]
    if len(status.members) != turn.job.controls.workers or any(it.reason == UNHEALED for it in status.sessions):
        return False
    return bool(staying) and all(it.agent and not it.agent.progress.no_healing for it in staying)


def note_training(turn: Turn, session: SessionSummary) -> None:
    """The session's ranks have come together."""
    turn.status.healings += 1
    new = [str(rank) for rank in range(len(turn.status.members)) if rank not in session.survivors]
    who = (
        f"rank{'s' * (len(new) > 1)} {', '.join(new)} took the state from the others"
        if new
        else "all ranks have stayed"
    )
    turn.events.append(Event("Healed", f"{who}, so no checkpoint was needed"))
