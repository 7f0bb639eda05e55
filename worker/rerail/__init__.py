"""Fault-tolerant Keras training: change `model.fit(` to `rerail.fit(model, `.

Importing this package loads no TensorFlow. Each name is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rerail.checks.comparing import assert_same_data
    from rerail.errors import RerailError
    from rerail.inspection.rebuilding import load_weights
    from rerail.session.identity import directory, num_workers, rank
    from rerail.training.callbacks import on_rank_zero
    from rerail.training.evaluating import evaluate
    from rerail.training.exporting import export
    from rerail.training.fitting import fit
    from rerail.training.loops import batches
    from rerail.training.run import rank_zero_first, run_id, strategy, track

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
    "assert_same_data": "checks.comparing",
    "batches": "training.loops",
    "directory": "session.identity",
    "evaluate": "training.evaluating",
    "export": "training.exporting",
    "fit": "training.fitting",
    "load_weights": "inspection.rebuilding",
    "num_workers": "session.identity",
    "on_rank_zero": "training.callbacks",
    "rank": "session.identity",
    "rank_zero_first": "training.run",
    "run_id": "training.run",
    "strategy": "training.run",
    "track": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rerail' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rerail.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
