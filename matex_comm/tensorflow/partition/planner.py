"""Chooses where to cut. Every choice is right, so this decides only how fast the graph runs.

A split begins at a heavy op, is carried forward by the ops' rules, and is pulled back through the
cheap ops that feed it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import tensorflow as tf

from matex_comm.tensorflow.graphs import ir, updates
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition import dims, variables
from matex_comm.tensorflow.partition.analysis import Analysis, origin
from matex_comm.tensorflow.partition.containers import Access, Contents
from matex_comm.tensorflow.partition.costs import Costs, Prices
from matex_comm.tensorflow.partition.dims import Dim, Scope
from matex_comm.tensorflow.partition.flow import MEASURES, Flow, flow_of
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    Partial,
    Placement,
    Span,
    Split,
    Step,
    wholes,
)
from matex_comm.tensorflow.partition.rules import HEAVY, Rule

_REARRANGE = ("Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Neg", "EnsureShape")
_ADD = ("AddN", "AddV2", "Add", "Sub")


class Planner:
    def __init__(self, top: Graph, analysis: Analysis, size: int, prices: Prices) -> None:
        self.analysis, self.size, self.costs = analysis, size, Costs(analysis, size, prices)
        self.steps: dict[Node, Step] = {}  # an op without one runs whole
        self.placements: dict[Value, Placement] = defaultdict(lambda: WHOLE)
        self._slots: dict[tuple[Node, int], Placement] = {}  # of loops' and branches' outputs
        self._readers = {graph: graph.readers() for graph in top.graphs()}
        self._sliced: dict[tuple[Value, int], Span] = {}
        self._features: dict[Value, Span] = {}  # inputs of layers whose weights are split
        self._by_features: set[Value] = set()  # the gradients of those inputs
        self._prices = prices
        self.shards: dict[Value, Split] = {}  # the variables that stay split, by handle
        self._changed = True
        while self._changed:  # a container or a variable is cut once, by its first cut value
            self._changed = False
            self._forward(top, wholes(top.args))
        self._first = {symbol.value.node for symbol in self._early_symbols()}
        self._pull_back(top, wholes(top.outputs))

    def opening(self, graph: Graph) -> set[Node]:
        """The ops that must run before the ranks know their rows."""
        return ir.ancestors(self._first.intersection(graph.nodes))

    def wants(self, node: Node) -> list[Placement | None]:
        step = self.steps.get(node)
        return step.wants if step else [WHOLE] * len(node.inputs)

    def carried(self, node: Node) -> list[Value]:
        """The partial sums that the op hands on unsummed."""
        wants = () if node.bodies else self.wants(node)
        return [value for value, want in zip(node.inputs, wants) if isinstance(want, Partial)]

    def _early_symbols(self) -> Iterator[dims.Symbol]:
        for scope in self.analysis.scopes.values():
            for symbol, size in scope.guards:
                yield from (symbol, *dims.symbols_of(size))
        for span in {step.span for step in self.steps.values() if step.span}:
            yield from (symbol for symbol in dims.symbols_of(span.total) if symbol.early)

    def _forward(self, graph: Graph, given: list[Placement], in_loop: bool = False) -> None:
        scope = self.analysis.scopes[graph]
        self.placements.update(zip((arg.outputs[0] for arg in graph.args), given))
        for node in graph.nodes:
            if node in self.analysis.held:
                step = None
            elif flow := flow_of(node):
                step = self._nested(node, flow, scope)
            elif opened := self.analysis.containers.opened_by(node):
                step = self._container(node, *opened)
            elif node.op == updates.UPDATE:
                step = self._update(node)
            elif node.inputs and node.inputs[0] in self._prices.shardable:
                step = self._access(node)
            elif node.op in MEASURES:
                step = Step([None] * len(node.inputs), [WHOLE] * len(node.outputs))
            else:
                step = self._carry(node, graph, in_loop) or self._cut(node, scope)
                step = None if step and self._sends_activations(node, step) else step
            self._take(node, step)

    def _take(self, node: Node, step: Step | None) -> None:
        if step:
            self.steps[node] = step
            self.placements.update(zip(node.outputs, step.gives))
            for value, want in zip(node.inputs, step.wants):
                if isinstance(want, Split):
                    self._sliced[value, want.axis] = want.span
        elif self.steps.pop(node, None):
            self.placements.update(dict.fromkeys(node.outputs, WHOLE))

    def _carry(self, node: Node, graph: Graph, in_loop: bool) -> Step | None:
        """Put a sum off, where a linear op can take the partial sums and none else needs it."""
        if node.op not in (*_REARRANGE, *_ADD) or (node.control and not in_loop):
            return None  # a control edge would hold the sum back
        terms = node.inputs if node.op in _ADD else node.inputs[:1]

        def is_ours(value: Value) -> bool:
            others = (r for r in self._readers[graph][value] if r is not node)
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
        """Follow the largest input that is split, or begin a split at a heavy op."""
        rule = self.analysis.rules.get(node)
        if not rule or not rule.lengths:
            return None
        if node.op == "MatMul" and (step := self._across_weights(node, rule, scope)):
            return step
        split: dict[tuple[Hashable, Span], int] = defaultdict(int)
        for value, axes in zip(node.inputs, rule.inputs):
            placement = self.placements[value]
            # A split by features ends with its layer, but for the gradient of the weights.
            if isinstance(placement, Split) and axes and value not in self._by_features:
                split[axes[placement.axis], placement.span] += self.analysis.size(value)
        for (label, span), size in sorted(split.items(), key=lambda item: -item[1]):
            if step := self._along(node, rule, label, span):
                sums = [v for v, p in zip(node.outputs, step.gives) if isinstance(p, Partial)]
                if node.op in HEAVY or sum(map(self.analysis.size, sums)) <= size:
                    return step
        if node.op in HEAVY:
            steps = (self._along(node, rule, *cut) for cut in self._beginnings(node, rule, scope))
            return next(filter(None, steps), None)
        return None

    def _across_weights(self, node: Node, rule: Rule, scope: Scope) -> Step | None:
        """Split a wide matrix of weights by its rows, which lie together in memory; and with it
        the layer's input, by its features, and so the gradient."""
        (x, w), (left, right) = node.inputs, rule.inputs
        if left[1] == "m" and origin(x) in self._features:
            return self._along(node, rule, "m", self._features[origin(x)])
        if not (self.analysis.facts[w].weight and left[0] == "m"):
            return None
        if not self.costs.splits_weights(x, w, self.analysis.shape(x)[0]):
            return None
        total = self.analysis.shape(w)[0]
        span = Span(total, scope.home(total))
        if right[0] == "k":
            self._features[origin(x)] = span
        else:
            self._by_features.add(node.outputs[0])
        return self._along(node, rule, right[0], span)

    def _as_weights(self, value: Value) -> Split | None:
        """Its placement, if it is split as the weights of such a layer are."""
        cut = self.placements[value]
        if not (isinstance(cut, Split) and cut.axis == 0 and cut.span in self._features.values()):
            return None
        return cut if self.analysis.shape(value)[0] == cut.span.total else None

    def _update(self, node: Node) -> Step | None:
        """It takes such a gradient as it lies. On one host the ranks then share its results."""
        cuts = list(map(self._as_weights, node.inputs))
        if not (cut := next(filter(None, cuts), None)):
            return None
        if self._prices.shares_updates:
            return Step([each or WHOLE for each in cuts], wholes(node.outputs))
        shapes = list(map(self.analysis.shape, node.inputs[2:]))
        if len(set(filter(None, shapes))) > 1 or None in shapes:
            return None
        wants: list[Placement | None] = [WHOLE, WHOLE, *(cut if s else WHOLE for s in shapes)]
        return Step(wants, [cut] * len(node.outputs), cut.span)

    def _access(self, node: Node) -> Step | None:
        """A variable that is written in such rows stays in them."""
        handle = node.inputs[0]
        written = node.op in variables.WRITES and self._as_weights(node.inputs[1])
        if written and handle not in self.shards:
            self.shards[handle], self._changed = written, True
        if not (cut := self.shards.get(handle)):
            return None
        return Step([WHOLE], [cut]) if node.op == variables.READ else Step([WHOLE, cut], [])

    def _sends_activations(self, node: Node, step: Step) -> bool:
        rule, shapes = self.analysis.rules.get(node), [*map(self.analysis.shape, node.outputs)]
        if not (rule and rule.arithmetic and isinstance(step.gives[0], Partial) and all(shapes)):
            return False
        parts = [v for v, want in zip(node.inputs, step.wants) if isinstance(want, Split)]
        return self.costs.sends_activations(node.outputs[0], parts, rule.arithmetic(shapes))

    def _beginnings(self, node: Node, rule: Rule, scope: Scope) -> Iterator[tuple[Hashable, Span]]:
        """First the rows that another op has taken, then the outermost axes of the data."""
        data = [
            (value, axis, label)
            for value, axes in zip(node.inputs, rule.inputs)
            for axis, label in enumerate(axes)
            if not self.analysis.facts[value].weight
        ]
        for value, axis, label in data:
            if span := self._sliced.get((value, axis)):
                yield label, span
        for wanted in rule.outputs[0] or ():
            for value, axis, label in data:
                if label == wanted and label in rule.lengths:
                    total = self._rows(value, axis)
                    yield label, Span(total, scope.home(total))

    def _rows(self, value: Value, axis: int) -> Dim:
        """An axis may be rows and their steps, reshaped into one. Cut it between rows."""
        total: Dim = self.analysis.shape(value)[axis]
        while rule := self.analysis.rules.get(value.node):
            axes = rule.outputs[value.index] if value.index < len(rule.outputs) else None
            label = axes[axis] if axes else None
            sources = [(v, a) for v, a in zip(value.node.inputs, rule.inputs) if label in a]
            if label not in rule.lengths or not sources:
                break
            value, axis = sources[0][0], list(sources[0][1]).index(label)
            earlier = dims.resolve(rule.lengths[label][0])
            if self._is_enough(earlier) and dims.quotient(total, earlier) is not None:
                total = earlier
        return total

    def _is_enough(self, total: Dim) -> bool:
        return not isinstance(total, int) or total >= self.size

    def _fits(self, span: Span, length: Dim | None) -> bool:
        return length is not None and bool(dims.quotient(dims.resolve(length), span.total))

    def _along(self, node: Node, rule: Rule, label: Hashable, span: Span) -> Step | None:
        lengths = rule.lengths.get(label)
        if not (lengths and self._is_enough(span.total)):
            return None
        if not all(self._fits(span, length) for length in lengths):
            return None
        # Sums over spans that are on and off together can be added to each other.
        partial = Partial(Span(self.size, span.home) if isinstance(span.total, int) else span)
        lacking = WHOLE if label in rule.combined else partial
        wants: list[Placement | None] = [WHOLE] * len(node.inputs)
        gives: list[Placement] = [WHOLE] * len(node.outputs)
        for place, axes in enumerate(rule.inputs):
            if label in axes:
                wants[place] = Split(list(axes).index(label), span)
        for place, labels in enumerate(rule.outputs):
            if labels is not None:
                gives[place] = (
                    Split(list(labels).index(label), span) if label in labels else lacking
                )
        return Step(wants, gives, span, label)

    def _crosses(self, placement: Placement, scopes: list[Scope], shape: object = None) -> bool:
        """Whether the placement means the same in all these scopes, for a tensor of this shape."""
        if not isinstance(placement, Split | Partial):
            return False
        total, home = placement.span
        if not all(scope.sees(total) and scope.home(total) is home for scope in scopes):
            return False
        if isinstance(placement, Partial):
            return True
        return isinstance(shape, tuple) and self._fits(placement.span, shape[placement.axis])

    def _nested(self, node: Node, flow: Flow, scope: Scope) -> Step:
        scopes = [scope, *(self.analysis.scopes[body] for body in node.bodies)]

        def passes(placement: Placement, value: Value) -> bool:
            is_widened = isinstance(placement, Partial) and value.dtype == tf.float16
            return not is_widened and self._crosses(placement, scopes, self.analysis.shape(value))

        def choose(slot: int) -> bool:
            """Give a slot the placement that a body would like for it."""
            outputs = [body.outputs[slot] for body in flow.results]
            shaped = node.bodies[-1].args[slot].outputs[0] if flow.loops else node.outputs[slot]
            liked = [p for p in map(self.placements.get, outputs) if p and passes(p, shaped)]
            is_real = all(origin(value).node.op != "FakeParam" for value in outputs)
            if liked and is_real and (node, slot) not in self._slots:
                self._slots[node, slot] = liked[0]
                return True
            return False

        wants: list[Placement] = [WHOLE] * len(node.inputs)
        for arg, i in zip(node.bodies[-1].args, flow.feeds):
            placement = WHOLE if i is None else self.placements[node.inputs[i]]
            if i is not None and isinstance(placement, Split) and passes(placement, arg.outputs[0]):
                wants[i] = placement
                if flow.loops:
                    self._slots.setdefault((node, i), placement)
        slots = range(len(node.outputs) if flow.results else 0)
        while True:
            gives = [self._slots.get((node, slot), WHOLE) for slot in range(len(node.outputs))]
            wants = gives if flow.loops else wants
            for body in node.bodies:
                self._forward(
                    body, [WHOLE if i is None else wants[i] for i in flow.feeds], flow.loops
                )
            if not sum(map(choose, slots)):
                break
        outputs = [gives if b in flow.results else wholes(b.outputs) for b in node.bodies]
        return Step(list(wants), gives, body_outputs=outputs)

    def _container(self, node: Node, access: Access, contents: Contents) -> Step | None:
        if access.writes is not None and contents.placement is WHOLE and contents.assumed:
            item = self.placements[node.inputs[access.writes]]
            if isinstance(item, Split) and item.axis >= access.stacked:
                item = Split(item.axis - access.stacked, item.span)
                scopes = [self.analysis.scopes[graph] for graph in contents.graphs]
                if self._crosses(item, scopes, contents.assumed.resolved().shape):
                    contents.placement, self._changed = item, True
        if not isinstance(held := contents.placement, Split):
            return None
        step = Step([WHOLE] * len(node.inputs), [WHOLE] * len(node.outputs), held.span)
        if access.writes is not None:
            step.wants[access.writes] = Split(held.axis + access.stacked, held.span)
        if access.reads is not None:
            step.gives[access.reads] = Split(held.axis + access.stacked, held.span)
        return step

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
                self._take(node, self._demanded(node, rule, [demands[v] for v in node.outputs]))
            for value, want in zip(node.inputs, self.wants(node)):
                demands[value].update([want] if want else [])

    def _demanded(self, node: Node, rule: Rule, demands: list[set[Placement]]) -> Step | None:
        for axes, wanted in zip(rule.outputs, demands):
            if axes and isinstance(split := next(iter(wanted), None), Split):
                if not all(symbol.early for symbol in dims.symbols_of(split.span.total)):
                    return None
                step = self._along(node, rule, axes[split.axis], split.span)
                suits = step and all(d <= {p} for d, p in zip(demands, step.gives))
                return step if suits else None
        return None
