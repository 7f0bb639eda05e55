"""Whether a few rows give the same update when the workers share them as in one process."""

import functools
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rerail.aliases import Layer, Logs, Nest, NestSpec, Optimizer
from rerail.exchange.ballot import Ballot
from rerail.exchange.eager import EagerSums
from rerail.exchange.group import Group
from rerail.exchange.links import OutOfStepError
from rerail.exchange.peer_loss import PeerLost
from rerail.feeds import randomness, rows
from rerail.feeds.rows import Batch
from rerail.private import adapters, pipelines, variables
from rerail.private.adapters.adapter import Apply, Gradients
from rerail.private.patches import row_by_row
from rerail.private.patches.replacement import Replacement, replaced
from rerail.protocol import Notice
from rerail.state import tensors
from rerail.step.eager import EagerStep
from rerail.step.step import Step

_MODEL_METHODS = ("train_step", "compute_loss", "compute_metrics")
_ROWS = 5
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 0.01, 0.1
_COMPARED_SIZE = 1 << 16
_ROUNDING = 1e-6
_LEAST_SECONDS, _IMPORT_SECONDS = 0.5, 4
_SHARE_OF_START = 1 / 20
"""For one forward pass. Two of them and their backward passes then take about a fifth of a run's start."""
_ACTS_OUTSIDE = (
    "PyFunc",
    "EagerPyFunc",
    "Write",
    "Save",
    "LookupTableInsert",
    "LookupTableRemove",
    "LookupTableImport",
)
_ROW_BY_ROW = (
    "how often {code} takes gradients depends on a worker's rows, and a tape returns the mean of all workers', so this "
    "run is not plain Keras's: take each row's gradients in tf.map_fn, without run_eagerly, or use one worker"
)


class _TooSlowError(Exception):
    """Running eagerly, as a long recurrent layer does step by step, would hold the start up."""


class _Outcome(NamedTuple):
    """Of one step."""

    updates: list[np.ndarray]
    """The gradients that the optimizers were given, and then what the step itself has added to the weights."""
    logs: Logs


class _Trial(EagerStep):
    """A step with no randomness and no batch statistics, whose optimizers only note their gradients."""

    _gradients: list[tf.Tensor]
    too_slow = False

    def outcome(self, whole: Nest, *, other_seeds: bool = False) -> _Outcome:
        weights, self._gradients = list(map(variables.local, self.model.trainable_variables)), []
        with randomness.preserved(), self.trial(), row_by_row.in_place(self._adapter), replaced([self._time_limit()]):
            before = tensors.read(weights)
            for seed in self._seeds() if other_seeds else ():
                seed.assign(seed.numpy() + 1)
            self.model.reset_metrics()
            logs = self(rows.share(whole, self.group.rank, self.group.workers), None, Ballot(), undo_if_no_rows=[]).logs
            added = [_sample(new) - _sample(old) for new, old in zip(tensors.read(weights), before, strict=True)]
        return _Outcome([*map(_sample, self._gradients), *added], logs)

    def _time_limit(self) -> Replacement:
        """In this thread's CPU time, which a busy machine does not stretch."""
        base, allowed = self._adapter.keras.layers.Layer, _SHARE_OF_START * (_IMPORT_SECONDS + time.process_time())
        call, deadline = base.__call__, time.thread_time() + max(_LEAST_SECONDS, allowed)

        @functools.wraps(call)
        def call_in_time(layer: Layer, /, *positional: object, **named: object) -> Nest:
            self.too_slow |= time.thread_time() > deadline
            if self.too_slow:
                raise _TooSlowError
            return call(layer, *positional, **named)

        return Replacement(base, "__call__", call_in_time)

    def _seeds(self) -> list[tf.Variable]:
        found = [use.variable for use in self.used]
        return list(filter(variables.is_random, found))

    def _run(self, data: Nest, spec: NestSpec, numbers: np.ndarray) -> tf.Tensor:
        with (sums := EagerSums(self.group)).failing_together():
            return self._run_with(sums, data, numbers)

    def _apply(self, optimizer: Optimizer, gradients: Gradients, apply: Apply) -> object:
        self._gradients += [tf.convert_to_tensor(it) for it in gradients if it is not None]
        return optimizer.iterations

    def _random_ops(self) -> list[Replacement]:
        return []


