"""Whether the running session is over, and the first cause if it is."""

from dataclasses import dataclass
from typing import Literal

from rerail import kit
from rerail.protocol import AgentState, session_number
from rerail_controller.model import Pod, Turn
from rerail_controller.policies import healing, health
from rerail_controller.status import Failure

_CAUSE_WAIT_SECONDS = 3.0
_SHORTEST_HANG_SECONDS = 120.0
_HANG_FACTOR, _START_FACTOR = 10, 3
_LONGEST_PAUSE_SECONDS = 3600.0

_EXITS = {
    "refused": "Refused",
    "raised": "ScriptFailed",
    "oom": "OutOfMemory",
    "killed": "Killed",
    "frozen": "Frozen",
    "diverged": health.DIVERGED,
}
CAUSES = (
    *("ScriptFailed", "OutOfMemory", "Killed", "Frozen", "Hung", "ExitedEarly", "PeerLost", health.DIVERGED),
    *("PodDeleted", "PodFailed", "NodeLost", "NotTaken", "StatusLost"),
)
"""The causes by which restarts are counted."""


@dataclass(frozen=True)
class Verdict:
    """Why a session is over, and whether that counts against the job."""

    kind: Literal["planned", "disrupted", "failed", "fatal"]
    """planned: paused for the user. disrupted: not the job's fault. failed: counts against the limit."""
    cause: Failure


def diagnose(turn: Turn) -> Verdict | None:
    agents = turn.agents()
    paused = any(agent.exit and agent.exit.kind == "paused" for agent in agents.values())
    return (
        _trainer_failure(turn, agents)
        or _lost_pod(turn)
        or _unhealed(turn, agents)
        or _early_exit(turn, agents)
        or (_pause(turn, agents) if paused else _lost_touch(turn, agents) or _hang(turn, agents))
    )


def _trainer_failure(turn: Turn, agents: dict[int, AgentState]) -> Verdict | None:
    ended = [
        (rank, agent.exit, agent.exit_seconds)
        for rank, agent in agents.items()
        if agent.exit and agent.exit.kind in _EXITS
    ]
    if not ended:
        return None
    rank, how, _ = max(ended, key=lambda ending: ending[2])  # the one that ended longest ago
    pod, message = turn.members()[rank], how.message
    if how.kind == "killed" and pod and pod.leaving:
        return Verdict("disrupted", turn.failure("PodDeleted", f"pod {pod.name} was deleted", rank))
    again = how.kind == "diverged" and any(session.reason == health.DIVERGED for session in turn.status.sessions)
    return Verdict(
        "fatal" if how.kind == "refused" or again else "failed", turn.failure(_EXITS[how.kind], message, rank, how.code)
    )


def pod_failure(turn: Turn, pod: Pod, rank: int | None) -> Verdict:
    assert pod.ended
    if pod.leaving or pod.ended.disrupted:
        what = f"ended: {pod.ended.reason} {pod.ended.message}".strip() if pod.ended.disrupted else "was deleted"
        return Verdict("disrupted", turn.failure("PodDeleted", f"pod {pod.name} {what}", rank))
    if pod.ended.reason == "OOMKilled":
        limit = f" (its limit is {pod.memory_limit})" if pod.memory_limit else ""
        message = f"pod {pod.name} ran out of memory{limit}"
        return Verdict("failed", turn.failure("OutOfMemory", message, rank, pod.ended.code))
    if pod.ended.code == kit.UNFIT_IMAGE and pod.ended.message:
        message = f"the worker's image cannot train: {pod.ended.message.strip()}"
        return Verdict("fatal", turn.failure("Refused", message, rank, pod.ended.code))
    if pod.ended.reason == "Frozen":
        return Verdict("failed", turn.failure("Frozen", "its agent gave no sign of life", rank))
    message = f"pod {pod.name} ended ({pod.ended.reason}, status {pod.ended.code})\n{pod.ended.message}".strip()
    return Verdict("failed", turn.failure("PodFailed", message, rank, pod.ended.code))


