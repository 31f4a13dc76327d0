"""The shares of all spans, each worked out once, in the outermost graph that can."""

import functools
from collections.abc import Callable, Sequence

from matex_comm.tensorflow.graphs import numbers
from matex_comm.tensorflow.graphs.ir import Builder, Value
from matex_comm.tensorflow.graphs.numbers import Number
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.dims import Dim, Scope, Symbol
from matex_comm.tensorflow.partition.emission.shares import Share
from matex_comm.tensorflow.partition.placements import MeshAxis, Span


class Spans:
    """Of one graph that is being written."""

    def __init__(
        self,
        scope: Scope,
        b: Builder,
        mesh: Sequence[MeshAxis],
        written: Callable[[Value], Value],
        outer: "Spans | None",
    ) -> None:
        self._scope, self._b, self._mesh, self._written = scope, b, mesh, written
        self._homes: dict[Scope, Spans] = {**(outer._homes if outer else {}), scope: self}
        self._shares: dict[tuple[int, Span, bool], Share] = {}
        self._lengths: dict[Symbol, Value] = {}

    def share(self, mesh_axis: int, span: Span, inverted: bool = False) -> Share:
        """An `inverted` one is on only where a guard has failed."""
        home, key = self._homes.get(span.home, self), (mesh_axis, span, inverted)
        if key not in home._shares:
            allowed = home._guards_hold if span.home in self._homes else 1
            allowed = numbers.compute(home._b, "Sub", 1, allowed) if inverted else allowed
            total = home.measure(span.total)
            home._shares[key] = Share(span, self._mesh[mesh_axis], home._b, total, allowed)
        return home._shares[key]

    @functools.cached_property
    def _guards_hold(self) -> Number:
        hold: Number = 1
        for scope in self._scope.chain:
            for symbol, assumed in scope.guards:
                holds = numbers.compute(
                    self._b, "Equal", self.length(symbol), self.measure(assumed)
                )
                hold = numbers.compute(self._b, "Mul", hold, holds)
        return hold

    def measure(self, dim: Dim) -> Number:
        size: Number = dims.factor_of(dim)
        for symbol in dims.symbols_of(dim):
            size = numbers.compute(self._b, "Mul", size, self.length(symbol))
        return size

    def length(self, symbol: Symbol) -> Value:
        """No symbol stands for an axis that is cut, so a part has the whole's length there."""
        home = self._homes[symbol.scope]
        if symbol not in home._lengths:
            shape = home._b("Shape", home._written(symbol.value))
            home._lengths[symbol] = home._b.item(shape, symbol.axis)
        return home._lengths[symbol]
