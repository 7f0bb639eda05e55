"""Names for the values that flow through the worker and have no class of their own."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar


class Leaf(Protocol):
    """One part of a batch: an array, a dense, ragged or sparse tensor, or a SciPy matrix. Axis 0 is the rows."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


class LeafSpec(Leaf, Protocol):
    """A leaf's `tf.TypeSpec`. It serves wherever only a leaf's shape and type are read."""

    def is_compatible_with(self, other: Leaf, /) -> bool: ...


Item = TypeVar("Item")
NestOf: TypeAlias = Item | Sequence["NestOf[Item]"] | Mapping[str, "NestOf[Item]"] | None
Nest: TypeAlias = NestOf[Leaf]
"""Leaves in tuples, lists and dicts, as Keras takes a batch."""
NestSpec: TypeAlias = NestOf[LeafSpec]
"""A nest with a spec in place of each leaf."""
Input: TypeAlias = Any
"""What a script gives as data: a nest of arrays, a Dataset or a function that makes one, a PyDataset, a generator.
It may be an object of any library, and only `feeds/inputs.py` finds out of which."""
AnyVariable: TypeAlias = Any
"""A `keras.Variable`, a `tf.Variable` or a mirrored one."""
Json: TypeAlias = Any
"""What `json.loads` can return."""
Logs: TypeAlias = dict[str, Any]
"""Keras's logs: a float or an array for each metric's name."""

# Each of these is Keras 3's or Keras 2's, which have no base in common.
Model: TypeAlias = Any
Layer: TypeAlias = Any
Optimizer: TypeAlias = Any
Metric: TypeAlias = Any
Callback: TypeAlias = Any
