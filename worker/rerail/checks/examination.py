"""Every check that needs no resume, on the arguments of one `fit` call. Both ranks run it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from rerail import split
from rerail.aliases import Input, Nest
from rerail.checks import contents, overlaps, row_order, samples
from rerail.checks.findings import FATAL, Finding
from rerail.checks.samples import Sample
from rerail.errors import RerailError
from rerail.feeds import guard, inputs, rows
from rerail.feeds.reader import FixedSeating, Reader
from rerail.feeds.tfdata import sharding
from rerail.frameworks.interfaces import Model
from rerail.loop.run import Run
from rerail.objects import randomness
from rerail.step import costs
from rerail.step.kinds import is_written_for_replicas
from rerail.step.step import ModelStep, new_seeds
from rerail.step.traces import Traces


class Examination:
    """The checks of one call's arguments, and what they found."""

    def __init__(self, run: Run, arguments: dict[str, Any]) -> None:
        self._run, self._group, self._arguments = run, run.group, arguments
        self.findings: list[Finding] = []
        self.notes: list[str] = []

    @property
    def trainable(self) -> bool:
        return not any(finding.kind in FATAL for finding in self.findings)

    def _reader(self, name: str, rank: int, workers: int) -> Reader:
        seed = randomness.derive(self._run.seed, 0, name)
        return Reader(FixedSeating(rank, workers), seed, f"{self._run.session.id}-{self._group.rank}")

    def _is_sharded_by_hand(self, data: Input) -> bool:
        reader = self._reader("training data", self._group.rank, self._group.workers)
        reader = dataclasses.replace(reader, gather=self._group.gather)
        return isinstance(data, tf.data.Dataset) and sharding.is_by_hand(data, reader)

    def _read(self, name: str, data: Input, steps: int | None, *, shuffle: bool | str = False) -> Sample:
        """A sample of the data, as one worker alone would read it."""
        size = self._arguments.get("batch_size")
        source = inputs.source_for(data, self._reader(name, 0, 1), batch_size=size, steps=steps, shuffle=shuffle)
        with contextlib.closing(source):
            return samples.take(name, source, steps)

    def _sample(self, name: str, data: Input, steps: str, *, shuffle: bool | str = False) -> Sample:
        """Also reports what the reading itself shows. `steps` names the argument that limits an epoch."""
        sample = self._read(name, data, count := self._arguments.get(steps), shuffle=shuffle)
        if sample.endless and not count:
            self.findings.append(Finding("endless", f"the {name} never ends", f"pass {steps}, or remove the repeat()"))
        if sample.first is None:
            raise guard.empty(name)
        if not (sample.complete or sample.endless):
            self.notes.append(f"only the first {len(sample.keys)} rows of the {name} were read")
        return sample

    def run(self, model: Model | None, data: Input, held_out: Input) -> None:
        """Runs the checks, and adds to `findings` and `notes`. `model` is None in a hand-written loop."""
        try:
            self._run_all(model, data, held_out)
        except RerailError as error:
            evidence, _, mend = str(error).rpartition(": ")
            self.findings.append(Finding("cannot-train", evidence or mend, mend))

    def _run_all(self, model: Model | None, data: Input, held_out: Input) -> None:
        training = self._sample("training data", data, "steps_per_epoch", shuffle=self._arguments["shuffle"])
        validation = None if held_out is None else self._sample("validation data", held_out, "validation_steps")
        agreed = len(set(self._group.gather(rows.fingerprint(training.first)))) == 1
        if callable(data) and inputs.is_function(data):
            self.findings += self._shards(data, training)
        elif self._is_sharded_by_hand(data):
            self.findings += overlaps.overlap(training, self._group.gather(training.keys))
            self.notes.append("the training data is sharded by hand, so rows that no worker has cannot be found")
        elif not agreed:
            evidence = "ranks 0 and 1 get different first batches, so rows would be missed or doubled"
            self.findings.append(Finding("ranks-differ", evidence, "give every random generator in the input a seed"))
        for sample, source in ((training, data), (validation, held_out)):
            if sample:
                self.findings += self._one_input(sample, source, model, training=sample is training)
        if validation:
            self.findings += overlaps.leak(training, validation, (data, held_out))
        self.findings += row_order.sorting(training, validation, split=self._arguments.get("validation_data") is None)

        if model is not None and all(self._group.gather(self.trainable)):
            weights = self._arguments["class_weight"]
            self.notes += _plan(model, rows.with_class_weights(training.first, weights) if weights else training.first)

    def _one_input(self, sample: Sample, source: Input, model: Model | None, *, training: bool) -> Iterator[Finding]:
        if isinstance(source, tf.data.Dataset):
            yield from row_order.zips(sample.name, source)
        yield from contents.plain_faults(sample, model, training=training)
        if model is None:
            return
        yield from (faults := list(contents.feature_faults(sample, model)))
        if sample.labels and not any(fault.kind in FATAL for fault in faults):
            # A model that only its own train_step can call has no outputs to compare the labels with.
            with contextlib.suppress(NotImplementedError, TypeError, ValueError):
                outputs = model(rows.as_tensors(keras.utils.unpack_x_y_sample_weight(sample.first)[0]))
                yield from contents.label_faults(sample, model, rows.leaves(outputs))

    def _shards(self, function: Callable[[tf.distribute.InputContext], Input], whole: Sample) -> Iterator[Finding]:
        context = tf.distribute.InputContext(self._group.workers, self._group.rank, self._group.workers)
        own = self._read(whole.name, dataset := function(context), self._arguments.get("steps_per_epoch"))
        keys, complete = zip(*self._group.gather([own.keys, own.complete]), strict=True)
        yield from row_order.zips(whole.name, dataset)
        yield from overlaps.overlap(own, list(keys))
        yield from overlaps.missed_rows(list(keys), whole, all(complete), dataset)


def _plan(model: Model, batch: Nest) -> Iterator[str]:
    """How two workers would divide a step on this batch, if they split its graph."""
    if not (model.run_eagerly or is_written_for_replicas(model, "train_step")) and len(set(rows.sizes(batch))) == 1:
        spec, own = rows.spec_of(batch), ModelStep(model, "train_step", new_seeds(0))
        traces = Traces(own, own, compiled=bool(model.jit_compile))
        try:
            traced = traces.of(spec)
        except (TypeError, ValueError):  # it needs to know its rows
            traced = traces.of(rows.with_rows(spec, rows.count(batch)))
        yield from costs.summary(split.plan(traced, 2), rows.count(batch))
