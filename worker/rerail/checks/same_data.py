"""`rerail.assert_same_data`."""

from collections import Counter

import keras
import numpy as np
import tensorflow as tf

from rerail.aliases import Input, Leaf, Nest
from rerail.checks.samples import by_path, dense, row_keys
from rerail.feeds import arrays, rows


def assert_same_data(
    dataset: tf.data.Dataset, x: Input, y: Nest = None, sample_weight: Nest = None, *, ordered: bool = False
) -> None:
    """Raises `AssertionError`, with the first difference, unless one pass over a batched Dataset gives these arrays.

    It compares the structure, dtypes, shapes, rows and their pairing, and with `ordered` the order too. Floats are
    compared exactly, in Keras's float type, as `fit` would get them.
    """
    wanted = rows.each(rows.as_array, arrays.indexable(keras.utils.pack_x_y_sample_weight(x, y, sample_weight)))
    expected = _named(wanted)
    _compare_types(_named(dataset.element_spec), expected)
    keys, features = row_keys(list(expected.values())), row_keys(keras.utils.unpack_x_y_sample_weight(wanted)[0])
    left, position = Counter(keys), 0
    for batch in dataset:
        found = _named(rows.each(rows.as_array, batch))
        for index, key in enumerate(row_keys([found[name] for name in expected])):
            if position >= len(keys):
                raise AssertionError(f"the Dataset has more than the arrays' {len(keys)} rows")
            if (key != keys[position]) if ordered else not left[key]:
                row = {name: dense(leaf)[index] for name, leaf in found.items()}
                own = row_keys([found[name] for name in expected if name.startswith("x")])[index]
                twin = position if ordered else features.index(own) if own in features else None
                raise AssertionError(
                    f"row {position} of the Dataset {_explain(row, expected, twin, key in left and not ordered)}"
                )
            left[key] -= 1
            position += 1
    if position < len(keys):
        first = next(index for index, key in enumerate(keys) if left[key])
        raise AssertionError(
            f"the Dataset has {position} rows and the arrays {len(keys)}; it lacks row {first}, for one"
        )


def _named(data: Nest) -> dict[str, Leaf]:
    parts = zip(("x", "y", "sample_weight"), keras.utils.unpack_x_y_sample_weight(data), strict=True)
    return {path: leaf for name, part in parts for path, leaf in by_path(name, part).items()}


def _compare_types(specs: dict[str, tf.TypeSpec], expected: dict[str, Leaf]) -> None:
    if specs.keys() != expected.keys():
        raise AssertionError(f"the Dataset yields {', '.join(specs)} and the arrays are {', '.join(expected)}")
    for name, leaf in expected.items():
        spec, dtype = specs[name], tf.as_dtype(leaf.dtype)
        if spec.dtype != dtype and not (spec.dtype.is_floating and dtype.is_floating):
            raise AssertionError(f"{name} is {spec.dtype.name} in the Dataset and {dtype.name} in the arrays")
        if not spec.shape.is_compatible_with(batched := (None, *leaf.shape[1:])):
            raise AssertionError(
                f"{name} has the shape {spec.shape} in the Dataset, and a batch of the arrays {batched}"
            )


def _explain(row: dict[str, np.ndarray], expected: dict[str, Leaf], twin: int | None, doubled: bool) -> str:
    def brief(value: object) -> str:
        return " ".join(np.array2string(np.asarray(value), threshold=8).split())

    if doubled:
        return f"repeats row {twin} of the arrays"
    for name, leaf in expected.items() if twin is not None else ():
        if not np.array_equal(row[name], other := dense(leaf)[twin]):
            paired = "" if name.startswith("x") else f"has the features of row {twin} of the arrays, but "
            return f"{paired}has {name} {brief(row[name])}, not {brief(other)}"
    name = next(iter(row))
    return f"is not in the arrays: its {name} is {brief(row[name])}"
