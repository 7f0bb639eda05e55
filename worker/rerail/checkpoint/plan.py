"""What a stage does with the checkpoints that earlier sessions have left, and what an edit since means. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rerail.errors import RerailError
from rerail.feeds.position import Position
from rerail.protocol import Notice
from rerail.rundir.records import Arguments, Call, Manifest, SessionRecord

_INPUT_ARGUMENTS = {"batch_size", "data_size", "steps_per_epoch"}
_SESSION_EDITS = {
    "code": "changed code",
    "args": "the arguments {new}, not {old}",
    "seed": "seed {new}, not {old}",
    "workers": "{new} workers, not {old}: the batches stay the same, the last bits do not",
    "slices": "{new} slices, not {old}: the batches stay the same, the last bits do not",
    "versions": "{new}, not {old}: the last bits may differ",
}


@dataclass(frozen=True)
class StageCall:
    """A stage as the script asks for it in this session."""

    stage: int
    step: int
    """Where the stages before it have ended."""
    arguments: Arguments
    workers: int
    sharded_input: bool
    """Whether each rank reads data of its own, which another number of workers divides differently."""
    work: Call | None = None
    """With its model, where that can be compared with the checkpoint's."""
    other_data: Sequence[str] = ()
    """The names of the inputs that are not those of the checkpoint."""


@dataclass(frozen=True)
class ResumePlan:
    """What to do with a stage."""

    action: Literal["start", "repeat", "skip", "resume"]
    """start: it is new. repeat: a later stage has a checkpoint and this one has none, as it made no step or an
    exception ended it, so it runs again unsaved. skip: it has finished, so restore its end. resume: go on with it."""
    edited: frozenset[str] = frozenset()
    """The arguments that differ from the checkpoint's."""
    restart_input_at: Position | None = None
    """Set if the saved place in the input has lost its meaning."""
    notices: tuple[Notice, ...] = ()
    last_step: int | None = None
    """For a stage that is repeated, a step that it did not get past before."""


def plan_resume(call: StageCall, manifests: Mapping[int, Manifest], position: Position | None) -> ResumePlan:
    """`manifests` has the checkpoint of each stage that has one, and `position` is where this stage's had its input.

    Raises `RerailError` for an edit that cannot be followed.
    """
    if not (saved := manifests.get(call.stage)):
        later = [manifests[stage] for stage in sorted(manifests) if stage > call.stage]
        return ResumePlan("repeat", last_step=later[0].first_step) if later else ResumePlan("start")
    assert position
    resharded = call.sharded_input and saved.workers != call.workers
    edited = frozenset(key for key, value in call.arguments.items() if value != saved.plan.get(key))
    edited -= {"data_size"} if resharded else set()
    edits = ", ".join(f"{key} {saved.plan.get(key)} -> {call.arguments[key]}" for key in sorted(edited))

    now, before = call.work, saved.calls[-1]
    if now and before and before.model != now.model and before.model.split()[:1] == now.model.split()[:1]:  # one Keras
        edits = ", ".join(filter(None, [edits, "other settings of the model's layers"]))
    if not edited & _INPUT_ARGUMENTS:
        edits = ", ".join(filter(None, [edits, *(f"other {name}" for name in call.other_data)]))
    if saved.first_step != call.step:
        raise RerailError(
            f"a stage with no checkpoint ran again and ended at step {call.step}, not {saved.first_step}, so stage "
            f"{call.stage + 1} cannot go on from its checkpoint: start again with `rerail run --fresh`"
        )

    extended = call.stage == max(manifests) and _epochs(call.arguments) > _epochs(saved.plan)
    if saved.finished and not extended:
        if edits:
            raise RerailError(
                f"stage {call.stage + 1} has finished, and its arguments have changed since ({edits}): "
                "undo the edit, or start again with `rerail run --fresh` or another directory"
            )
        return ResumePlan("skip")

    restart, messages = None, [f"resuming with {edits}"] if edits else []
    if resharded and position.index:
        restart = position.start_of(position.number + 1)
        lost = f", and epoch {saved.epoch + 1} starts again" if position.batch else ""
        messages.append(f"the shards have changed, so a new pass over them begins{lost}")
    elif edited & _INPUT_ARGUMENTS:
        restart = position.start_of(position.number)
        messages.append(f"the input has changed, so epoch {saved.epoch + 1} starts again")
    return ResumePlan("resume", edited, restart, tuple(Notice(reason="Edited", message=text) for text in messages))


def _epochs(arguments: Arguments) -> int:
    return int(arguments.get("epochs") or 0)


def session_edits(before: SessionRecord, now: SessionRecord) -> list[str]:
    """What the user must be told has changed since the session before. None of it stops a resume."""
    pairs = {field: (getattr(before, field), getattr(now, field)) for field in _SESSION_EDITS}
    if before.slices or now.slices:  # the last bits then follow from the slices, whatever the number of workers
        pairs |= {"workers": (None, None), "slices": (before.slices or before.workers, now.slices or now.workers)}
    return [
        f"resuming with {_SESSION_EDITS[field].format(old=old, new=new)}"
        for field, (old, new) in pairs.items()
        if old not in (None, {}) and old != new
    ]
