"""What to do with a layer whose weights far outweigh its activations.

Dividing its rows leaves each rank all the weights to read, and a whole gradient to send. The ranks
divide the weights instead. Between hosts that takes a variable which can stay in shards; for any
other they may send the activations.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from matex_comm.tensorflow.graphs.ir import Value
from matex_comm.tensorflow.partition import dims, variables
from matex_comm.tensorflow.partition.analysis import Analysis
from matex_comm.tensorflow.partition.dims import Dim

WIDE = 1 << 18  # elements: a smaller matrix stays in the cache, and is not worth two meetings
# Passes over a layer's weights that a split of them saves, and over its activations that it adds,
# besides one for each rank.
_SAVED_PASSES, _ADDED_PASSES = 3, 14
_BLOCKING = 2  # a byte that the step waits for costs as much as this many behind backprop


class Prices(NamedTuple):
    byte_cost: float = 0  # multiply-adds in the time that a sum between hosts takes for each byte
    shares_updates: bool = False  # each rank updates its rows of a variable for all the others
    shardable: Collection[Value] = ()  # the variables that may stay in shards, by handle
    rows: int | None = None  # of the data that the graph has been seen to get


class Costs:
    def __init__(self, analysis: Analysis, size: int, prices: Prices) -> None:
        self._analysis, self._size, self._prices = analysis, size, prices
        self._in_doubt: set[Value] = set()

    def wants_rows(self) -> bool:
        """Whether the choice for most of the weights hangs on how many rows the data has."""
        size = self._analysis.size
        read = {v.node.inputs[0]: v for v in self._analysis.facts if v.node.op == "ReadVariableOp"}
        # An optimizer's state may be twice the weights.
        return 6 * sum(map(size, self._in_doubt)) > sum(map(size, read.values()))

    def splits_weights(self, x: Value, weights: Value, rows: Dim) -> bool:
        shape = self._analysis.shape(weights)
        is_fixed = all(isinstance(length, int) for length in shape)
        may_split = (
            self._prices.shares_updates or variables.handle_of(weights) in self._prices.shardable
        )
        if not (may_split and is_fixed and self._is_wide(weights)):
            return False
        likely = None if self._analysis.facts[x].weight else self._likely([rows], weights)
        if likely is None:
            return False
        if self._prices.shares_updates:
            return _SAVED_PASSES * shape[0] > (self._size + _ADDED_PASSES) * likely
        # The input and both gradients are gathered, at half a sum's cost, and the output is summed.
        return shape[0] * shape[1] > _BLOCKING * likely * (shape[0] + 1.5 * shape[1])

    def sends_activations(self, gradient: Value, parts: list[Value], work: Dim) -> bool:
        """Whether that is quicker, though every rank then computes the whole gradient."""
        if not (self._prices.byte_cost and self._is_wide(gradient)):
            return False
        multiply_adds = self._likely([work], gradient)
        sizes = [self._likely(self._analysis.shape(part), gradient) for part in parts]
        if multiply_adds is None or None in sizes:
            return False
        # A gather moves half of what a sum of as many bytes does.
        saved = self._analysis.size(gradient) - sum(filter(None, sizes)) / 2
        added = multiply_adds * (1 - 1 / self._size)
        return saved * gradient.dtype.size * self._prices.byte_cost > added

    def own_rows(self, total: Dim) -> float:
        """A guess at a rank's share of a span."""
        rows = self._prices.rows and self._likely([total], None)
        return (rows or dims.estimate([total])) / self._size

    def _is_wide(self, value: Value) -> bool:
        return self._analysis.size(value) >= WIDE

    def _likely(self, lengths: Iterable[Dim], asking: Value | None) -> int | None:
        """Their product, if all that is unknown is the rows of the data."""
        size = dims.resolve(dims.product(lengths))
        symbols = dims.symbols_of(size)
        if not all(symbol.early and symbol.axis == 0 for symbol in symbols):
            return None
        if symbols and self._prices.rows is None:
            self._in_doubt.update([asking] if asking else [])
            return None
        return dims.factor_of(size) * (self._prices.rows or 1) ** len(symbols)
