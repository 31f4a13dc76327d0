"""Arranges the ranks. Where the batch alone would leave some idle, the samples are cut too."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition import dims
from matex_comm.tensorflow.partition.analysis import Analysis
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    Layout,
    MeshAxis,
    Partial,
    Split,
    Step,
    can_combine,
    splits_of,
)
from matex_comm.tensorflow.partition.planning import costs
from matex_comm.tensorflow.partition.planning.costs import Prices, Sizes
from matex_comm.tensorflow.partition.planning.planner import Planner

_GOOD = 0.88  # a balance that is not worth bettering
_BALANCES = (_GOOD, 0.97)  # with which a sample's axes are tried
_LEAST_GAIN = 1.05  # for which a simpler mesh is given up
_SMALL_SAMPLE = 50  # collectives' latencies: a sample with less work is never worth cutting
_HUGE_SAMPLE = 1 << 28  # elements of activations: one may not fit a rank, so the first run cuts it
_SQUARE = 16  # ranks from which two axes of a sample are cut


class Places(NamedTuple):
    """Where the ranks lie."""

    rank: int
    hosts: Sequence[int]  # by rank
    cores: Sequence[int] = ()  # by rank


class Division:
    """A mesh, and the plans along its axes."""

    def __init__(self, *planners: Planner) -> None:
        self.planners, self.analysis = planners, planners[0].analysis
        self.mesh, self.sizes = [each.axis for each in planners], planners[0].costs.sizes
        self.whole: Layout = (WHOLE,) * len(planners)
        self.weights = planners[0].weights  # which only a mesh of one axis cuts
        nodes = {node: None for each in planners for node in each.steps}
        self.steps: dict[Node, list[Step | None]] = {
            node: [each.steps.get(node) for each in planners] for node in nodes
        }

    def layout(self, value: Value) -> Layout:
        return tuple(each.placements[value] for each in self.planners)

    def wants(self, node: Node) -> list[Layout | None]:
        """None for an input that is taken as it lies."""
        if node not in self.steps:
            return [self.whole] * len(node.inputs)
        wants = zip(*(each.wants(node) for each in self.planners))
        return [None if None in layout else layout for layout in wants]

    def body_outputs(self, node: Node) -> list[list[Layout]]:
        bodies = zip(*(step.body_outputs for step in self.steps[node] if step))
        return [list(zip(*body)) for body in bodies]

    def cuts(self, node: Node) -> list[tuple[int, Step]]:
        """The mesh axes along which the op's work is divided."""
        return [(k, step) for k, step in enumerate(self.steps.get(node, ())) if step and step.span]

    def carried(self, node: Node) -> list[Value]:
        """The partial sums that the op hands on unsummed."""
        pairs = zip(node.inputs, self.wants(node) if node in self.steps and not node.bodies else ())
        return [v for v, want in pairs if any(isinstance(p, Partial) for p in want or ())]

    def likely_shapes(self, node: Node) -> list[tuple[int, ...]] | None:
        """Of the largest parts of an op's inputs and outputs, halos aside. None with no rule."""
        if node not in self.analysis.rules:
            return None
        layouts, shapes = [*self.wants(node), *map(self.layout, node.outputs)], []
        for value, layout in zip(node.inputs + node.outputs, layouts):
            shape = self.analysis.shape(value) or ()
            sizes = [n if isinstance(n, int) else dims.Guess(self.sizes.likely([n])) for n in shape]
            for k, split in splits_of(layout or self.whole):
                if self.sizes.known([shape[split.axis]]):  # or more ranks may bring more rows
                    sizes[split.axis] = -(-sizes[split.axis] // self.mesh[k].size)
            shapes.append(tuple(sizes))
        return shapes

    def opening(self, graph: Graph) -> set[Node]:
        return self.planners[-1].opening(graph)

    def is_sound(self) -> bool:
        """Whether the two axes agree on each loop's variables and lists, too."""
        if len(self.planners) == 1:
            return True
        first, second = (each.nesting.items for each in self.planners)
        layouts: list[Any] = [(split, second.get(contents)) for contents, split in first.items()]
        for node in self.steps:
            layouts += [*map(self.layout, node.outputs), *filter(None, self.wants(node))]
        return all(can_combine(*layout) for layout in layouts)

    def work(self) -> tuple[float, float]:
        """The busiest rank's, and all."""
        mine = everything = 0.0
        for node in self.analysis.rules:
            shares = (self.planners[k].costs.share(step.span) for k, step in self.cuts(node))
            mine += self.sizes.work(node) * math.prod(shares)
            everything += self.sizes.work(node)
        return mine, everything

    def time(self) -> float:
        """Of one run, counting each loop's body once."""
        moves: dict[object, float] = {}
        for node in self.analysis.top.walk():
            for value, want in zip(node.inputs, self.wants(node)):
                for k in range(len(self.mesh)) if want else ():
                    assert want
                    cost = self._traffic(node, value, want, k)
                    moves[value, k, want[k]] = max(moves.get((value, k, want[k]), 0), cost)
        return self.work()[0] + sum(moves.values())

    def _traffic(self, node: Node, value: Value, want: Layout, k: int) -> float:
        """For one input of an op, along one axis of the mesh."""
        axis_costs, have, step = (
            self.planners[k].costs,
            self.layout(value),
            self.planners[k].steps.get(node),
        )
        if k and all(isinstance(each, Partial) for each in have):  # one sum serves both axes
            return 0
        cost, rule = axis_costs.move(value, have[k], cut := want[k]), self.analysis.rules.get(node)
        if step and rule and step.label in rule.windows and isinstance(cut, Split):
            cost += axis_costs.halo(value, cut.span)
        if len(want) > 1 and isinstance(other := want[1 - k], Split):
            sent = max(cost - axis_costs.latency, 0)
            cost -= sent * (1 - self.planners[1 - k].costs.share(other.span))
        return cost

    def describe(self) -> str:
        """For `matex plan` and the verdict."""
        parts = ["the batch" if self._cuts_the_batch(p) else "each sample" for p in self.planners]
        mesh = " x ".join(str(axis.size) for axis in self.mesh)
        shards = len(self.weights.shards)
        text = f"{mesh}: {' and '.join(dict.fromkeys(parts))}"
        return text + f"; {shards} variable{'s' * (shards > 1)} in shards" * bool(shards)

    def _cuts_the_batch(self, planner: Planner) -> bool:
        """For most of the work that it divides."""
        lead = 0
        for node, step in planner.steps.items():
            if step.span and not step.span.of_weights:
                is_first = Split(0, step.span) in step.wants
                total = step.span.total
                is_batch = is_first and (total in self.analysis.batch or not isinstance(total, int))
                lead += self.sizes.work(node) * (1 if is_batch else -1)
        return lead >= 0


def choose(analysis: Analysis, ranks: Places, prices: Prices) -> Division:
    sizes, size = Sizes(analysis, prices.rows), len(ranks.hosts)
    if prices.rows is None and _sample(analysis)[1] >= _HUGE_SAMPLE:
        sizes = Sizes(analysis, 1)
    cores = tuple(ranks.cores) if len(set(ranks.cores)) > 1 else ()
    line = MeshAxis(size, ranks.rank, cores=cores)
    best = Division(Planner(sizes, line, prices))
    mine, everything = best.work()
    is_short = any(1 < (sizes.known([rows]) or 0) < size for rows in analysis.batch)
    if (
        mine * _GOOD * size <= everything and not is_short
    ) or everything < _SMALL_SAMPLE * costs.LATENCY:
        return best
    time = best.time()
    for other in _others(sizes, line, ranks, prices):
        if other.is_sound() and (quicker := other.time()) * _LEAST_GAIN < time:
            best, time = other, quicker
    return best


def _others(sizes: Sizes, line: MeshAxis, ranks: Places, prices: Prices) -> Iterator[Division]:
    yield from (Division(Planner(sizes, line, prices, balance)) for balance in _BALANCES)
    for count in () if line.cores else _group_counts(sizes, line.size):
        yield of_groups(sizes, count, ranks, prices)


def of_groups(sizes: Sizes, count: int, ranks: Places, prices: Prices) -> Division:
    """A mesh of two axes. A group exchanges halos, so it lies on one host if it can."""
    size, sharers = len(ranks.hosts), min(map(ranks.hosts.count, ranks.hosts))
    place, members = (
        sorted(range(size), key=ranks.hosts.__getitem__).index(ranks.rank),
        size // count,
    )
    group, member = divmod(place, members)
    between = Prices(prices.byte_cost, rows=prices.rows)
    within = between._replace(byte_cost=0) if sharers % members == 0 else between
    first = Planner(sizes, MeshAxis(count, group, member), between, _GOOD)
    return Division(first, Planner(sizes, MeshAxis(members, member, group), within, _GOOD, first))


def _group_counts(sizes: Sizes, size: int) -> set[int]:
    """As many groups as the batch can keep busy, and as make the mesh a square."""
    divisors = [count for count in range(2, size) if size % count == 0]
    batch = max((sizes.known([rows]) or 1 for rows in sizes.analysis.batch), default=1)
    busy = [count for count in divisors if costs.balance(batch, count) >= _GOOD]
    square = [count for count in divisors if count * count <= size and size >= _SQUARE]
    return {*busy[-1:], *square[-1:]}


def _sample(analysis: Analysis) -> tuple[int, int]:
    """The work and the activations of one row, in the tensors whose rows are open."""
    sizes, work, elements = Sizes(analysis, 1), 0, 0
    for node, rule in analysis.rules.items():
        shape = analysis.shape(node.outputs[0])
        symbols = dims.symbols_of(dims.product(shape or ()))
        if symbols and all(map(costs.is_rows, symbols)) and not rule.regroups:
            work, elements = work + sizes.work(node), elements + sizes.of(node.outputs[0])
    return work, elements


class Doubt(NamedTuple):
    """For which rows of the data a graph is worth planning again, once a run has shown them."""

    always: bool = False
    ranks: int = 0  # if these cannot share the rows well

    def __bool__(self) -> bool:
        return self.always or bool(self.ranks)

    def matters(self, rows: int) -> bool:
        return rows > 0 and (
            self.always or (self.ranks > 0 and costs.balance(rows, self.ranks) < _GOOD)
        )


def doubt(division: Division, prices: Prices) -> Doubt:
    if prices.rows:
        return Doubt()
    analysis = division.analysis
    has_open_lengths = any(symbol.early and symbol.axis for symbol in analysis.symbols())
    is_large = has_open_lengths or _sample(analysis)[0] >= _SMALL_SAMPLE * costs.LATENCY
    is_guess = division.sizes.rows is not None or division.weights.wants_rows()
    return Doubt(is_guess, math.prod(axis.size for axis in division.mesh) * is_large)
