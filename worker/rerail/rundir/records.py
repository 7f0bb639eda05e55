"""The JSON records of a run directory. Each carries its format version and a checksum of itself."""

import hashlib
import json
from dataclasses import field
from typing import Annotated, Literal, Self

from rerail import typed
from rerail.aliases import Json
from rerail.errors import DamagedError, RerailError, TornError
from rerail.protocol import CheckpointId, SessionId
from rerail.rundir.names import CheckpointName
from rerail.typed import Typed

FORMAT = 1

FileName = Annotated[str, r"[a-z][a-z0-9.-]*"]  # no separators: a manifest cannot point outside
Arguments = dict[str, float | int | str | None]
"""Those of a stage's arguments whose edit matters, by name."""
OwnSeed = Literal["keras", "tensorflow"]
"""Whose global seed counts as the script's own, and so orders the data. Setting Keras's sets TensorFlow's too."""


def _seal(body: dict[str, Json]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


class Record(Typed):
    """A JSON file that carries its own checksum."""

    format: int = FORMAT

    def encode(self) -> bytes:
        body = self.to_data()
        return json.dumps({**body, "sha256": _seal(body)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, path: str) -> Self:
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            raise TornError(f"{path} is cut short, or not JSON") from None
        # The seal comes first, so that a flipped bit in the version reads as damage.
        if not isinstance(body, dict) or body.pop("sha256", None) != _seal(body):
            raise DamagedError(f"{path} does not match its checksum")
        if isinstance(body.get("format"), int) and body["format"] > FORMAT:
            raise RerailError(
                f"{path} has format {body['format']} and this rerail reads up to {FORMAT}: upgrade rerail"
            )
        try:
            return typed.read(cls, body)
        except typed.InvalidError as error:
            raise DamagedError(f"{path} has an invalid {error.field}") from None


class Ancestor(Typed):
    """An earlier session, which counts only up to the step that its child resumed from."""

    session: SessionId
    step: int


class SessionRecord(Record):
    """What a session resumed from, and what it ran."""

    session: SessionId
    run_id: str
    created: float
    root: int
    """The number of the session that began this line of descent."""
    ancestors: tuple[Ancestor, ...] = ()
    """Newest first. The first names the checkpoint that this session resumed from."""
    workers: int | None = None
    """None in the record of a fresh start or a rollback, which trains nothing."""
    slices: int | None = None
    """None if there is one for each worker."""
    job: str | None = None
    """The id of the TrainingJob, or of the `rerail run`, that began it."""
    seed: int | None = None
    own_seed: OwnSeed = "keras"
    threads: int | None = None
    args: tuple[str, ...] | None = None
    code: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    take_over: bool = False
    """Whether `model.fit` meant `rerail.fit`."""


class FileRecord(Typed):
    """A file's size and checksum."""

    size: int
    sha256: str


class Call(Typed):
    """What tells the call that made a stage from the script's other calls."""

    statements: tuple[int, ...]
    """A checksum of each of the script's statements that led to it."""
    rounds: int
    """A checksum of the variables of the loops around it."""
    model: str
    """The version of Keras, and a checksum of the model's design."""
    data: int
    """A checksum of some rows, if they were given as arrays."""
    initial_epoch: int
    epochs: int
    iterations: int
    """The optimizer's count of steps, at the call."""


class Manifest(Record):
    """What makes a checkpoint count. It is written after all its files."""

    session: SessionId
    step: int
    stage: int
    first_step: int | None = None
    """The step at which its stage began."""
    epoch: int
    batch: int
    finished: bool
    """Whether this is the state in which its stage ended."""
    workers: int
    created: float
    finite: bool = True
    """Whether the weights and the optimizers' variables are."""
    spoilt_step: int | None = None
    """If the weights are NaN or infinite, the first step after which they were found so."""
    logs: dict[str, float] = field(default_factory=dict)
    """The last whole epoch's metrics."""
    plan: Arguments = field(default_factory=dict)
    """The stage's arguments, by which an edit is noticed."""
    earlier: tuple[CheckpointId, ...] = ()
    """The last checkpoint of each earlier stage that has one."""
    calls: tuple[Call | None, ...] = ()
    """Those of the stages up to its own, where they are known."""
    files: dict[FileName, FileRecord] = field(default_factory=dict)

    @property
    def name(self) -> CheckpointName:
        return CheckpointName.of(self.step, self.session)
