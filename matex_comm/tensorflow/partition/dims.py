"""Sizes that are known only when a graph runs, and what a plan assumes of them.

A plan may take two sizes for equal. That is a guard, which the graph checks as it runs: if one
fails, every rank takes all the rows, and the divided graph is the serial one.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from matex_comm.tensorflow.graphs.ir import Value

TYPICAL = 64  # stands for an unknown size where costs are compared


@dataclass(eq=False)
class Scope:
    """One run of a graph: a call, a branch, or a turn of a loop."""

    parent: "Scope | None" = None
    guards: list[tuple["Symbol", "Dim"]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.chain: list[Scope] = [*(self.parent.chain if self.parent else ()), self]

    def sees(self, dim: "Dim") -> bool:
        return all(symbol.scope in self.chain for symbol in symbols_of(dim))

    def home(self, dim: "Dim") -> "Scope":
        """The outermost scope that knows this size, and whether our guards hold."""
        scopes = {symbol.scope for symbol in symbols_of(dim)}
        inner = [scope for scope in self.chain if scope.guards or scope in scopes]
        return inner[-1] if inner else self.chain[0]


@dataclass(eq=False)
class Symbol:
    """The size of one axis of one tensor."""

    value: Value
    axis: int
    scope: Scope
    early: bool  # known before any divided work of its scope, so that a guard can ask for it
    number: int
    assumed: "Dim | None" = None


class Product(NamedTuple):
    factor: int
    symbols: tuple[Symbol, ...]  # at least one, in the order of their numbers


Dim = int | Product
Shape = tuple[Dim, ...]


def symbols_of(dim: Dim) -> tuple[Symbol, ...]:
    return dim.symbols if isinstance(dim, Product) else ()


def factor_of(dim: Dim) -> int:
    return dim.factor if isinstance(dim, Product) else dim


def _dim(factor: int, symbols: Iterable[Symbol]) -> Dim:
    ordered = tuple(sorted(symbols, key=lambda symbol: symbol.number))
    return Product(factor, ordered) if ordered and factor else factor


def product(dims: Iterable[Dim]) -> Dim:
    dims = list(dims)
    return _dim(math.prod(map(factor_of, dims)), [s for dim in dims for s in symbols_of(dim)])


def quotient(dim: Dim, divisor: Dim) -> Dim | None:
    """None unless it is exact whatever the sizes."""
    if dim == divisor and dim != 0:
        return 1
    have, take = Counter(symbols_of(dim)), Counter(symbols_of(divisor))
    if factor_of(divisor) == 0 or factor_of(dim) % factor_of(divisor) or take - have:
        return None
    return _dim(factor_of(dim) // factor_of(divisor), (have - take).elements())


def resolve(dim: Dim) -> Dim:
    """In terms of the symbols that no guard ties to others."""
    if not isinstance(dim, Product) or all(s.assumed is None for s in dim.symbols):
        return dim
    parts = [Product(1, (s,)) if s.assumed is None else resolve(s.assumed) for s in dim.symbols]
    return product([dim.factor, *parts])


def assume_equal(a: Dim, b: Dim) -> bool:
    """Whether the sizes are equal, or a new guard can see to that."""
    a, b = resolve(a), resolve(b)
    if a == b:
        return True
    ours, theirs = Counter(symbols_of(a)), Counter(symbols_of(b))
    differing = list((ours - theirs) + (theirs - ours))
    if not differing or not all(symbol.early for symbol in differing):
        return False
    for symbol in sorted(differing, key=lambda s: (len(s.scope.chain), s.number), reverse=True):
        own, other = (a, b) if ours[symbol] > theirs[symbol] else (b, a)
        size = quotient(other, quotient(own, Product(1, (symbol,))) or 0)
        if size is None or size in (0, 1) or factor_of(size) < 0:
            continue
        if symbol.scope.sees(size) and symbol not in symbols_of(size):
            symbol.assumed = size
            symbol.scope.guards.append((symbol, size))
            return True
    return False


def estimate(shape: Iterable[Dim] | None) -> int:
    """How many elements a tensor is likely to have."""
    size = product(map(resolve, shape or ()))
    return factor_of(size) * TYPICAL ** len(symbols_of(size))


class Guess(int):
    """The likely value of a length that is open."""
