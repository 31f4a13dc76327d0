"""Cuts the weights, and the update of them.

Dividing a layer's rows leaves each rank all the weights to read, and a whole gradient to send. So
where the weights far outweigh the activations, the ranks divide the weights instead. Between hosts
any other large variable stays in shards too: each rank gets its rows of the gradient's sum, updates
them, and sends them to the others for the next step (Rajbhandari et al., 2020).
"""

import math
from collections.abc import Mapping

from matex_comm.tensorflow.graphs.ir import Node, Value
from matex_comm.tensorflow.graphs.reading import PROGRAM
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.analysis import origin
from matex_comm.tensorflow.partition.dims import Scope
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    Partial,
    Placement,
    Span,
    Split,
    Step,
    wholes,
)
from matex_comm.tensorflow.partition.planning import costs, variables
from matex_comm.tensorflow.partition.planning.costs import Costs, Prices
from matex_comm.tensorflow.partition.planning.cuts import Cuts

WIDE = 1 << 18  # elements: a smaller matrix stays in the cache, and is not worth two collectives
SHARDED = 1 << 15  # elements: a smaller variable is not worth its shards
_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
# Passes over a layer's weights that a split of them saves, and over its activations that it adds,
# besides one for each rank.
_SAVED_PASSES, _ADDED_PASSES = 3, 14
_EVEN_ENOUGH = 0.95
_BLOCKING = 2  # a byte that the step waits for costs as much as this many behind backprop


def may_shard(shape: list[int], on_one_host: bool) -> bool:
    """Whether a variable of this shape might be chosen. On one host only a wide matrix can be."""
    if on_one_host:
        return len(shape) == 2 and math.prod(shape) >= WIDE
    return math.prod(shape) >= SHARDED


