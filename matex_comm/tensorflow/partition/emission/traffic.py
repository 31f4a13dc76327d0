"""How each value that is needed whole gets there: gathered, summed at once, or by bucket."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from matex_comm import _core, scheduler
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition.emission.meetings import Lanes, Round
from matex_comm.tensorflow.partition.emission.shares import Share
from matex_comm.tensorflow.partition.placements import WHOLE, Partial, Placement, Span, Split
from matex_comm.tensorflow.partition.planner import Planner

_MOST_BUCKETS = _core.SLOTS // 16  # in one round


@dataclass
class Job:
    """What the graphs of one plan share."""

    planner: Planner
    rank: int
    bucket_bytes: int
    overlap: bool
    on_gpu: bool
    slots: Iterator[int] = field(default_factory=lambda: itertools.cycle(range(_core.SLOTS)))
    sent: list[Value] = field(default_factory=list)  # all that travels, in order
    origins: dict[Node, tuple[Node, bool]] = field(default_factory=dict)  # as in `Plan`

    def __post_init__(self) -> None:
        analysis = self.planner.analysis
        weights = [value for value, fact in analysis.facts.items() if fact.weight and fact.shape]
        self.weight_sizes = set(map(analysis.size, weights))


class Traffic:
    def __init__(
        self,
        job: Job,
        graph: Graph,
        outputs: list[Placement],
        lanes: Lanes,
        share: Callable[[Span], Share],
    ) -> None:
        self._job, self._planner, self._lanes, self._share = job, job.planner, lanes, share
        self.needs = {
            node: self._moved(node.inputs, job.planner.wants(node)) for node in graph.nodes
        }
        moved = {*itertools.chain(*self.needs.values()), *self._moved(graph.outputs, outputs)}
        self._keys = {value: key for key, value in enumerate(self._by_origin(graph, moved))}
        self._pending: dict[Value, Value] = {}
        self._started: deque[tuple[Round, scheduler.Bucket]] = deque()
        self._values = list(self._keys)
        self._rounds = self._plan_buckets(graph)

    def _moved(self, values: list[Value], wants: Sequence[Placement | None]) -> list[Value]:
        placements = self._planner.placements
        return [v for v, want in zip(values, wants) if want and placements[v] not in (WHOLE, want)]

    def _by_origin(self, graph: Graph, moved: set[Value]) -> list[Value]:
        """In the order of backprop, whatever order the script then handles its gradients in."""
        places: dict[Value, tuple[int, ...]] = {}  # no two alike, or a set's order would decide
        for place, node in enumerate(graph.args + graph.nodes):
            terms = self._planner.carried(node)
            for value in node.outputs:
                origin = max((places[v][:2] for v in terms), default=(place, value.index))
                places[value] = (*origin, place)
        return sorted(moved, key=places.__getitem__)

    def _plan_buckets(self, graph: Graph) -> dict[Value, Round]:
        """A sum of a weight's size, for which no divided work waits, is a gradient."""
        urgent: set[Value] = set()
        for node in reversed(graph.nodes):
            step = self._planner.steps.get(node)
            if (step and (step.span or node.bodies)) or not urgent.isdisjoint(node.outputs):
                urgent.update(v for v, want in zip(node.inputs, self._planner.wants(node)) if want)
        gradients = {
            value for value in self._keys if value not in urgent and self._is_gradient(value)
        }

        depths: dict[Node, int] = defaultdict(int)
        for node in graph.nodes:
            after = [depths[v.node] + 1 for v in self.needs[node] if v in gradients]
            depths[node] = max([*after, *(depths[source] for source in node.sources())], default=0)
        groups = defaultdict(list)
        for value in filter(gradients.__contains__, self._values):
            groups[depths[value.node], self._span(value)].append(value)
        return {
            v: r for (_, span), vs in groups.items() for r in [self._round(span, vs)] for v in vs
        }

    def _is_gradient(self, value: Value) -> bool:
        is_sum = isinstance(self._planner.placements[value], Partial) and value.dtype.is_floating
        shape = self._planner.analysis.facts[value].shape
        return (
            is_sum and bool(shape) and self._planner.analysis.size(value) in self._job.weight_sizes
        )

    def _span(self, value: Value) -> Span:
        placement = self._planner.placements[value]
        assert isinstance(placement, Split | Partial)
        return placement.span

    def _round(self, span: Span, values: list[Value]) -> Round:
        sized = [
            scheduler.Gradient(self._keys[v], dtype, self._planner.analysis.size(v) * dtype.size)
            for v in values
            for dtype in [tf.float32 if v.dtype == tf.float16 else v.dtype]
        ]
        buckets = scheduler.plan(sized, self._job.bucket_bytes, _MOST_BUCKETS)
        buckets = [scheduler.Bucket(next(self._job.slots), bucket.keys) for bucket in buckets]
        return Round(self._lanes, lambda: self._share(span), buckets, self._started.append)

    def produced(self, value: Value, part: Value) -> None:
        if value in self._keys:
            self._pending[value] = part
            if self._job.overlap:
                self._dispatch([value])

    def _dispatch(self, values: list[Value]) -> None:
        for value in filter(self._rounds.__contains__, values):
            self._rounds[value].arrived(self._keys[value], self._pending.pop(value))

    def meet(self, latest: list[Node]) -> dict[Value, Value]:
        """Write the next collectives, and return what they make whole; nothing once all is done.

        `latest` are the ops since the last meeting. They go before a wait, which would block them.
        """
        values = sorted(self._pending.keys() - self._rounds.keys(), key=self._keys.__getitem__)
        if values:
            wholes = self._at_once(values)
        else:
            if self._pending:  # without overlap, buckets start only now
                self._lanes.starts = self._lanes.starts + latest
                self._dispatch(sorted(self._pending, key=self._keys.__getitem__))
            if not self._started:
                return {}
            round, bucket = self._started.popleft()
            values = [self._values[key] for key in bucket.keys]
            wholes = dict(zip(values, round.wait(bucket, [n for n in latest if n.stateful])))
        self._job.sent += values
        return {value: self._lanes.b.cast(whole, value.dtype) for value, whole in wholes.items()}

    def _at_once(self, values: list[Value]) -> dict[Value, Value]:
        wholes, sums = {}, defaultdict(list)
        for value in values:
            placement, shape = (
                self._planner.placements[value],
                self._planner.analysis.facts[value].shape,
            )
            if isinstance(placement, Split):
                share, part = self._share(placement.span), self._pending.pop(value)
                wholes[value] = self._lanes.gather(
                    share, part, str(value), placement.axis, len(shape or ())
                )
            else:
                sums[self._span(value)].append(value)
        for span, group in sums.items():
            parts = [self._pending.pop(value) for value in group]
            wholes.update(zip(group, self._lanes.sum(self._share(span), parts, str(group[0]))))
        return wholes
