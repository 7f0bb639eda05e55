"""MLflow and Weights & Biases: one run, which rank 0 logs to, and each metric once."""

import contextlib
import functools
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from rerail.frameworks.replacement import Replacement
from rerail.outside.course import Course
from rerail.outside.patches import wrapping

_MLFLOW_MAKERS: dict[str, tuple[Callable[[Any], str], str | None]] = {
    "create_experiment": (str, None),
    "create_run": (lambda run: run.info.run_id, "get_run"),
    "create_logged_model": (lambda model: model.model_id, "get_logged_model"),
}
"""For each, how to get the id of what it has made, and the method that gives that again."""
_MLFLOW_WRITERS = "log_", "set_", "update_", "finalize_", "delete_", "_record_", "_log_"


def of_mlflow(course: Course) -> Iterator[Replacement]:
    """The other ranks only read its store, unless that is on their own disks."""
    dealings, client = course.dealings, sys.modules["mlflow.tracking._tracking_service.client"].TrackingServiceClient
    assert dealings
    is_set_up = False

    def is_own(tracking: Any) -> bool:
        uri = str(tracking.tracking_uri)
        path = uri.removeprefix("sqlite:///").removeprefix("file://").removeprefix("file:")
        local = dealings.files.disks.path(path, through_library=False) if "://" not in path else None
        return not dealings.is_led or not (
            dealings.is_first() or local is None or dealings.files.disks.is_shared(local)
        )

    def open_store(usual: Callable[..., object], tracking: Any, *given: object, **named: object) -> None:
        """Rank 0 comes first, since the first client sets a new store up."""
        nonlocal is_set_up
        site = None if is_set_up else dealings.site("mlflow store", keepers_too=True)
        is_set_up = is_set_up or site is not None
        if not (site and dealings.in_turn(site, lambda: usual(tracking, *given, **named))):
            usual(tracking, *given, **named)

    def make(name: str, usual: Callable[..., object], tracking: Any, *given: object, **named: object) -> object:
        if is_own(tracking):
            return usual(tracking, *given, **named)
        identify, fetch = _MLFLOW_MAKERS[name]
        made = dealings.once(dealings.site(name, keepers_too=True), lambda: identify(usual(tracking, *given, **named)))
        return getattr(tracking, fetch)(made) if fetch else made

    def write(name: str, usual: Callable[..., object], tracking: Any, *given: object, **named: object) -> object:
        if is_own(tracking) or dealings.scope.is_own:
            return usual(tracking, *given, **named)
        has_metrics = name == "log_metric" or (
            name == "log_batch" and wrapping.argument(usual, 2, (tracking, *given), named)
        )
        is_due = dealings.is_first() and not dealings.files.catching_up
        with course.sending("mlflow") if has_metrics else contextlib.nullcontext(is_due) as is_sent, dealings.unseen():
            named |= {"synchronous": True} if "synchronous" in named else {}  # or a kill would lose what is queued
            return usual(tracking, *given, **named) if is_sent else None

    yield wrapping.method(client, "__init__", open_store)
    for name in vars(client):
        if name in _MLFLOW_MAKERS:
            yield wrapping.method(client, name, functools.partial(make, name))
        elif name.startswith(_MLFLOW_WRITERS) and callable(vars(client)[name]):
            yield wrapping.method(client, name, functools.partial(write, name))


def of_wandb(course: Course) -> Iterator[Replacement]:
    """The other ranks get runs that are switched off, with the same id."""
    dealings, wandb = course.dealings, sys.modules["wandb"]
    assert dealings
    os.environ.setdefault("WANDB__TRANSACTION_LOG_FLUSH_INTERVAL", "0.02")  # or a kill would lose 15 s of its log

    def begin(usual: Callable[..., Any], *given: object, **named: object) -> object:
        if site := dealings.site("wandb", keepers_too=True) if dealings.is_led else None:
            named["id"] = named.get("id") or dealings.once(site, lambda: uuid.uuid4().hex[:8])
            named |= {"resume": named.get("resume") or "allow"} if dealings.is_first() else {"mode": "disabled"}
        with dealings.unseen():
            run = usual(*given, **named)
        vars(wandb)["log"] = run.log = functools.partial(log, run.log)
        return run

    def log(usual: Callable[..., object], *given: object, **named: object) -> object:
        if not dealings.is_led or dealings.scope.is_own:
            return usual(*given, **named)
        with course.sending("wandb") as is_sent, dealings.unseen():
            return usual(*given, **named) if is_sent else None

    yield from wrapping.function(wandb, "init", begin)
