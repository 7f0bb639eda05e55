"""Sizes that are known only at run time, as polynomials, so that two of them can be proved equal."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal[
    "rows", "slice", "dim", "element", "broadcast", "FloorDiv", "FloorMod", "Maximum", "Minimum", "fitted"
]
_LONGEST_NAME = 120


@dataclass(frozen=True, order=True)
class Symbol:
    """An integer that the graph can compute. Symbols of one name are equal, and names are the same on every worker."""

    name: str
    kind: Kind = field(compare=False)
    natural: bool = field(compare=False, default=True)
    """Whether it is certainly not negative."""
    operands: "tuple[Size, ...]" = field(compare=False, default=())
    source: object = field(compare=False, default=None)
    """The tensor of which it is a `dim` or an `element`."""
    place: int = field(compare=False, default=0)


Product: TypeAlias = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of symbols, each with its factor. One without symbols is always written as an `int`."""

    terms: tuple[tuple[Product, int], ...]

    def __add__(self, other: "Size") -> "Size":
        return _collected([*self.terms, *terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        return _collected(
            (tuple(sorted(left + right)), factor * scale)
            for left, factor in self.terms
            for right, scale in terms(other)
        )

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return " + ".join(
            " * ".join([str(factor)] * (factor != 1 or not symbols) + [symbol.name for symbol in symbols])
            for symbols, factor in self.terms
        )


Size: TypeAlias = int | Polynomial


def terms(size: Size) -> tuple[tuple[Product, int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _collected(summands: Iterable[tuple[Product, int]]) -> Size:
    factors: dict[Product, int] = {}
    for symbols, factor in summands:
        factors[symbols] = factors.get(symbols, 0) + factor
    kept = sorted(term for term in factors.items() if term[1])
    return Polynomial(tuple(kept)) if any(symbols for symbols, _ in kept) else factors.get((), 0)


def of(symbol: Symbol) -> Polynomial:
    return Polynomial((((symbol,), 1),))


ROWS = of(Symbol("rows", "rows"))
"""The rows of the whole batch, where the trace leaves them open. There is at least one."""
FIRST_ROW, OWN_ROWS, SLICE = (of(Symbol(name, "slice")) for name in ("first row", "own rows", "slice"))
"""Where a slice begins, how many rows it has, and its number."""


def symbols_in(size: Size) -> Iterator[Symbol]:
    """The symbols in a size, with those in their operands."""
    for symbols, _ in terms(size):
        for symbol in symbols:
            yield symbol
            for operand in symbol.operands:
                yield from symbols_in(operand)


def derived(kind: Kind, operands: Iterable[Size], *, natural: bool) -> Size:
    """The result of an operation that no polynomial can express."""
    operands = tuple(operands)
    name = f"{kind}{operands}"
    if len(name) > _LONGEST_NAME:  # Nested names would otherwise double in length with each layer.
        name = f"{kind}({hashlib.blake2b(name.encode(), digest_size=12).hexdigest()})"
    return of(Symbol(name, kind, natural, operands))


def product(factors: Iterable[Size]) -> Size:
    return math.prod(factors)


def quotient(size: Size, divisor: Size) -> Size | None:
    """The exact quotient, or None unless the division provably leaves no remainder."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and not size % divisor else None
    if size == divisor:
        return 1
    (symbols, scale), *more = terms(divisor)
    if more or not scale:
        return None
    divided = []
    for own, factor in terms(size):
        rest = list(own)
        for symbol in symbols:
            if symbol not in rest:
                return None
            rest.remove(symbol)
        if factor % scale:
            return None
        divided.append((tuple(rest), factor // scale))
    return _collected(divided)


def is_natural(size: Size) -> bool:
    """Whether it is provably not negative."""
    if isinstance(size, int):
        return size >= 0
    if not all(symbol.natural for symbols, _ in size.terms for symbol in symbols):
        return False
    least = sum(factor for symbols, factor in size.terms if all(symbol.kind == "rows" for symbol in symbols))
    return least >= 0 and all(factor > 0 for symbols, factor in size.terms if symbols)


def floor_divided(size: Size, divisor: Size) -> Size:
    if isinstance(size, int) and isinstance(divisor, int) and divisor:
        return size // divisor
    if (exact := quotient(size, divisor)) is not None:
        return exact
    return derived("FloorDiv", (size, divisor), natural=is_natural(size) and is_natural(divisor))


def remainder(size: Size, divisor: Size) -> Size:
    if isinstance(size, int) and isinstance(divisor, int) and divisor:
        return size % divisor
    return derived("FloorMod", (size, divisor), natural=is_natural(divisor))


def maximum(left: Size, right: Size) -> Size:
    if is_natural(left - right):
        return left
    if is_natural(right - left):
        return right
    return derived("Maximum", (left, right), natural=is_natural(left) or is_natural(right))


def minimum(left: Size, right: Size) -> Size:
    if is_natural(left - right):
        return right
    if is_natural(right - left):
        return left
    return derived("Minimum", (left, right), natural=is_natural(left) and is_natural(right))


def broadcast(dims: Iterable[Size]) -> Size:
    """The size of an axis along which tensors with these sizes are broadcast against each other."""
    distinct = list(dict.fromkeys(dim for dim in dims if dim != 1))
    if len(distinct) < 2:
        return distinct[0] if distinct else 1
    if known := [dim for dim in distinct if isinstance(dim, int)]:
        return known[0]
    shared = _shared_factor(distinct)
    if shared != 1:  # The sizes are equal, or else one of them is 1, and then so is this factor.
        return shared * broadcast(floor_divided(dim, shared) for dim in distinct)
    operands = {operand for dim in distinct for operand in _broadcast_operands(dim)}
    return derived("broadcast", sorted(operands, key=repr), natural=True)


def broadcast_shapes(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    rank = max(map(len, shapes))
    return [broadcast(shape[axis] for shape in shapes if len(shape) >= -axis) for axis in range(-rank, 0)]


def _shared_factor(dims: list[Size]) -> Size:
    number = math.gcd(*(factor for dim in dims for _, factor in terms(dim)))
    return number * (ROWS if all(quotient(dim, ROWS) is not None for dim in dims) else 1)


def _broadcast_operands(dim: Size) -> tuple[Size, ...]:
    symbols = terms(dim)[0][0]
    return symbols[0].operands if symbols and symbols[0].kind == "broadcast" and dim == of(symbols[0]) else (dim,)


def for_each_row(size: Size, rows: Size) -> Size | None:
    """How much of an axis belongs to each row of the batch. None if the axis cannot be cut by rows."""
    if size == 0 or (rows == 1 and isinstance(size, Polynomial)):
        return None  # Every size is a multiple of 1, but a cut axis must be measurable in a slice without rows.
    return quotient(size, rows)


def evaluated(size: Size, rows: int) -> int | None:
    """The value for a batch of that many rows. None if it depends on anything else, such as a sequence's length."""
    if any(symbol.kind != "rows" for symbols, _ in terms(size) for symbol in symbols):
        return None
    return sum(factor * int(rows ** len(symbols)) for symbols, factor in terms(size))