def findings(step: Step, batch: Batch, *, same_on_all_ranks: bool) -> Iterator[Notice]:
    """Every rank must go through these, with a prepared step and its first batch. Only rank 0 finds any."""
    group, model = step.group, step.model
    if step.traced and any(op.startswith(_ACTS_OUTSIDE) for op in pipelines.op_types([step.traced])):
        yield _unchecked("it runs Python code or writes outside its variables")
        return
    whole = _few_rows(batch.whole) if same_on_all_ranks else _from_rank_zero(_few_rows(batch.data), group)
    together = _Trial(model, "train_step", group, step.seeds, own_shapes=step.own_shapes)
    alone = _Trial(model, "train_step", Group(), step.seeds)
    alone.used = step.used
    tolerance = _TOLERANCE if _is_precise(step) else _HALF_PRECISION_TOLERANCE
    try:
        shared = together.outcome(whole)
        # An eager step may count its calls where that cannot be undone, so all ranks make as many.
        one = alone.outcome(whole) if group.rank == 0 or isinstance(step, EagerStep) else shared
        if group.rank or not (difference := _difference(one, shared, tolerance)):
            return
        is_random = _difference(one, alone.outcome(whole, other_seeds=True), tolerance / 10)
    except PeerLost:
        raise
    except Exception as error:
        if isinstance(error, OutOfStepError) and not step.nests_gradients:
            yield Notice(reason="Unfaithful", message=_ROW_BY_ROW.format(code=_own_code(step)))
        elif together.too_slow or alone.too_slow:
            yield _unchecked("that would delay the start")
        else:
            yield _unchecked(f"it cannot be run eagerly on a few rows ({type(error).__name__})")
        return
    if is_random:
        yield _unchecked("it draws random numbers that cannot be held still")
        return
    message = (
        f"{difference} on {rows.leading(whole)} rows that {group.workers} workers share, so this run is not plain "
        f"Keras's: look in {_own_code(step)} for a sum over the batch, or for rows that are combined with each other. "
        "Pass such a loss to compile(), where rerail computes it on the whole batch, or use one worker"
    )
    yield Notice(reason="Unfaithful", message=message)


def _unchecked(reason: str) -> Notice:
    message = f"the step was not compared with one process's, because {reason}: `rerail check` can do that"
    return Notice(reason="Unchecked", message=message, warning=False)


def _few_rows(data: Nest) -> Nest:
    return rows.share(data, 0, max(1, rows.leading(data) // _ROWS)).data


def _from_rank_zero(data: Nest, group: Group) -> Nest:
    def shared(leaf: object) -> tf.Tensor:
        own = np.frombuffer(tf.io.serialize_tensor(tensor := tf.convert_to_tensor(leaf)).numpy(), "uint8")
        size = group.from_rank_zero(own.size)
        return tf.io.parse_tensor(group.broadcast(np.resize(own, size)).tobytes(), tensor.dtype)

    return tf.nest.map_structure(lambda it: None if it is None else shared(it), data, expand_composites=True)


def _sample(value: tf.Tensor) -> np.ndarray:
    flat = np.asarray(value).reshape(-1)
    return flat[:: flat.size // _COMPARED_SIZE | 1].astype("float64")


def _is_precise(step: Step) -> bool:
    return all(it.compute_dtype not in ("float16", "bfloat16") for it in adapters.of(step.model).layers(step.model))


def _difference(one: _Outcome, other: _Outcome, tolerance: float) -> str | None:
    """A comparison with a number that is not finite finds nothing."""
    if [it.shape for it in one.updates] != [it.shape for it in other.updates]:
        return "the step updates other weights than in one process"
    size = np.sqrt(sum(np.square(it).sum() for it in one.updates))
    distance = np.sqrt(sum(np.square(a - b).sum() for a, b in zip(one.updates, other.updates, strict=True)))
    if distance > tolerance * size + _ROUNDING:
        how_far = f"{distance / size:.0%}" if distance < 10 * size else "far"
        return f"the gradients are {how_far} away from one process's"
    for name, value in one.logs.items():
        if np.any(np.abs(value - other.logs.get(name, value)) > tolerance * np.abs(value) + _ROUNDING):
            shown = f" ({other.logs[name]:.4g}, not {value:.4g})" if np.ndim(value) == 0 else ""
            return f"the logged {name} is not one process's{shown}"
    return None


def _own_code(step: Step) -> str:
    """The script's own methods that a step runs."""
    layers = adapters.of(step.model).layers(step.model)
    methods = [(step.model, it) for it in _MODEL_METHODS] + [(it, "call") for it in layers]
    methods = [(it, name) for it, name in methods if not adapters.is_built_in(it)]
    own = [f"{type(it).__name__}.{name}" for it, name in methods if not adapters.is_built_in(getattr(it, name))]
    return ", ".join(list(dict.fromkeys(own))[:5]) or "the model's Lambda layers and added losses"
