"""Describing a call that trains, so that a later session can tell it from the script's other calls."""

import functools
import inspect
import numbers
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from rerail.aliases import Input
from rerail.feeds import sequences
from rerail.feeds.tfdata import pipelines
from rerail.frameworks import adapters
from rerail.frameworks.interfaces import Model
from rerail.objects import digests
from rerail.rundir.records import Call
from rerail.session import call_site

_SAMPLED_ROWS = 64
_designs: dict[int, str] = {}
"""By the model's id. It is taken once, since a callback may change a layer's attribute in a stage that is skipped."""


def describe(model: Model | None, data: Input, epochs: range) -> Call:
    site, design, rows = call_site.current(), "" if model is None else _design(model), _sample(data)
    rounds = [[digests.of(value) for value in values] for values in site.rounds]
    # Where a loop's variables say too little, what it trains must tell its rounds apart.
    told = all(any(digest.plain for digest in each) for each in rounds)
    counter = getattr(getattr(model, "optimizer", None), "iterations", None)
    return Call(
        statements=site.statements,
        rounds=digests.of(
            [[digest.checksum for each in rounds for digest in each], told or (design, rows, _sources(data))]
        ).checksum,
        model=design,
        data=rows,
        initial_epoch=epochs.start,
        epochs=epochs.stop,
        iterations=0 if counter is None else int(counter.numpy()),
    )


def _sample(data: Input) -> int:
    """Of arrays alone, since reading any other input would disturb it."""
    leaves = [getattr(leaf, "iloc", leaf) for leaf in tf.nest.flatten(data)]
    sizes = [len(leaf) if _is_table(leaf) else 0 for leaf in tf.nest.flatten(data)]
    taken = [np.asarray(leaf[:: size // _SAMPLED_ROWS + 1]) for leaf, size in zip(leaves, sizes, strict=True) if size]
    return digests.of(taken).checksum


def _sources(data: Input) -> int:
    """Of what a Dataset or a PyDataset holds: its arrays and files' names, and a pipeline's counts."""
    held: list[Any] = []
    for each in tf.nest.flatten(data):
        if isinstance(each, tf.data.Dataset):
            held += pipelines.constants(each)
        elif sequences.is_sequence(each):
            held += filter(_is_table, vars(each).values())
    return _sample([part if _is_table(part) else np.atleast_1d(part) for part in held])


def _is_table(leaf: Any) -> bool:
    return (isinstance(leaf, (np.ndarray, tf.Tensor)) or hasattr(leaf, "iloc")) and bool(np.ndim(leaf))


def _design(model: Model) -> str:
    """The version of Keras, and a checksum of the layers' kinds and of the numbers that they were made with."""
    if id(model) not in _designs:
        adapter = adapters.of(model)
        layers = [layer for layer in adapter.layers(model) if type(layer).__name__ != "InputLayer"]
        parts = [_settings(layer) for layer in layers if not (adapters.is_built_in(layer) and hasattr(layer, "layers"))]
        _designs[id(model)] = f"{adapter.version} {digests.of([parts, type(model.optimizer).__name__]).checksum:08x}"
        weakref.finalize(model, _designs.pop, id(model))
    return _designs[id(model)]


def _settings(thing: object) -> str:
    found = []
    for name in _parameters(type(thing)):  # type: ignore[arg-type]
        value = vars(thing).get(name)
        if isinstance(value, numbers.Real):
            found.append(f"{name}={float(value):.5g}")
        elif name == "activation" and value is not None:
            found.append(getattr(value, "__name__", type(value).__name__))
        elif name.endswith("_regularizer") and hasattr(value, "__dict__"):
            factors = [factor for factor in vars(value).values() if np.ndim(factor) == 0 and hasattr(factor, "real")]
            found += [f"{float(factor):.5g}" for factor in factors]
    return f"{type(thing).__name__}({', '.join(found)})"


@functools.cache
def _parameters(kind: type) -> list[str]:
    return [name for name in inspect.signature(kind.__init__).parameters if name not in ("seed", "trainable")]  # type: ignore[misc]
