"""Making a layer's `add_loss` right where it is no mean over rows, such as a sum or a penalty on a batch's mean."""

import functools
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import tensorflow as tf

from rerail.aliases import Layer, Nest
from rerail.private import undoing, variables
from rerail.private.adapters.adapter import Adapter
from rerail.private.patches import row_by_row, trials
from rerail.private.patches.replacement import Replacement
from rerail.private.patches.share import Share

Kind = Literal["mean", "sum", "whole", "unknown"]
"""How a batch's loss follows from those of its parts. whole: it does not, and the layer can be called once more."""

_kinds = trials.Verdicts[list[Kind]]()


def replacements(adapter: Adapter, share: Share, unfaithful: Callable[[str], None]) -> Iterator[Replacement]:
    """`unfaithful` is told of what cannot be made right."""
    base = adapter.keras.layers.Layer
    call = base.__call__

    def new_losses(layer: Layer, before: list[tf.Tensor]) -> list[int]:
        return [n for n, it in enumerate(adapter.added_losses(layer)) if not any(it is old for old in before)]

    def losses_of(layer: Layer, arguments: Nest) -> list[tf.Tensor]:
        """Those that one more call adds. Every layer keeps what it had."""
        kept = [(it, list(adapter.added_losses(it))) for it in adapter.layers(layer)]
        try:
            call(layer, *arguments[0], **arguments[1])
            return [adapter.added_losses(layer)[n] for n in new_losses(layer, kept[0][1])]
        finally:
            for each, losses in kept:
                adapter.added_losses(each)[:] = losses

    def kinds_of(layer: Layer, arguments: Nest, count: int) -> list[Kind]:
        with row_by_row.in_place(adapter):
            kinds = _try(functools.partial(losses_of, layer), arguments, count)
        repeatable = not (share.own_shapes or any(it.trainable for it in adapter.batch_norms(layer)))
        return ["unknown" if it == "whole" and not repeatable else it for it in kinds]

    @functools.wraps(call)
    def call_and_correct(layer: Layer, /, *positional: object, **named: object) -> Nest:
        if not (share.can_exchange() and hasattr(layer, "built")):
            return call(layer, *positional, **named)
        before, arguments = list(adapter.added_losses(layer)), (positional, named)
        outputs = call(layer, *positional, **named)
        if not (places := new_losses(layer, before)):
            return outputs
        kinds, whole = _kinds.of(layer, arguments, lambda: kinds_of(layer, arguments, len(places))), []
        if "whole" in kinds:
            gathered = trials.with_all_rows(adapter, share, arguments)
            with variables.as_one_process():
                whole = losses_of(layer, gathered)
        losses = adapter.added_losses(layer)
        for number, (place, kind) in enumerate(zip(places, kinds, strict=False)):
            if kind == "sum":
                losses[place] = share.divided(losses[place])
            elif kind == "whole":
                losses[place] = whole[number]
            elif kind != "mean":
                unfaithful(
                    f"the add_loss of {layer.name} is neither a mean nor a sum over the rows, and each worker "
                    "computes it on its own: pass it to compile() as a loss, or use one worker"
                )
        return outputs

    yield Replacement(base, "__call__", call_and_correct)


def _try(losses_of: Callable[[Nest], list[tf.Tensor]], arguments: Nest, count: int) -> list[Kind]:
    """A loss that cannot be tried counts as a mean, which the check of the first step then tests."""
    writes: list[bool] = []

    def values(made_up: Nest) -> np.ndarray:
        with undoing.undone() as uses:
            found = [np.asarray(tf.cast(it, tf.float64)).sum() for it in losses_of(made_up)]
        writes.append(any(it.written and not variables.is_seed(it.variable) for it in uses))
        return np.array(found)

    found = trials.on_parts(values, arguments)
    if not found or any(len(it) != count for it in found):
        return ["mean"] * count
    kinds: list[Kind] = []
    for all_rows, first, second in zip(*found, strict=True):
        if trials.close(all_rows, trials.mean_of(first, second)):
            kinds.append("mean")
        else:
            kinds.append("sum" if trials.close(all_rows, first + second) else "unknown" if any(writes) else "whole")
    return kinds
