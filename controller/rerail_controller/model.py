"""What a decision is made from, and what it yields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from rerail.protocol import AgentState, Assignment
from rerail.text import plain
from rerail_controller.spec import Controls
from rerail_controller.status import Failure, Status


@dataclass(frozen=True)
class Job:
    """What a decision needs of a TrainingJob."""

    name: str
    uid: str
    controls: Controls
    generation: int = 1
    revision: str = ""
    """The revision of the part of the spec that pods are made from."""
    edition: str = ""
    """What the status must hold before a pod is made, so that a later edit back to this spec counts as new."""
    status_interval: timedelta = timedelta(seconds=10)
    """How often mere progress is written."""
    annotations: Mapping[str, str] = field(default_factory=dict)
    export: str | None = None
    """Where its model will be."""
    understudy: bool = False


@dataclass(frozen=True)
class Ending:
    """How a pod's agent ended, as the back end saw it."""

    reason: str
    message: str = ""
    code: int | None = None
    disrupted: bool = False
    """Whether the cluster ended the pod, as in an eviction, and not a fault of the pod's own."""


@dataclass(frozen=True)
class Pod:
    """A worker's pod, or its local process, with what its agent last said."""

    name: str
    uid: str
    created: datetime
    revision: str = ""
    node: str | None = None
    host: str | None = None
    agent_port: int = 0
    in_cluster: bool = True
    rank_label: int | None = None
    ready: bool = True
    """False once its node is lost, or its agent fails the kubelet's probe."""
    started: datetime | None = None
    """When its container began to run."""
    copying_since: datetime | None = None
    """Since when an init container has been copying rerail into it, if it still is."""
    probed: bool = False
    """Whether its agent passed the kubelet's last probe. Unlike `ready`, that stays so when its node is lost."""
    waiting: str | None = None
    """Why it does not run yet."""
    unschedulable: bool = False
    """Whether the scheduler has tried it and found no room. One that a gate holds back has not been tried."""
    room_coming: bool = False
    """Whether a node is being added, or other pods are being preempted, for it."""
    unclaimed_since: datetime | None = None
    """Since when it has had a node, if that node's kubelet has not yet reported on it."""
    follows: bool = False
    """Whether it must share a node with the job's other pods, and some had a node when it was made."""
    grouped: bool = False
    """Whether it is in a gang scheduler's PodGroup."""
    queue: str | None = None
    """The Kueue queue that admits this pod by itself, and not with its job."""
    of_queued_job: bool = False
    """Whether its job named a Kueue queue when it was made."""
    deadline: datetime | None = None
    """When it will be killed, if it is being deleted."""
    forced: bool = False
    """Whether its deletion no longer waits for its kubelet."""
    ended: Ending | None = None
    lingering: bool = False
    """Whether a sidecar outlives the agent."""
    cpu_limit: str | None = None
    memory_limit: str | None = None
    agent: AgentState | None = None
    """The last state heard."""
    silent_since: datetime | None = None
    """Since when the agent has not answered."""

    @property
    def leaving(self) -> bool:
        return self.deadline is not None or bool(self.agent and self.agent.leaving)

    @property
    def holds_node(self) -> bool:
        """Whether the scheduler counts it on a node, as it does one that is being deleted."""
        return bool(self.node) and (not self.ended or self.lingering)

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in (self.host or "") else f"{self.host}:{port}"


@dataclass(frozen=True)
class Observed:
    """All that is known of a job at one moment."""

    status: Status
    pods: tuple[Pod, ...] = ()
    obstacle: str | None = None
    """Why pods cannot be made just now."""
    refusal: str | None = None
    """Why the job cannot run as it is written."""
    queued: str | None = None
    """Why its queue does not let it have pods."""


@dataclass(frozen=True)
class Event:
    """Something that the user is told, as a Kubernetes event or a line of output."""

    reason: str
    message: str
    warning: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", plain(self.message))  # it may quote a job, and kubectl prints it as it is


@dataclass(frozen=True)
class Actions:
    """What a back end must do. `status` must be stored first. The rest can be done twice without harm."""

    status: Status
    events: tuple[Event, ...] = ()
    create: tuple[str, ...] = ()
    delete: tuple[Pod, ...] = ()
    force: tuple[Pod, ...] = ()
    """Pods that are being deleted, and whose kubelet is not to be waited for."""
    assign: tuple[tuple[Pod, Assignment], ...] = ()
    label: tuple[tuple[Pod, int | None], ...] = ()
    delete_job: bool = False


@dataclass
class Turn:
    """One decision in the making. Policies read the first three fields and fill in the last two."""

    job: Job
    observed: Observed
    now: datetime
    status: Status
    events: list[Event] = field(default_factory=list)

    def members(self) -> list[Pod | None]:
        """The newest session's pods by rank, with None for one that is gone."""
        pods = {pod.uid: pod for pod in self.observed.pods}
        return [pods.get(member.uid) for member in self.status.members]

    def agents(self) -> dict[int, AgentState]:
        """The states of the members' agents that have taken the newest session, by rank."""
        states = {rank: pod.agent for rank, pod in enumerate(self.members()) if pod and pod.agent}
        return {rank: state for rank, state in states.items() if state.session == self.status.session}

    def failure(self, reason: str, message: str, rank: int | None = None, code: int | None = None) -> Failure:
        member = None if rank is None else self.status.members[rank]
        where = {"rank": rank, "pod": member.pod, "node": member.node} if member else {}
        return Failure.model_validate(
            {"reason": reason, "message": message, "time": self.now, "exit_code": code, **where}
        )
