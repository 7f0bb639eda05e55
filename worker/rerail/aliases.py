"""Names for the values that flow through the worker and have no class of their own."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, overload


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
Input: TypeAlias = object
"""What a script gives as data: a nest of arrays, a Dataset or a function that makes one, a PyDataset, a generator.
It may be an object of any library, and only `feeds/inputs.py` finds out of which."""
Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
"""What `json.dumps` takes."""
Parsed: TypeAlias = Any
"""What has been read from JSON, in a form that only its reader knows. `typed.read` leaves such a field unchecked."""
Intact = TypeVar("Intact", bound=float | str | bytes | None)
"""A value that reaches another rank as the type that it was. A tuple would come as a list, a dataclass as a dict."""


class Gather(Protocol):
    """Gives every rank each rank's value."""

    @overload
    def __call__(self, value: Intact, /) -> list[Intact]: ...
    @overload
    def __call__(self, value: object, /) -> list[Parsed]: ...