def _lost_pod(turn: Turn) -> Verdict | None:
    session, absent = turn.status.session or "0", turn.status.absent
    for rank, pod in enumerate(turn.members()):
        if rank in absent:
            continue
        taken = pod and pod.agent and pod.agent.session
        if pod is None or (pod.leaving and pod.agent and taken != session):
            return Verdict(
                "disrupted", turn.failure("PodDeleted", f"pod {turn.status.members[rank].pod} was deleted", rank)
            )
        if pod.ended:
            return pod_failure(turn, pod, rank)
        if health.cut_off(turn, pod):
            return Verdict("disrupted", turn.failure("NodeLost", f"pod {pod.name} on {pod.node} does not answer", rank))
        if taken and taken != session and session_number(taken) >= session_number(session):
            return Verdict("disrupted", turn.failure("StatusLost", f"pod {pod.name} is in session {taken}", rank))
        if not pod.silent_since and health.ignores_its_session(turn, pod):
            return Verdict("failed", turn.failure("NotTaken", f"pod {pod.name} does not take its assignment", rank))
    return None


def _unhealed(turn: Turn, agents: dict[int, AgentState]) -> Verdict | None:
    """Ends a healing that has failed or hangs, as when a newcomer's script waits for a lock that a survivor holds."""
    session, limit = turn.status.sessions[-1], _hang_limit(turn, list(agents.values()))
    script_limit = max(_SHORTEST_HANG_SECONDS, limit, _START_FACTOR * turn.status.seconds.get("startup", 0))
    for rank, state in agents.items():
        if state.exit and state.exit.kind == "unhealed":
            return Verdict("disrupted", turn.failure(healing.UNHEALED, state.exit.message, rank))
        if session.survivors and session.resumed_step is None and not state.storage:
            survives, activity = rank in session.survivors, state.progress.activity
            on_its_way, seconds = (activity != "restoring", limit) if survives else (activity == "script", script_limit)
            if on_its_way and state.silent_seconds >= seconds:
                message = f"it has not come to the healing in {seconds:.0f} s"
                return Verdict("disrupted", turn.failure(healing.UNHEALED, message, rank))
    return None


def _early_exit(turn: Turn, agents: dict[int, AgentState]) -> Verdict | None:
    most = max((agent.progress.calls for agent in agents.values()), default=0)
    for rank, state in agents.items():
        if state.exit and state.exit.kind == "finished" and state.progress.calls < most:
            message = "exited 0 while the other ranks wait for it: every rank must make every fit and evaluate call"
            return Verdict("failed", turn.failure("ExitedEarly", message, rank, 0))
    return None


def _pause(turn: Turn, agents: dict[int, AgentState]) -> Verdict | None:
    waited = max(agent.exit_seconds for agent in agents.values())
    if turn.status.order != "leave" and not (0 in agents and agents[0].exit) and waited < _CAUSE_WAIT_SECONDS:
        return None  # rank 0's last state holds the commit
    for rank, pod in enumerate(turn.members()):
        if pod and pod.leaving:
            return Verdict("disrupted", turn.failure("PodDeleted", f"pod {pod.name} was deleted", rank))
    return Verdict("planned", turn.failure("Paused", "paused at a checkpoint"))


def _lost_touch(turn: Turn, agents: dict[int, AgentState]) -> Verdict | None:
    """Blames a lost connection only after a wait, since the failure behind it usually shows within moments."""
    for rank, state in agents.items():
        if state.exit and state.exit.kind == "peer" and state.exit_seconds >= _CAUSE_WAIT_SECONDS:
            silent = any(pod and pod.silent_since for pod in turn.members())
            return Verdict("disrupted" if silent else "failed", turn.failure("PeerLost", state.exit.message, rank))
    return None


def _hang_limit(turn: Turn, states: list[AgentState]) -> float:
    longest = max((state.longest_silence for state in states), default=0)
    return turn.job.controls.hang_timeout_seconds or max(_SHORTEST_HANG_SECONDS, _HANG_FACTOR * longest)


def _hang(turn: Turn, agents: dict[int, AgentState]) -> Verdict | None:
    states = list(agents.values())
    if len(states) < len(turn.status.present) or any(
        state.exit or state.progress.activity == "script" for state in states
    ):
        return None
    limit = _hang_limit(turn, states)
    if not all(state.progress.activity == "training" and state.progress.steps_done for state in states):
        limit = max(_LONGEST_PAUSE_SECONDS, limit)  # start-up, validation, callbacks and saves may be slow
    if min(state.silent_seconds for state in states) < limit:
        return None
    rank = next((rank for rank, agent in agents.items() if not agent.waiting), None)
    stacks = agents[rank or 0].stacks
    what = "made no progress" if rank is not None else "all ranks waited inside TensorFlow"
    return Verdict("failed", turn.failure("Hung", f"{what} for {limit:.0f} s, at:\n{stacks}".rstrip(), rank))
