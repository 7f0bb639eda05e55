"""What a split step asks of the other workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from rerail.split.graph import Combine
from rerail.split.slices import in_pairs

_OPERATIONS = {Combine.SUM: np.add, Combine.MAX: np.maximum, Combine.MIN: np.minimum}


@dataclass(frozen=True)
class Request:
    """One tensor that is to be made whole, as `combined` makes it of all slices' terms.

    All workers make the same requests in the same order. Terms that are combined have one shape, and sums are never in
    half precision. Parts that are joined may be empty, and may hold strings as objects.
    """

    layout: int | Combine
    """The axis along which the slices' parts are joined, or how their terms are combined."""
    terms: Mapping[int, tf.Tensor | np.ndarray]
    """This worker's parts or terms, by the slices' numbers."""


def combined(layout: int | Combine, terms: Sequence[np.ndarray]) -> np.ndarray:
    """The whole tensor, from all slices' terms in the order of their numbers."""
    if isinstance(layout, int):
        return np.concatenate(terms, layout)
    known = {range(number, number + 1): term for number, term in enumerate(terms)}
    with np.errstate(all="ignore"):
        return np.asarray(in_pairs(_OPERATIONS[layout], known, range(len(terms))))


def alone(requests: Sequence[Request]) -> list[np.ndarray]:
    """The exchange of a worker that computes all slices."""
    return [
        combined(request.layout, [np.asarray(request.terms[number]) for number in sorted(request.terms)])
        for request in requests
    ]
