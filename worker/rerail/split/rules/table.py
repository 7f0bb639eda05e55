"""The table that says how each kind of op may be cut, and the terms in which its rules are written."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from rerail.split import sizes
from rerail.split.building import Builder
from rerail.split.graph import Combine, Layout, Node, Tensor
from rerail.split.graph_protos import AttrValue
from rerail.split.measuring import Measures
from rerail.split.sizes import Size


@dataclass(frozen=True)
class Cut:
    """One way to run an op for each slice. It is used only where each cut axis is a multiple of the rows."""

    inputs: Mapping[int, int | Combine]
    """The layouts of the inputs, by their places. An input that is not named is whole."""
    outputs: Sequence[Layout]
    multiples: Sequence[Size] = ()
    """Further sizes that must be multiples of the rows."""


@dataclass(frozen=True)
class Slice:
    """What a rule can use to write one slice's version of a traced node."""

    node: Node
    cut: Cut
    build: Builder
    measures: Measures
    form: Callable[[Tensor, Layout], Tensor]
    """Gives any traced tensor in a layout."""

    def input(self, place: int) -> Tensor:
        """An input of the op, in the layout that the cut gives it."""
        return self.form(self.node.inputs[place], self.cut.inputs.get(place))

    def inputs(self, replaced: Mapping[int, Tensor] | None = None) -> list[Tensor]:
        return [(replaced or {}).get(place) or self.input(place) for place in range(len(self.node.inputs))]

    def copy(
        self, replaced: Mapping[int, Tensor] | None = None, attrs: Mapping[str, AttrValue] | None = None
    ) -> list[Tensor]:
        """Writes the op itself, with these inputs and attributes in place of its own, and returns its outputs."""
        return self.build.copy(self.node, self.inputs(replaced), attrs).outputs

    def own_shape(self, dtype: tf.DType) -> Tensor:
        """The shape of this slice's part of the op's output."""
        return self.measures.shape(self.node.output.shape, self.cut.outputs[0], dtype)


Local: TypeAlias = Callable[[Slice], Sequence[Tensor]]
Shape: TypeAlias = Sequence[Size | None]


@dataclass
class Ways:
    """What a rule says about one node."""

    shapes: Sequence[Shape | None] = ()
    """The outputs' shapes, with None for what the rule does not know."""
    cuts: Sequence[Cut] = field(default_factory=list)
    local: Local | None = None
    """Writes the op for one slice, where a copy with the slice's inputs would not be right."""
    values: Sequence[np.ndarray | None] = ()
    """The outputs' values, for an op that passes values on."""
    blank: Sequence[bool] = ()
    """Which outputs are containers with nothing in them."""
    arrangements: Sequence[Hashable] = ()
    """The outputs' `Tensor.arrangement`. Only a rule that gives these may cut an op whose inputs have any."""


Rule: TypeAlias = Callable[[Node], Ways | None]

RULES: dict[str, Rule] = {}
HEAVY: set[str] = set()
"""The ops that are worth a notice where they are done whole."""
LIGHT: set[str] = set()
"""The ops that cost about as much as a copy of their input."""
LINEAR: dict[str, Sequence[slice]] = {}
"""For each op that is linear in a run of its inputs taken together, those runs."""
CONTAINERS: set[str] = set()
"""The ops whose rules know that a variant tensor's dims are those of its elements."""
DRAWS: set[str] = set()
"""The ops that draw random numbers in the shape that their first input gives."""
RANKLESS: set[str] = set()
"""The ops whose rules are asked even if the rank of an input is unknown."""


def rule(ops: str, *groups: set[str]) -> Callable[[Rule], Rule]:
    """Enters a function as the rule for these ops, whose names are separated by spaces.

    It is asked only if the rank of every input is known, unless the ops are `RANKLESS`.
    """

    def enter(function: Rule) -> Rule:
        for op in ops.split():
            assert op not in RULES, op
            RULES[op] = function
            for group in groups:
                group.add(op)
        return function

    return enter


def linear(ops: str, *runs: slice | int) -> None:
    """Lets partial sums stay partial through these ops."""
    for op in ops.split():
        LINEAR[op] = [slice(run, run + 1) if isinstance(run, int) else run for run in runs]


def labelled(
    node: Node,
    inputs: Mapping[int, Sequence[Hashable]],
    outputs: Sequence[Sequence[Hashable]],
    local: Local | None = None,
    *,
    broadcasts: bool = False,
    combine: Combine | None = None,
) -> Ways:
    """The ways of an op whose axes are labelled as in an einsum, where the label None marks an axis that stays whole.

    An output that lacks a label is partial where that label is cut, and such a cut is allowed only with `combine`.
    A label that one input has twice stays whole too, but unlike None it passes its size on to the outputs.
    """
    places: dict[Hashable, list[tuple[int, int, Size]]] = {}
    for place, labels in inputs.items():
        for axis, (label, dim) in enumerate(zip(labels, node.inputs[place].shape, strict=True)):
            if label is not None:
                places.setdefault(label, []).append((place, axis, dim))
    dims, cuts = {}, []
    for label, found in places.items():
        dims[label] = sizes.broadcast(dim for _, _, dim in found) if broadcasts else found[0][2]
        axes = {place: axis for place, axis, dim in found if not (broadcasts and dim == 1 and dims[label] != 1)}
        layouts = [labels.index(label) if label in labels else combine for labels in outputs]
        repeated = len({place for place, _, _ in found}) < len(found)
        if None not in layouts and not repeated:
            cuts.append(Cut(axes, layouts))
    return Ways([[dims.get(label) for label in labels] for labels in outputs], cuts, local)


def keeping(
    node: Node, places: Sequence[int], axes: Iterable[int], shapes: Sequence[Shape], local: Local | None = None
) -> Ways:
    """The ways of an op that leaves these axes of these inputs as they are, and where they are."""
    return Ways(shapes, [Cut(dict.fromkeys(places, axis), [axis] * len(node.outputs)) for axis in axes], local)


def inserting(node: Node, places: Sequence[int], axis: int, size: Size | None) -> Ways:
    """The ways of an op whose output has the axes of these inputs, and a new one of this size."""
    given = node.inputs[places[0]].shape
    axis %= len(given) + 1
    cuts = [Cut(dict.fromkeys(places, old), [old + (old >= axis)]) for old in range(len(given))]
    return Ways([[*given[:axis], size, *given[axis:]]], cuts)


def with_own_shape(place: int) -> Local:
    """A `local` for an op whose input at this place is the shape of its output. It gives the slice's own shape."""
    return lambda part: part.copy({place: part.own_shape(part.node.inputs[place].dtype)})
