"""Whether two workers make the update that one makes on the same batch."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from rerail.aliases import Model, Nest
from rerail.checks.findings import Finding
from rerail.exchange.ballot import Ballot
from rerail.exchange.group import Group
from rerail.feeds import rows
from rerail.private import adapters, variables
from rerail.state import tensors
from rerail.step.step import new_seeds
from rerail.step.traced import TracedStep

_RATE = 0.1
_DRAWS = 8
_TOLERANCE = 0.01


def _simplify(model: Model) -> None:
    """Plain gradient descent, since Adam would hide a wrong scale, and no dropout, whose noise would."""
    for optimizer in adapters.of(model).optimizers(model):
        optimizer.update_step = lambda gradient, variable, *_: variable.assign_sub(
            _RATE * tf.convert_to_tensor(gradient)
        )
        optimizer.gradient_accumulation_steps = optimizer.clipnorm = optimizer.global_clipnorm = optimizer.clipvalue = (
            None
        )
    for layer in adapters.of(model).layers(model):
        for name in ("rate", "dropout", "recurrent_dropout"):
            if isinstance(vars(layer).get(name), float) and (name != "rate" or "Dropout" in type(layer).__name__):
                setattr(layer, name, 0.0)


def _updates(model: Model, group: Group, whole: Nest) -> np.ndarray:
    """One row for each draw of whatever is random in the step. The weights are put back each time."""
    step, batch = (
        TracedStep(model, "train_step", group, new_seeds(group.rank)),
        rows.share(whole, group.rank, group.workers),
    )
    spec = rows.spec_of(batch.data)
    step.trace(spec)
    weights = [variables.local(it) for it in model.trainable_variables]
    before, found = tensors.read(weights), []
    for _ in range(_DRAWS):
        step(batch, spec, Ballot(), undo_if_no_rows=[])
        found.append(np.concatenate([np.ravel(new - old)[:10_000] for new, old in zip(weights, before, strict=True)]))
        tensors.assign(weights, before)
    return np.array(found, "float64")


def compare(model: Model, group: Group, whole: Nest) -> Iterator[Finding]:
    """Every rank must call this. It leaves the model unfit to train."""
    _simplify(model)
    one, two = (_updates(model, each, whole) for each in (Group(), group))
    size, difference = np.linalg.norm(one.mean(0)), np.linalg.norm(two.mean(0) - one.mean(0))
    noise = np.sqrt((one.var(0, ddof=1).sum() + two.var(0, ddof=1).sum()) / _DRAWS)
    tolerance = _TOLERANCE if model.compute_dtype in ("float32", "float64") else 10 * _TOLERANCE
    if not difference > tolerance * size + 3 * noise:
        return
    ratio = np.linalg.norm(two.mean(0)) / size
    alone = [it.name for it in adapters.of(model).batch_norms(model) if it.trainable and not it.synchronized]
    if alone:
        mend = f"pass synchronized=True to BatchNormalization, first {alone[0]}"
    elif ratio < 0.6:
        mend = "make the loss a mean over the batch's rows, not a sum, and do not divide it by the number of workers"
    else:
        mend = (
            "the step mixes the rows of a batch, and each worker sees only its own: compute each row's loss by itself"
        )
    evidence = f"two workers' update is {difference / size:.0%} away from one worker's, and {ratio:.2f} times its size"
    yield Finding("update-differs", evidence, mend)
