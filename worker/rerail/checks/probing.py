"""Runs a script with its first `fit` or `batches` replaced, and ends it there: `probing MODE SETTINGS`.

examine: look at the data and the update. calm: train a few steps. killed: the same, with a kill on the way.
The script's later lines, Keras's callbacks that write files, and `model.save` never run: the model is barely trained.
"""

import dataclasses
import inspect
import itertools
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import keras

import rerail
from rerail.checks.examining import Examination
from rerail.checks.findings import FILE
from rerail.feeds import arrays, choosing
from rerail.protocol import Settings, session_number
from rerail.session import identity as session
from rerail.trainer import script
from rerail.training import callbacks, evaluating, fitting, loops
from rerail.training import run as runs

_SHORT: dict[str, Any] = {"epochs": 5, "steps_per_epoch": 3}
_KILL_AT = 5
"""In the second epoch, where the data lasts that long."""


class _Probe:
    def __init__(self, mode: str) -> None:
        self._mode, self._run, self._steps = mode, runs.current(), itertools.count(1)

    def fit(self, *positional: Any, **named: Any) -> NoReturn:
        arguments = _bound(fitting.fit, positional, named)
        if self._mode == "examine":
            with evaluating.prepared(arguments["model"], "fit"):
                data = choosing.pack(arguments["x"], arguments["y"], arguments["sample_weight"])
                split = fitting.split(data, arguments["validation_split"], arguments["validation_data"])
                self._examine(arguments, arguments["model"], *split)
        keras.Model.save = keras.Model.save_weights = keras.Model.export = lambda *_, **__: None
        kept = [it for it in callbacks.listed(arguments["callbacks"]) if not callbacks.acts_once(it)]
        kept.append(keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: self._step()))
        arguments["model"].steps_per_execution = 1
        brief: dict[str, Any] = {
            "callbacks": kept,
            "initial_epoch": 0,
            "validation_steps": 2,
            "verbose": 0,
            "directory": None,
        }
        fitting.fit(**(arguments | _SHORT | brief))
        self._end()

    def batches(self, *positional: Any, **named: Any) -> Iterator[Any]:
        arguments = _bound(loops.batches, positional, named)
        if self._mode == "examine":
            data = arguments["data"]
            self._examine(arguments, None, data if choosing.is_stream(data) else arrays.indexable(data), None)
        for batch in loops.batches(**(arguments | _SHORT)):
            yield batch
            self._step()
        self._end()

    def _examine(self, arguments: dict[str, Any], model: Any, data: Any, held_out: Any) -> NoReturn:
        examination = Examination(self._run, arguments)
        examination.run(model, data, held_out)
        if self._run.group.rank == 0:
            findings = list(map(dataclasses.asdict, examination.findings))
            result = {"findings": findings, "notes": examination.notes, "trainable": examination.trainable}
            (session.directory() / FILE).write_text(json.dumps(result))
        self._end()

    def _step(self) -> None:
        doomed = self._mode == "killed" and session_number(self._run.identity) == 1 and self._run.group.rank == 1
        if next(self._steps) == _KILL_AT and doomed:
            os.kill(os.getpid(), signal.SIGKILL)

    def _end(self) -> NoReturn:
        """Without unwinding the script, whose `finally` blocks and exit handlers may save too."""
        self._run.group.barrier()
        script.exit_at_once()


def _bound(function: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*positional, **named)
    bound.apply_defaults()
    return {**bound.arguments, "batch_size": bound.arguments["batch_size"] or 32}  # as without steps_per_epoch


if __name__ == "__main__":
    probe = _Probe(sys.argv[1])
    vars(rerail).update(fit=probe.fit, batches=probe.batches)
    del sys.path[0]
    script.execute(Settings.model_validate_json(sys.argv[2]))
