"""What work and traffic are likely to cost, in the time of one multiply-add."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from matex_comm.tensorflow.graphs.ir import Node, Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.analysis import Analysis
from matex_comm.tensorflow.partition.dims import Dim
from matex_comm.tensorflow.partition.flow import MEASURES
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    MeshAxis,
    Partial,
    Placement,
    Span,
    Split,
)
from matex_comm.tensorflow.partition.planning.cuts import coincide

LARGE = 1 << 16  # elements: moving fewer costs about what any collective does
LATENCY = 1e6  # of a collective
PASS, _COPY = 12, 30  # for each element: of a cheap op, and of sending it within a host
_LINK_LATENCIES = 3  # between hosts


class Prices(NamedTuple):
    byte_cost: float = 0  # of each byte of a sum between hosts
    shares_updates: bool = False  # each rank updates its rows of a variable for all the others
    shardable: Collection[Value] = ()  # the variables that may stay in shards, by handle
    shards_all: bool = False  # so that no host repeats another's update
    rows: int | None = None  # of the data that the graph has been seen to get


class Sizes:
    """The likely sizes in one graph, whatever the mesh."""

    def __init__(self, analysis: Analysis, rows: int | None) -> None:
        self.analysis, self.rows = analysis, rows
        self.of = functools.cache(self._of)
        self.work = functools.cache(self._work)

    def known(self, lengths: Iterable[Dim]) -> int | None:
        """Their product, if all that is open is the rows of the data, and those have been seen."""
        size = dims.resolve(dims.product(lengths))
        symbols = dims.symbols_of(size)
        if symbols and not (self.rows and all(map(is_rows, symbols))):
            return None
        return dims.factor_of(size) * (self.rows or 1) ** len(symbols)

    def likely(self, lengths: Iterable[Dim] | None) -> int:
        size = dims.resolve(dims.product(lengths or ()))
        open_ones = (self.rows if is_rows(each) else None for each in dims.symbols_of(size))
        return dims.factor_of(size) * math.prod(n or dims.TYPICAL for n in open_ones)

    def _of(self, value: Value) -> int:
        return self.likely(self.analysis.shape(value))

    def _work(self, node: Node) -> int:
        rule, shapes = self.analysis.rules.get(node), [*map(self.analysis.shape, node.outputs)]
        if not rule or rule.regroups or node.op in ("Identity", "ExpandDims", "Squeeze"):
            return 0
        if rule.arithmetic and None not in shapes:
            return self.likely([rule.arithmetic(shapes)])
        return PASS * max(map(self.of, node.inputs + node.outputs))

    @functools.cached_property
    def of_weights(self) -> set[int]:
        facts = self.analysis.facts
        return {self.of(value) for value, fact in facts.items() if fact.weight and fact.shape}

    def is_like_weights(self, value: Value) -> bool:
        shape = self.analysis.shape(value)
        return bool(shape) and self.of(value) in self.of_weights

    @functools.cached_property
    def obstacles(self) -> dict[tuple[Value, int], int]:
        """For an axis: the largest tensor that a cut of it would reach, and an op then refuse."""
        found: dict[tuple[Value, int], int] = defaultdict(int)
        for node in reversed(list(self.analysis.top.walk())):
            rule = self.analysis.rules.get(node)
            if not rule or node.op in MEASURES:
                continue
            for value, labels in zip(node.inputs, rule.inputs):
                for axis, label in enumerate(labels):
                    ahead = [0 if label in rule.lengths or rule.regroups else self.of(value)]
                    for output, axes in zip(node.outputs, () if rule.arithmetic else rule.outputs):
                        if label is not None and axes and label in axes:
                            ahead.append(found[output, list(axes).index(label)])
                    found[value, axis] = max(found[value, axis], *ahead)
        return found


def is_rows(symbol: dims.Symbol) -> bool:
    return symbol.early and symbol.axis == 0


def balance(rows: int, ranks: int) -> float:
    """How busy the ranks are on average, if the busiest always is."""
    return rows / (ranks * math.ceil(rows / ranks))


class Costs:
    """Along one mesh axis."""

    def __init__(self, sizes: Sizes, axis: MeshAxis, byte_cost: float) -> None:
        self.sizes, self.ranks, self.byte_cost, self._axis = sizes, axis.size, byte_cost, axis
        self.latency = LATENCY * (_LINK_LATENCIES if byte_cost else 1)
        self.element = _COPY + 2 * byte_cost  # of sending one; a sum sends each twice

    def share(self, span: Span | None) -> float:
        """The busiest rank's."""
        total = self.sizes.known([span.total]) if span else 1
        return math.ceil(total / self.ranks) / total if total else 1 / self.ranks

    def is_short(self, total: Dim) -> bool:
        """Whether it is known to have fewer rows than there are ranks."""
        return (self.sizes.known([total]) or self.ranks) < self.ranks

    def balance(self, span: Span | None) -> float:
        total = self.sizes.known([span.total]) if span else 1
        return balance(total, self.ranks) if total else 1

    def halo(self, value: Value, span: Span) -> float:
        """The rank's own rows are copied, and about two more arrive."""
        size = self.sizes.of(value)
        rows = 2 * size / self.sizes.likely([span.total])
        return self.latency + PASS * size * self.share(span) + self.element * min(rows, size)

    def turn(self, size: int) -> float:
        """Of an all-to-all."""
        return size and self.latency + 2 * self.element * size / self.ranks

    def move(self, value: Value, have: Placement, want: Placement | None) -> float:
        if have in (WHOLE, want) or want is None or coincide(have, want, self._axis):
            return 0
        size = self.sizes.of(value)
        if isinstance(have, Partial):  # small sums travel together
            sent = size * (1 if isinstance(want, Split) else 2)
            return self.latency * (1 if size >= LARGE else 0.5) + self.element * sent
        if isinstance(have, Split) and isinstance(want, Split):
            if have.axis != want.axis:
                return self.turn(size)
            if have.outer == want.outer:
                return self.halo(value, want.span)
        return self.latency + self.element * size
