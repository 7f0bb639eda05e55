"""Writing the ops that compute sizes at run time."""

import functools
from collections.abc import Callable

import tensorflow as tf

from rerail.split import sizes
from rerail.split.building import Builder
from rerail.split.graph import Dims, Layout, Node, Tensor
from rerail.split.sizes import Size, Symbol


class Measures:
    """The sizes in one planned function, as int64. Each is computed once."""

    def __init__(self, add: Callable[[Node], None], rows: Size, find: Callable[[Symbol], Tensor | None]) -> None:
        """`find` gives the tensor for a symbol, unless it is to be computed from its operands."""
        origin = Node("sizes", "NoOp", [])
        self._whole, self._own = Builder(add, origin), Builder(add, origin, per_slice=True)
        self._rows, self._find = rows, find
        self._sizes: dict[Size, Tensor] = {}
        self._vectors: dict[tuple[Dims, tf.DType], Tensor] = {}

    def size(self, size: Size) -> Tensor | int:
        """The number that a size of the whole batch stands for."""
        return size if isinstance(size, int) else self.tensor(size)

    def tensor(self, size: Size) -> Tensor:
        if size not in self._sizes:
            build, summands = self._builder(size), []
            for symbols, factor in sizes.terms(size):
                alone = len(symbols) == 1 and size == sizes.of(symbols[0])
                summand: Tensor | int = factor
                for symbol in symbols:
                    summand = build.times(summand, self._symbol(symbol) if alone else self.tensor(sizes.of(symbol)))
                summands.append(build.scalar(summand, tf.int64))
            self._sizes[size] = functools.reduce(functools.partial(build.op, "AddV2"), summands)
        return self._sizes[size]

    def shape(self, dims: Dims, layout: Layout, dtype: tf.DType) -> Tensor:
        """The shape of a slice's part of a tensor that has these dims."""
        own = tuple(
            self._for_each_row(dim) * sizes.OWN_ROWS if axis == layout else dim for axis, dim in enumerate(dims)
        )
        if (own, dtype) not in self._vectors:
            self._vectors[own, dtype] = self._builder(*own).vector([self.size(dim) for dim in own], dtype)
        return self._vectors[own, dtype]

    def span(self, size: Size) -> tuple[Tensor, Tensor]:
        """Where a slice's part of a cut axis of this size begins, and how long it is."""
        per_row = self._for_each_row(size)
        return self.tensor(per_row * sizes.FIRST_ROW), self.tensor(per_row * sizes.OWN_ROWS)

    def _for_each_row(self, size: Size) -> Size:
        per_row = sizes.quotient(size, self._rows)
        assert per_row is not None, size
        return per_row

    def _builder(self, *dims: Size) -> Builder:
        own = any(symbol.kind == "slice" for dim in dims for symbol in sizes.symbols_in(dim))
        return self._own if own else self._whole

    def _symbol(self, symbol: Symbol) -> Tensor:
        if (found := self._find(symbol)) is not None:
            return found
        build, operands = self._builder(*symbol.operands), [self.tensor(operand) for operand in symbol.operands]
        one = self.tensor(1)
        if symbol.kind == "broadcast":
            return functools.reduce(
                lambda left, right: build.op("SelectV2", build.op("Equal", left, one), right, left), operands
            )
        if symbol.kind == "fitted":
            wanted, total, others = operands
            fitted = build.op("FloorDiv", total, build.op("Maximum", build.op("Abs", others), one))
            return build.op("SelectV2", build.op("Less", wanted, self.tensor(0)), fitted, wanted)
        return build.op(symbol.kind, *operands)
