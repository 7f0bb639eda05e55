"""A TrainingJob's status, which is also the controller's only memory."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator

from rerail.protocol import Order, Way, way_of
from rerail.text import plain
from rerail_controller.spec import Model

Phase = Literal["Pending", "Queued", "Starting", "Running", "Recovering", "Suspended", "Succeeded", "Failed"]
Use = Literal["training", "startup", "checkpointing", "recovery", "redone", "waiting", "suspended"]
SessionState = Literal["none", "starting", "healing", "training", "stopping", "over"]
"""none: before the first session, and between two. stopping: told to pause, resize or finish. over: as the job is."""
JobText = Annotated[str, AfterValidator(plain)]
"""Text that may come from a job, and that kubectl prints as it is."""


class Member(Model):
    """A rank's pod, with the addresses of its trainer and its agent. An absent rank has no pod and no uid."""

    pod: str
    uid: str
    node: str | None = None
    address: str
    agent: str


class Understudies(Model):
    """The pod that runs the script ahead of the next session."""

    session: str
    members: list[Member]
    started: datetime
    failed: bool = False
    waits_at: JobText | None = None


class Newcomer(Model):
    """The pod that runs the script for an absent rank, while the others stand in."""

    rank: int
    member: Member


class Failure(Model):
    """Why a session or a job ended, and where."""

    reason: str
    message: JobText
    time: datetime
    rank: int | None = None
    pod: str | None = None
    node: str | None = None
    exit_code: int | None = None


class CheckpointStatus(Model):
    """A committed checkpoint."""

    name: str
    step: int
    time: datetime


class SessionSummary(Model):
    """One session: what it trained, and why it ended."""

    id: str
    started: datetime
    resumed_step: int | None = None
    last_step: int | None = None
    recovery_seconds: float | None = None
    training_seconds: float = 0
    checkpoint_seconds: float = 0
    notices: int = 0
    short: bool = False
    survivors: list[int] = []
    """In a healing, the ranks whose trainers went on."""
    absent: list[int] = []
    """The ranks that the survivors stood in for."""
    waited_because: JobText | None = None
    """Why the survivors waited for the lost ranks, and did not stand in."""
    joins: bool = False
    """Whether it followed a sound session, only to take newcomers in."""
    killed_newcomers: int = 0
    not_healed: JobText | None = None
    """Why it began from a checkpoint, if the session before it had ended in a fault."""
    ended: datetime | None = None
    reason: str | None = None
    message: JobText | None = None

    @property
    def way(self) -> Way | None:
        return way_of(self.survivors, self.joins, self.waited_because, self.not_healed)

    @property
    def mended_by(self) -> str | None:
        """Its way, with the reason if that is not standing in."""
        return ": ".join(filter(None, [self.way, self.waited_because or self.not_healed])) or None


class Condition(Model):
    """A fact about the job that `kubectl wait` can wait for."""

    type: str
    status: Literal["True", "False"]
    reason: str
    message: JobText = ""
    last_transition_time: datetime


class Status(Model):
    """Where a job stands."""

    phase: Phase = "Pending"
    """Pending, Queued, Starting, Running, Recovering, Suspended, Succeeded or Failed."""
    message: JobText = ""
    """What the job is waiting for, or why it failed."""
    conditions: list[Condition] = []
    """Running, Succeeded, Failed and CheckpointFailing, and kstatus's Reconciling and Stalled."""
    ready: str = ""
    """Workers that are warm, of those wanted."""
    workers: int = 0
    """How many workers the newest session has: fewer than wanted under `minWorkers` and while some stand in."""
    step: int = 0
    """Steps trained, over all stages."""
    total_steps: int | None = None
    """The step at which the current stage ends, if known."""
    progress: str = ""
    """`step` and `totalSteps` as text."""
    loss: str = ""
    """The epoch's running mean."""
    step_seconds: dict[str, float] = {}
    """What a step of rank 0's costs in input, compute, exchange, validation and callbacks: the session's means."""
    not_finite: JobText | None = None
    """While the weights are NaN or infinite: from which step on, and the command that goes back."""
    checkpoint: CheckpointStatus | None = None
    """The last commit that the controller has acknowledged."""
    session: str | None = None
    """The newest session's id."""
    members: list[Member] = []
    """The newest session's pods, by rank."""
    order: Order | None = None
    """What the newest session's agents are told, until it ends."""
    sessions: list[SessionSummary] = []
    """The last ten sessions, and why each ended."""
    restarts: int = 0
    """How often a session was ended by a failure or by the loss of a pod."""
    causes: dict[str, int] = {}
    """The restarts, by cause."""
    healings: int = 0
    """How often the survivors went on instead, so that no checkpoint was needed."""
    recoveries: dict[str, int] = {}
    """The recoveries by their way: standing in, waiting or restart."""
    fallbacks: int = 0
    """Damaged checkpoints that a resume passed over."""
    steps_lost: int = 0
    """Steps that had to be made again."""
    failures: int = 0
    """Failures since the last new checkpoint, which count against `backoffLimit`."""
    first_failure: Failure | None = None
    """The first failure since the last new checkpoint."""
    last_failure: Failure | None = None
    """The cause of the last restart. In a Failed job, the first cause."""
    seconds: dict[Use, float] = {}
    """Where the job's time has gone. Each second counts once."""
    start_time: datetime | None = None
    """When the controller first saw the job."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    export: str | None = None
    """Where the model of a job that has succeeded is: a URL, or `pvc://CLAIM/PATH`."""

    observed_generation: int = 0
    edition: str = ""
    update_time: datetime | None = None
    spending: Use = "waiting"
    understudies: Understudies | None = None
    newcomers: list[Newcomer] = []
    no_room_for_understudies: str | None = None
    retry_time: datetime | None = None
    short_since: datetime | None = None
    failed_starts: list[str] = []
    failed_spares: int = 0
    spare_time: datetime | None = None
    avoided_nodes: dict[str, datetime] = {}
    silences: list[datetime] = []
    slow_rank: int | None = None
    selector: str = ""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def absent(self) -> list[int]:
        return [rank for rank, member in enumerate(self.members) if not member.uid]

    @property
    def present(self) -> list[int]:
        return [rank for rank, member in enumerate(self.members) if member.uid]

    @property
    def session_state(self) -> SessionState:
        """The newest session's state.
        It is derived from fields that every release stores, so an upgrade can read it."""
        if self.order is None or self.order == "exit":
            return "over" if self.order else "none"
        if self.order in ("pause", "resize", "finish"):
            return "stopping"
        if self.sessions[-1].survivors and self.sessions[-1].resumed_step is None:
            return "healing"
        return "training" if self.phase == "Running" else "starting"

    @property
    def between_sessions(self) -> bool:
        return self.session_state == "none"

    @property
    def export_problem(self) -> str:
        """What keeps a job that has succeeded from having its whole model in `export/`, if anything."""
        return self.message.partition("; ")[2] if self.phase == "Succeeded" else ""
