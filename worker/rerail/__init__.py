"""Fault-tolerant Keras training. A script needs nothing of this package: `rerail run` takes over its `model.fit`.

Importing this package loads no TensorFlow. Each name is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rerail import errors

if TYPE_CHECKING:
    from rerail.checks.same_data import assert_same_data
    from rerail.errors import RerailError
    from rerail.inspection.models import load_weights
    from rerail.loop.batches import batches
    from rerail.loop.callbacks import on_rank_zero
    from rerail.loop.evaluate import evaluate
    from rerail.loop.fit import fit
    from rerail.loop.public import export, rank_zero_first, run_id, strategy, track
    from rerail.session.identity import directory, num_workers
    from rerail.trainer.rank import rank

__all__ = [
    "RerailError",
    "assert_same_data",
    "batches",
    "directory",
    "evaluate",
    "export",
    "fit",
    "load_weights",
    "num_workers",
    "on_rank_zero",
    "rank",
    "rank_zero_first",
    "run_id",
    "strategy",
    "track",
]

_HOMES = {
    "RerailError": "errors",
    "assert_same_data": "checks.same_data",
    "batches": "loop.batches",
    "directory": "session.identity",
    "evaluate": "loop.evaluate",
    "export": "loop.public",
    "fit": "loop.fit",
    "load_weights": "inspection.models",
    "num_workers": "session.identity",
    "on_rank_zero": "loop.callbacks",
    "rank": "trainer.rank",
    "rank_zero_first": "loop.public",
    "run_id": "loop.public",
    "strategy": "loop.public",
    "track": "loop.public",
}

names_used: set[str] = set()
"""The names of this package that the script has asked for."""


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rerail' has no attribute {name!r}")
    names_used.add(name)
    with errors.importing_frameworks():
        return getattr(importlib.import_module(f"rerail.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
