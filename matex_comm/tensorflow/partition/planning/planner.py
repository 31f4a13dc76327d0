"""Chooses each op's cut along one axis of the mesh.

A split begins at a heavy op, is carried forward by the ops' rules, and is pulled back through the
cheap ops that feed it. Where an op could follow several splits, it takes the cheapest.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import tensorflow as tf

from matex_comm.tensorflow.graphs import ir, updates
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.analysis import origin
from matex_comm.tensorflow.partition.dims import Scope
from matex_comm.tensorflow.partition.flow import MEASURES, flow_of
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    MeshAxis,
    Partial,
    Placement,
    Split,
    Step,
    wholes,
)
from matex_comm.tensorflow.partition.planning import costs, cuts
from matex_comm.tensorflow.partition.planning.costs import Costs, Prices, Sizes
from matex_comm.tensorflow.partition.planning.nesting import Nesting
from matex_comm.tensorflow.partition.planning.weights import Weights
from matex_comm.tensorflow.partition.rules import HEAVY

_REARRANGE = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Neg", "EnsureShape")
_ADD = ("AddN", "AddV2", "Add", "Sub")
_ROUND_TRIP = 2  # what the forward pass moves, backprop moves back
_LEAST_GAIN = 1.25  # in balance, for which a heavy op may leave the split that it is given


class Planner:
    def __init__(
        self,
        sizes: Sizes,
        axis: MeshAxis,
        prices: Prices,
        balance: float = 0,
        across: "Planner | None" = None,
    ) -> None:
        """A split begins on the outermost axis that the ranks can share with this `balance`. With
        none it never begins on a window. `across` has planned the mesh's other axis."""
        self.analysis, self.axis = sizes.analysis, axis
        self.costs, self._sizes = Costs(sizes, axis, prices.byte_cost), sizes
        self.steps: dict[Node, Step] = {}  # an op without one runs whole
        self.placements: dict[Value, Placement] = defaultdict(lambda: WHOLE)
        self._prices, self._balance, top = prices, balance, self.analysis.top
        self._cuts = cuts.Cuts(self.analysis, axis.size, across.steps if across else {})
        self.nesting = Nesting(self.analysis, self.placements, self._forward)
        self.weights = Weights(self._cuts, self.costs, prices, self.placements)
        self._taken: dict[Value, dict[Placement, None]] = defaultdict(dict)  # by earlier readers
        self._usual: dict[object, Split] = {}  # see `_as_usual`
        while True:  # a container or a variable is cut once, by its first cut value
            before = len(self.nesting.items), len(self.weights.shards)
            self._taken.clear()
            self._usual.clear()
            self._forward(top, wholes(top.args))
            if before == (len(self.nesting.items), len(self.weights.shards)):
                break
        self._first: set[Node] = {symbol.value.node for symbol in self._early_symbols()}
        self._first |= across._first if across else set()
        self._pull_back(top, wholes(top.outputs))

    def opening(self, graph: Graph) -> set[Node]:
        """The ops that must run before the ranks know their rows."""
        return ir.ancestors(self._first.intersection(graph.nodes))

    def wants(self, node: Node) -> list[Placement | None]:
        step = self.steps.get(node)
        return step.wants if step else [WHOLE] * len(node.inputs)

    def _early_symbols(self) -> Iterator[dims.Symbol]:
        for scope in self.analysis.scopes.values():
            for symbol, size in scope.guards:
                yield from (symbol, *dims.symbols_of(size))
        lengths = {step.span.total for step in self.steps.values() if step.span}
        lengths |= {p.outer for p in self.placements.values() if isinstance(p, Split)}
        for length in lengths:
            yield from (symbol for symbol in dims.symbols_of(length) if symbol.early)

    def _forward(self, graph: Graph, given: list[Placement], in_loop: bool = False) -> None:
        scope = self.analysis.scopes[graph]
        self.placements.update(zip((arg.outputs[0] for arg in graph.args), given))
        for node in graph.nodes:
            if node in self.analysis.held:
                step = None
            elif flow := flow_of(node):
                step = self.nesting.flow(node, flow, scope)
            elif opened := self.analysis.containers.opened_by(node):
                step = self.nesting.container(node, *opened)
            elif node.op == updates.UPDATE:
                step = self.weights.update(node, scope)
            elif node.inputs and node.inputs[0] in self._prices.shardable:
                step = self.weights.access(node, scope)
            elif node.op in MEASURES:
                step = Step([None] * len(node.inputs), wholes(node.outputs))
            else:
                step = self._carry(node, graph, in_loop) or self._cut(node, scope)
            self._take(node, step)

    def _take(self, node: Node, step: Step | None) -> None:
        if step:
            self.steps[node] = step
            self.placements.update(zip(node.outputs, step.gives))
            for value, given in zip(node.outputs, step.gives):
                if isinstance(given, Split) and not given.span.of_weights:
                    shape = self.analysis.shape(value)
                    self._usual[shape] = self._usual[shape[: given.axis + 1]] = given
            for value, want in zip(node.inputs, step.wants if step.span else ()):
                self._taken[value][want or WHOLE] = None
        elif self.steps.pop(node, None):
            self.placements.update(dict.fromkeys(node.outputs, WHOLE))

    def _carry(self, node: Node, graph: Graph, in_loop: bool) -> Step | None:
        """Put a sum off, where a linear op can take the partial sums and none else needs it."""
        if node.op not in (*_REARRANGE, *_ADD) or (node.control and not in_loop):
            return None  # a control edge would hold the sum back
        terms = node.inputs if node.op in _ADD else node.inputs[:1]

        def is_ours(value: Value) -> bool:
            others = (r for r in self.analysis.readers[graph][value] if r is not node)
            return all(reader and reader.op in MEASURES for reader in others)

        found = [self.placements[value] for value in terms]
        partial = [p for p, v in zip(found, terms) if isinstance(p, Partial) and is_ours(v)]
        if not partial or not terms[0].dtype.is_floating or terms[0].dtype == tf.float16:
            return None
        if node.op in _ADD:
            accumulates = in_loop and any(origin(v).node.op == ir.ARGUMENT for v in terms)
            alike = len({self.analysis.shape(value) for value in terms}) == 1
            if not (alike and (accumulates or partial.count(partial[0]) > 1)):
                return None
        rest: list[Placement | None] = [WHOLE] * (len(node.inputs) - len(terms))
        return Step([*[partial[0]] * len(terms), *rest], [partial[0]])

    def _cut(self, node: Node, scope: Scope) -> Step | None:
        rule = self.analysis.rules.get(node)
        if not rule or not (rule.lengths or rule.regroups):
            return None
        if step := self.weights.of_layer(node, scope):
            return step
        splits = list(self._splits(node, scope))
        options = [step for p, split in splits if (step := self._cuts.following(node, p, split))]
        if node.op not in HEAVY:
            largest = max((self._sizes.of(node.inputs[place]) for place, _ in splits), default=0)
            options = [step for step in options if self._is_worth_following(node, step, largest)]
            if not options and self._reads_edges(node):
                return self._begin(node, scope)
            if options or largest < costs.LARGE or not self._can_turn(node, splits, largest):
                return self._cheapest(node, options)
        step = self._cheapest(node, options)
        if not step or (self._balance and not self._sizes.is_like_weights(node.outputs[0])):
            other = self._begin(node, scope)
            balances = [self.costs.balance(each.span if each else None) for each in (step, other)]
            if other and (not step or balances[1] >= _LEAST_GAIN * balances[0]):
                step = self._cheapest(node, [*options, other])
        return None if step and self.weights.sends_activations(node, step) else step

    def _splits(self, node: Node, scope: Scope) -> Iterator[tuple[int, Split]]:
        """The inputs whose splits the op may follow. A large partial sum is best scattered at once.
        A split of weights ends at the next product, or as soon as its tensor is small."""
        takes_data = node.op in HEAVY or node.op == "GatherV2"
        for place, value in enumerate(node.inputs):
            split, is_large = self.placements[value], self._sizes.of(value) >= costs.LARGE
            if not takes_data:
                split = self.weights.as_lying(value, scope)
                if isinstance(split, Partial) and is_large:
                    split = self._as_usual(value, scope) or split
            if isinstance(split, Split) and not split.span.of_weights:
                yield place, split
            elif isinstance(split, Split) and not takes_data:
                yield from [(place, split)] * (is_large or self._sizes.is_like_weights(value))

    def _as_usual(self, value: Value, scope: Scope) -> Split | None:
        """How the latest activation with this shape, or with these first lengths, was split."""
        shape = self.analysis.shape(value)
        found = (self._usual.get(shape[:count]) for count in range(len(shape), 0, -1))
        usable = (split for split in found if split and cuts.crosses(split, [scope], shape))
        return None if self._sizes.is_like_weights(value) else next(usable, None)

    def _is_worth_following(self, node: Node, step: Step, size: int) -> bool:
        """Not if more must then travel than its largest split input."""
        sums = [v for v, p in zip(node.outputs, step.gives) if isinstance(p, Partial)]
        if node.op == "GatherV2" and step.wants[0] is not WHOLE and step.wants[1] is WHOLE:
            is_outer = isinstance(cut := step.wants[0], Split) and cut.axis == 0 and not sums
            sums = [] if is_outer else node.outputs  # better by the ids, if they are the more
        is_strided = any(isinstance(each, Split) and each.outer != 1 for each in step.gives)
        if is_strided and self.analysis.facts[node.outputs[0]].weight:
            return False  # a bucket gathers only plain shards
        return sum(map(self._sizes.of, sums)) <= size

    def _reads_edges(self, node: Node) -> bool:
        """Whether it picks far more rows than an activation has, as a graph's edges do."""
        if node.op != "GatherV2" or node not in self.analysis.late:
            return False
        table, picked = map(self._sizes.of, (node.inputs[0], node.outputs[0]))
        is_weight = self.analysis.facts[node.inputs[0]].weight
        return not is_weight and picked >= 2 * max(table, costs.LARGE)

    def _can_turn(self, node: Node, splits: list[tuple[int, Split]], size: int) -> bool:
        """Whether to trade a split that the op refuses for another. That of the rows ends."""
        is_rows = any(split.axis == 0 and split.outer == 1 for _, split in splits)
        is_weights = self._sizes.is_like_weights(node.outputs[0])
        return not (is_rows or is_weights) and sum(map(self._sizes.of, node.outputs)) <= 2 * size

    def _cheapest(self, node: Node, options: list[Step]) -> Step | None:
        if all(step == options[0] for step in options[1:]):
            return next(iter(options), None)

        def outermost(step: Step) -> int:
            return min((p.axis for p in step.gives if isinstance(p, Split)), default=0)

        return min(options, key=lambda step: (self._cost(node, step), outermost(step)))

    def _cost(self, node: Node, step: Step) -> float:
        moves = [
            self.costs.move(value, self.placements[value], want)
            for value, want in zip(node.inputs, step.wants)
            if want not in self._taken[value] and WHOLE not in self._taken[value]
        ]
        for value, given in zip(node.outputs, step.gives):
            if isinstance(given, Partial):
                moves.append(self.costs.move(value, given, WHOLE) / 2)
            elif isinstance(given, Split) and node.op in HEAVY:
                moves.append(self.costs.turn(self._sizes.obstacles[value, given.axis]))
        return self._sizes.work(node) * self.costs.share(step.span) + _ROUND_TRIP * sum(moves)

    def _begin(self, node: Node, scope: Scope) -> Step | None:
        """First the rows that another op has taken, then the outermost axis of the data."""
        taken = (
            self._cuts.through(node, place, split)
            for place, value in enumerate(node.inputs)
            for split in self._taken[value]
            if isinstance(split, Split) and not self.analysis.facts[value].weight
            if not split.span.of_weights
        )
        best, windows = None, self.analysis.rules[node].windows
        for step in itertools.chain(filter(None, taken), self._cuts.beginnings(node, scope)):
            cuts_table = node.op == "GatherV2" and step.wants[1] is WHOLE
            if cuts_table or (not self._balance and step.label in windows):
                continue
            is_short = step.span and self.costs.is_short(step.span.total)
            if not is_short and self.costs.balance(step.span) >= self._balance:
                return step
            best = max(best or step, step, key=lambda each: self.costs.balance(each.span))
        return best

    def _pull_back(self, graph: Graph, outputs: list[Placement]) -> None:
        """Cut an op if all that read it want the same rows."""
        demands: dict[Value, set[Placement]] = defaultdict(set)
        for value, placement in zip(graph.outputs, outputs):
            demands[value].add(placement)
        fixed = self.opening(graph) | self.analysis.held
        for node in reversed(graph.nodes):
            rule, step = self.analysis.rules.get(node), self.steps.get(node)
            is_pure = not node.stateful or node.op == "ResourceGather"
            if step:
                for body, wanted in zip(node.bodies, step.body_outputs):
                    self._pull_back(body, wanted)
            elif rule and is_pure and node not in fixed:
                self._take(node, self._demanded(node, [demands[v] for v in node.outputs]))
            for value, want in zip(node.inputs, self.wants(node)):
                demands[value].update([want] if want else [])

    def _demanded(self, node: Node, demands: list[set[Placement]]) -> Step | None:
        rule = self.analysis.rules[node]
        for place, wanted in enumerate(demands):
            if isinstance(split := next(iter(wanted), None), Split):
                if not all(symbol.early for symbol in dims.symbols_of(split.span.total)):
                    return None
                step = self._cuts.through(node, place, split, is_output=True)
                if not (step and all(d <= {p} for d, p in zip(demands, step.gives))):
                    return None
                exchanges = step.label in (*rule.windows, *rule.combined)
                is_small = self._sizes.of(node.outputs[place]) < costs.LARGE
                return None if exchanges and is_small else step
        return None
