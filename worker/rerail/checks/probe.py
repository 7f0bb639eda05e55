"""Runs a script with its first `fit` or `batches` replaced, and ends it there: `probe MODE SETTINGS`.

examine: look at the data and the step's plan. calm: train a few steps. killed: the same, with a kill on the way.
The script's later lines, Keras's callbacks that write files, and `model.save` never run: the model is barely trained.
"""

import dataclasses
import inspect
import itertools
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import rerail
from rerail.aliases import Input, Nest
from rerail.checks.examination import Examination
from rerail.checks.findings import FILE
from rerail.feeds import arrays, inputs
from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Model
from rerail.loop import callbacks, take_over
from rerail.loop import run as runs
from rerail.loop.arguments import prepared
from rerail.loop.batches import batches
from rerail.loop.fit import fit
from rerail.protocol import Settings, session_number
from rerail.session import identity
from rerail.trainer import script

_SHORT: dict[str, Any] = {"epochs": 5, "steps_per_epoch": 3}
_KILL_AT = 5
"""The step from which on rank 1 is killed. It is in the second epoch, where the data lasts that long."""
_FIRST_WAIT_SECONDS = 0.05


class _Probe:
    """Stands in for `fit` and `rerail.batches` under `rerail check`."""

    def __init__(self, mode: str) -> None:
        self._mode, self._run, self._steps = mode, runs.current(), itertools.count(1)

    def fit(self, *positional: object, **named: object) -> NoReturn:
        arguments = _bound(fit, positional, named)
        if self._mode == "examine":
            with prepared(arguments["model"], "fit"):
                data = inputs.pack(arguments["x"], arguments["y"], arguments["sample_weight"])
                split = inputs.split(data, arguments["validation_split"], arguments["validation_data"])
                self._examine(arguments, arguments["model"], *split)
        keras = adapters.of(arguments["model"]).keras
        keras.Model.save = keras.Model.save_weights = keras.Model.export = lambda *_, **__: None
        kept = [callback for callback in callbacks.listed(arguments["callbacks"]) if not callbacks.acts_once(callback)]
        kept.append(keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: self._step()))
        arguments["model"].steps_per_execution = 1
        brief: dict[str, Any] = {
            "callbacks": kept,
            "initial_epoch": 0,
            "validation_steps": 2,
            "validation_batch_size": arguments["validation_batch_size"] or arguments["batch_size"],
            "verbose": 0,
            "directory": None,
        }
        if not inputs.makes_batches(arguments["x"]):  # or so few steps would divide all the rows between them
            brief["batch_size"] = arguments["batch_size"]
        fit(**(inspect.signature(fit).bind(*positional, **named).arguments | _SHORT | brief))
        self._end()

    def batches(self, *positional: object, **named: object) -> Iterator[Nest]:
        arguments = _bound(batches, positional, named)
        if self._mode == "examine":
            data = arguments["data"]
            packed = inputs.pack(data, None, None) if inputs.makes_batches(data) else arrays.indexable(data)
            self._examine(arguments, None, packed, None)
        for batch in batches(**(arguments | _SHORT)):
            yield batch
            self._step()
        self._end()

    def _examine(self, arguments: dict[str, Any], model: Model | None, data: Input, held_out: Input) -> NoReturn:
        examination = Examination(self._run, arguments)
        examination.run(model, data, held_out)
        if self._run.group.rank == 0:
            findings = list(map(dataclasses.asdict, examination.findings))
            result = {"findings": findings, "notes": examination.notes, "trainable": examination.trainable}
            (identity.directory() / FILE).write_text(json.dumps(result))
        self._end()

    def _step(self) -> None:
        doomed = self._mode == "killed" and session_number(self._run.session.id) == 1 and self._run.group.rank == 1
        if doomed and (late := next(self._steps) - _KILL_AT) >= 0:
            with self._run.course.unseen():
                if (directory := self._run.past.directory) and directory.latest():
                    os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(_FIRST_WAIT_SECONDS * 2**late)  # short steps can outrun the writing of the first checkpoint

    def _end(self) -> NoReturn:
        """Exits without unwinding the script, whose `finally` blocks and exit handlers might save the model."""
        self._run.group.barrier()
        script.exit_at_once()


def _bound(function: Callable[..., object], positional: tuple[object, ...], named: dict[str, object]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*positional, **named)
    bound.apply_defaults()
    return {**bound.arguments, "batch_size": bound.arguments["batch_size"] or 32}  # as without steps_per_epoch


if __name__ == "__main__":
    probe = _Probe(sys.argv[1])
    vars(rerail).update(fit=probe.fit, batches=probe.batches)
    vars(take_over).update(fit=probe.fit)
    del sys.path[0]
    script.execute(Settings.from_json(sys.argv[2]), os.getcwd())