class Weights:
    def __init__(
        self,
        cuts: Cuts,
        axis_costs: Costs,
        prices: Prices,
        placements: Mapping[Value, Placement],
    ) -> None:
        self._cuts, self._costs, self._prices = cuts, axis_costs, prices
        self._sizes, self._analysis = axis_costs.sizes, axis_costs.sizes.analysis
        self._placements = placements
        self.shards: dict[Value, Split] = {}  # the variables that stay split, by handle
        self.in_doubt: set[Value] = set()  # weights whose choice hangs on the rows of the data
        self._wide: dict[tuple[Value, object], Split | None] = {}  # by source and shape
        self._gradients: dict[tuple[Value | None, object], Split] = {}  # by the input, and shape
        reads = (v for v in self._analysis.facts if v.node.op == variables.READ)
        self._shapes = {self._analysis.shape(v) for v in reads if self._can_shard(v)}

    def _can_shard(self, weights: Value) -> bool:
        return variables.handle_of(weights) in self._prices.shardable

    def _split(self, shape: dims.Shape, axis: int, scope: Scope) -> Split:
        return Split(axis, Span(shape[axis], scope.home(shape[axis]), of_weights=True))

    def of_layer(self, node: Node, scope: Scope) -> Step | None:
        """For a wide layer's product or lookup, and for those of its gradients."""
        if node.op == "UnsortedSegmentSum":
            return self._gradient(node, [None], scope)
        if node.op not in (*_PRODUCTS, "GatherV2") or len(node.inputs) < 2:
            return None
        facts = self._analysis.facts
        places = [place for place, value in enumerate(node.inputs[:2]) if facts[value].weight]
        if not places and node.op in _PRODUCTS:
            return self._gradient(node, list(map(origin, node.inputs)), scope)
        if len(places) != 1 or (node.op == "GatherV2" and places != [0]):
            return None
        w, x = node.inputs[places[0]], node.inputs[1 - places[0]]
        shape = self._analysis.shape(w)
        key = variables.handle_of(w) or origin(w), shape
        if key not in self._wide:
            self._wide[key] = self._choose(node, places[0], x, scope)
        if not (split := self._wide[key]):
            return None
        self._gradients.setdefault((None if node.op == "GatherV2" else origin(x), shape), split)
        return self._cuts.through(node, places[0], split)

    def _gradient(self, node: Node, inputs: list[Value | None], scope: Scope) -> Step | None:
        shape = self._analysis.shape(node.outputs[0])
        split = next(filter(None, (self._gradients.get((x, shape)) for x in inputs)), None)
        follows_program = any(x and x.node.op == PROGRAM for x in inputs)  # which has its layer
        if (
            follows_program
            and self._prices.shares_updates
            and self._has_rows_for_all(node.outputs[0])
        ):
            split = self._split(shape, 0, scope)
        return self._cuts.through(node, 0, split, is_output=True) if split else None

    def _has_rows_for_all(self, gradient: Value) -> bool:
        shape = self._analysis.shape(gradient)
        is_fixed = all(isinstance(length, int) for length in shape)
        return is_fixed and self._sizes.is_like_weights(gradient) and shape[0] >= self._costs.ranks

    def _choose(self, node: Node, place: int, x: Value, scope: Scope) -> Split | None:
        """Cutting a label that the product sums leaves its output to be summed, and cutting one
        that it keeps leaves its input to be gathered. The smaller of the two should travel."""
        w, rule, ranks = node.inputs[place], self._analysis.rules[node], self._costs.ranks
        shape, size, can_shard = self._analysis.shape(w), self._sizes.of(w), self._can_shard(w)
        if size < WIDE or not all(isinstance(length, int) for length in shape):
            return None
        if not (can_shard or self._prices.shares_updates):
            return None
        shapes = [self._analysis.shape(value) for value in (x, node.outputs[0])]
        taken, given = (self._sizes.known(each) for each in shapes)
        if taken is None or given is None:
            symbols = dims.symbols_of(dims.product([*shapes[0], *shapes[1]]))
            self.in_doubt.update([w] if all(map(costs.is_rows, symbols)) else [])
            return None
        options = []
        for axis, label in enumerate(rule.inputs[place]):
            is_kept = label in (rule.outputs[0] or ())
            whole, cut = (taken, given) if is_kept else (given, taken)
            if label is None or shape[axis] < ranks or (axis and not can_shard):
                continue
            if axis and cut < max(costs.LARGE, 2 * whole):  # rows lie together in memory
                continue
            if self._prices.shares_updates:
                pays = _SAVED_PASSES * size > (ranks + _ADDED_PASSES) * whole + 8 * axis * cut
            else:  # a small one is gathered whole
                sent = whole + cut / (ranks if cut >= costs.LARGE else 1)
                saved = 2 * self._costs.element + _SAVED_PASSES * costs.PASS
                pays = size * saved > _BLOCKING * sent * 2 * self._costs.element
            options += [(whole, axis)] if pays else []
        return self._split(shape, min(options)[1], scope) if options else None

    def as_lying(self, value: Value, scope: Scope) -> Placement:
        """A gradient whose variable should be in shards counts as cut so already."""
        placement, shape = self._placements[value], self._analysis.shape(value)
        if placement is WHOLE or shape not in self._shapes or not self._prices.shards_all:
            return placement
        ranks, is_fixed = self._costs.ranks, all(isinstance(length, int) for length in shape)
        if not is_fixed or self._sizes.of(value) < SHARDED or max(shape) < ranks:
            return placement
        if isinstance(placement, Split):
            is_plain = placement.outer == 1 and shape[placement.axis] >= ranks
            keeps = placement.span.of_weights or not is_plain or not self._is_gradient(value)
            return placement if keeps else self._split(shape, placement.axis, scope)
        balances = {
            axis: min(self._costs.balance(Span(length, scope)), _EVEN_ENOUGH)
            for axis, length in enumerate(shape)
            if length >= ranks
        }
        return self._split(shape, max(balances, key=balances.__getitem__), scope)

    def _is_gradient(self, value: Value) -> bool:
        """Of a split tensor with the shape of a variable, which may as well be a layer's state."""
        return self._analysis.shape(value)[0] not in self._analysis.batch

    def _as_weights(self, value: Value, scope: Scope) -> Split | None:
        """Its placement, if it is split as weights are."""
        cut = self.as_lying(value, scope)
        if not (isinstance(cut, Split) and cut.span.of_weights):
            return None
        return cut if self._analysis.shape(value)[cut.axis] == cut.span.total else None

    def update(self, node: Node, scope: Scope) -> Step | None:
        """It takes such a gradient as it lies. On one host the ranks then share its results."""
        cuts = [self._as_weights(value, scope) for value in node.inputs]
        gradients = (c for c, v in zip(cuts, node.inputs) if not self._analysis.facts[v].weight)
        if not (cut := next(filter(None, [*gradients, *cuts]), None)):
            return None
        if self._prices.shares_updates and cut.axis == 0:
            rows = [each if each and each.axis == 0 else WHOLE for each in cuts]
            return Step(list(rows), wholes(node.outputs))
        shapes = list(map(self._analysis.shape, node.inputs[2:]))
        if len(set(filter(None, shapes))) > 1 or None in shapes:
            return None
        wants: list[Placement | None] = [WHOLE, WHOLE, *(cut if s else WHOLE for s in shapes)]
        return Step(wants, [cut] * len(node.outputs), cut.span)

    def access(self, node: Node, scope: Scope) -> Step | None:
        """A variable that is written in such rows stays in them."""
        handle = node.inputs[0]
        is_large = node.op in variables.WRITES and self._sizes.of(node.inputs[1]) >= SHARDED
        if is_large and (written := self._as_weights(node.inputs[1], scope)):
            self.shards.setdefault(handle, written)
        if not (cut := self.shards.get(handle)):
            return None
        return Step([WHOLE], [cut]) if node.op == variables.READ else Step([WHOLE, cut], [])

    def sends_activations(self, node: Node, step: Step) -> bool:
        """Whether that is quicker for a gradient, though every rank then computes all of it."""
        rule, [gradient, *_] = self._analysis.rules[node], node.outputs
        shape, ranks = self._analysis.shape(gradient), self._costs.ranks
        if not (rule.arithmetic and isinstance(step.gives[0], Partial) and self._costs.byte_cost):
            return False
        if self._sizes.of(gradient) < WIDE or not self._sizes.is_like_weights(gradient):
            return False
        parts = [v for v, want in zip(node.inputs, step.wants) if isinstance(want, Split)]
        work, *sizes = map(
            self._sizes.known, [[rule.arithmetic([shape])], *map(self._analysis.shape, parts)]
        )
        if work is None or None in sizes:
            self.in_doubt.update([] if self._sizes.rows else [gradient])
            return False
        # A gather moves half of what a sum of as many bytes does.
        saved = self._sizes.of(gradient) - sum(filter(None, sizes)) / 2
        return saved * gradient.dtype.size * self._costs.byte_cost > work * (1 - 1 / ranks)

    def wants_rows(self) -> bool:
        """Whether the choice for most of the weights hangs on how many rows the data has."""
        read = {v.node.inputs[0]: v for v in self._analysis.facts if v.node.op == variables.READ}
        # An optimizer's state may be twice the weights.
        return 6 * sum(map(self._sizes.of, self.in_doubt)) > sum(map(self._sizes.of, read.values()))
