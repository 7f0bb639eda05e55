"""What follows a loss: the survivors stand in, or they wait for the lost ranks, or all restart from a checkpoint."""

import math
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
    """Notes in `session`, which is about to begin on these pods, which ranks survive into it or why none does."""
    session.survivors, session.not_healed = _survivors(turn, pods)
    if session.survivors:
        session.waited_because = why_wait(turn, session.survivors) or "the lost ranks' pods were ready"
    elif session.not_healed and any(earlier.resumed_step is not None for earlier in turn.status.sessions):
        _count(turn, session)
        message = f"every rank starts again from the last checkpoint, because {session.not_healed}"
        turn.events.append(Event(UNHEALED, message))


def stand_ins(turn: Turn) -> list[int]:
    """After a loss, the ranks that can train on at once without the others."""
    survivors = _survivors_in_place(turn)
    return survivors if survivors and not why_wait(turn, survivors) else []


def _survivors_in_place(turn: Turn) -> list[int]:
    return _survivors(turn, [pod if pod and health.usable(turn, pod) else None for pod in turn.members()])[0]


def why_wait(turn: Turn, survivors: Sequence[int]) -> str | None:
    """Why these survivors cannot stand in for the other ranks, or None if they can."""
    members = turn.members()
    states = [pod.agent.progress for rank in survivors if (pod := members[rank]) and pod.agent]
    if 0 not in survivors:
        return "rank 0 writes the script's files"
    if len(survivors) == len(members):
        return None
    if reason := next(filter(None, (state.no_standing_in for state in states)), None):
        return reason
    if any(state.most_slices < math.ceil(state.slices / len(survivors)) for state in states):
        return "the others lack the memory for the lost slices"
    return None


def is_pending(turn: Turn) -> bool:
    """Whether survivors hold steps in memory that can be saved only once a healing has made the group whole."""
    if not turn.status.between_sessions:
        return turn.status.session_state == "healing" and not turn.status.sessions[-1].joins
    return bool(_survivors_in_place(turn))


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
    if sum(bool(session.waited_because) and session.resumed_step is None for session in status.sessions[-2:]) == 2:
        return [], "a rank was lost in each of two healings in a row"
    if len(pods) != len(status.members):
        return [], "the number of workers has changed"
    obstacles = _obstacles(turn, pods, last)
    survivors = [rank for rank, obstacle in obstacles.items() if not obstacle]
    return survivors, None if survivors else next(iter(obstacles.values()), "no trainer has survived")


def _obstacles(turn: Turn, pods: Sequence[Pod | None], last: SessionSummary) -> dict[int, str]:
    """For each rank whose trainer still runs, why it cannot go on. Empty if it can.

    One that was told to pause can, and the healed group then makes that pause.
    """
    obstacles = {}
    for rank, (pod, member) in enumerate(zip(pods, turn.status.members, strict=True)):
        agent = pod.agent if pod and pod.uid == member.uid else None
        if agent and last.survivors and rank not in last.survivors and agent.progress.resumed_step is None:
            continue  # a newcomer that has not taken the state yet
        # A survivor that has not heard of the last healing yet is as good as one that has.
        if agent and (agent.session == last.id or rank in last.survivors):
            if agent.order not in ("train", "handover", "go", "leave", "pause"):
                obstacles[rank] = "the workers were told to stop"
            elif not agent.exit or agent.exit.kind == "peer":
                obstacles[rank] = agent.progress.no_healing
    return obstacles


def can_do_without(turn: Turn, leaving: list[Pod]) -> bool:
    """Whether the other members could heal, once these have left. Not if a healing has lately failed."""
    status, staying = turn.status, [pod for pod in turn.members() if pod and pod not in leaving]
    if len(status.members) != turn.job.controls.workers or any(
        session.reason == UNHEALED for session in status.sessions
    ):
        return False
    return bool(staying) and all(pod.agent and not pod.agent.progress.no_healing for pod in staying)


def can_stand_in_for(turn: Turn, leaving: list[Pod]) -> bool:
    members = turn.members()
    staying = {rank: agent for rank, agent in turn.agents().items() if members[rank] not in leaving}
    if len(staying) + len(leaving) < len(turn.status.present) or turn.status.session_state != "training":
        return False
    return not (any(agent.progress.no_healing for agent in staying.values()) or why_wait(turn, list(staying)))


def named(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _count(turn: Turn, session: SessionSummary) -> None:
    assert session.way
    turn.status.recoveries[session.way] = turn.status.recoveries.get(session.way, 0) + 1


def note_training(turn: Turn, session: SessionSummary) -> None:
    """Counts and announces a healing or a joining, once the session's ranks train together."""
    new = [rank for rank in turn.status.present if rank not in session.survivors]
    if session.joins:
        turn.events.append(Event("Joined", f"{named(new)} joined at step {session.resumed_step}"))
        return
    turn.status.healings += 1
    _count(turn, session)
    if session.absent:
        turn.events.append(Event("StandingIn", f"the others stand in for {named(session.absent)}, and train on"))
        return
    who = f"{named(new)} took the state from the others" if new else "all ranks have stayed"
    why = f"; they waited, because {session.waited_because}" if new else ""
    turn.events.append(Event("Healed", f"{who}, so no checkpoint was needed{why}"))
