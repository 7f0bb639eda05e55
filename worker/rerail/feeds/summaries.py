"""A few numbers that tell whether data are those of an earlier session, though another CPU may round them otherwise."""

import math

import numpy as np
import tensorflow as tf

from rerail.aliases import Json, Nest, Parsed
from rerail.feeds import rows
from rerail.objects import digests

_MOST_ELEMENTS = 1 << 23
"""Of a larger array, only evenly spaced rows are read."""
_WIDTH = 1021
"""A prime, so that no period in the data lines up with that of the weights."""
_TOLERANCE = 1e-4
REVISED: Json = [[], "revised", []]
"""What follows this entry cannot be compared with a summary that lacks it."""


def of(data: Nest) -> list[Json]:
    """For each array: its shape, a checksum of any that is not of floats, and weighted sums of any that is."""
    return [_of_array(_sample(leaf)) for leaf in tf.nest.flatten(rows.leaves(data), expand_composites=True)]


def are_alike(one: Parsed, other: Parsed) -> bool:
    """`one` is the earlier."""
    if REVISED in other and REVISED not in one:
        one, other = one[: other.index(REVISED)], other[: other.index(REVISED)]
    return len(one) == len(other) and all(map(_arrays_are_alike, one, other))


def _arrays_are_alike(one: Parsed, other: Parsed) -> bool:
    return one[:2] == other[:2] and all(
        np.allclose(first, second, rtol=0, atol=_TOLERANCE * first[0])
        for first, second in zip(one[2], other[2], strict=True)
    )


def _sample(leaf: rows.Array) -> np.ndarray:
    if hasattr(leaf, "tocsr"):
        leaf = leaf.data
    array = np.asarray(leaf)
    most = _MOST_ELEMENTS >> 6 if array.dtype.kind in "OSU" else _MOST_ELEMENTS
    return array[:: math.ceil(array.size / most)] if array.size > most else array


def _of_array(array: np.ndarray) -> Json:
    if array.dtype.kind not in "fV" or array.dtype.names:  # bfloat16 is of the kind V
        text = np.frombuffer(ascii(array.tolist()).encode(), "uint8") if array.dtype.hasobject else array
        return [list(array.shape), digests.checksum_of_bytes(text), []]
    values = np.zeros(math.ceil(array.size / _WIDTH) * _WIDTH, "float32")
    with np.errstate(over="ignore"):
        values[: array.size] = array.ravel()
    table = np.nan_to_num(values, copy=False, posinf=1e9, neginf=-1e9).reshape(-1, _WIDTH)
    # The second form keeps a column of huge numbers, such as timestamps, from drowning the others.
    return [list(array.shape), None, [_sums(table), _sums(table / (1 + np.abs(table)))]]


def _sums(table: np.ndarray) -> list[float]:
    """The norm, and two sums under fixed weights that look random. Rounding errors cancel in those, and edits show."""
    across, down = (np.sin(np.arange(1, size + 1.0) ** 2 * [[1.0], [0.7]]) for size in table.shape[::-1])
    weighted = [float(np.einsum("ij,j,i->", table, *weights)) for weights in zip(across, down, strict=True)]
    return [math.sqrt(np.einsum("ij,ij->", table, table, dtype="float64")), *weighted]
