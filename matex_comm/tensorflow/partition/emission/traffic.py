"""The collectives for which ops wait together: sums and gathers, at once or by bucket.

Any other change of layout is written where its result is needed.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from matex_comm import _core, scheduler
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition.emission.collectives import GATHER, SCATTER, SUM, Round
from matex_comm.tensorflow.partition.emission.redistribution import Redistributor, is_sum
from matex_comm.tensorflow.partition.placements import Layout, Split
from matex_comm.tensorflow.partition.planning import costs
from matex_comm.tensorflow.partition.planning.meshes import Division
from matex_comm.tensorflow.partition.rules import HEAVY

_MOST_BUCKETS = _core.SLOTS // 16  # in one round


@dataclass
class Job:
    """What the graphs of one plan share."""

    division: Division
    rank: int
    bucket_bytes: int
    overlap: bool
    on_gpu: bool
    slots: Iterator[int] = field(default_factory=lambda: itertools.cycle(range(_core.SLOTS)))
    sent: list[Value] = field(default_factory=list)  # all that travels, in order
    origins: dict[Node, tuple[Node, bool]] = field(default_factory=dict)  # as in `Plan`


class Traffic:
    def __init__(self, job: Job, graph: Graph, outputs: list[Layout], mover: Redistributor) -> None:
        self._job, self._division, self._mover = job, job.division, mover
        self._analysis, self._sizes = job.division.analysis, job.division.sizes
        reads = {node: list(zip(node.inputs, job.division.wants(node))) for node in graph.nodes}
        wanted: dict[Value, set[Layout]] = defaultdict(set)
        for value, want in itertools.chain(*reads.values(), zip(graph.outputs, outputs)):
            if self._differs(value, want) and want:
                wanted[value].add(want)
        # The layout in which each arrives. Its readers take their own from that.
        self.arrivals = {v: layout for v in wanted if (layout := self._arrival(v, wanted[v]))}
        self.needs = {
            node: [v for v, want in pairs if v in self.arrivals and self._differs(v, want)]
            for node, pairs in reads.items()
        }
        self._values = self._by_origin(graph)
        self._keys = {value: key for key, value in enumerate(self._values)}
        self._pending: dict[Value, Value] = {}
        self._started: deque[tuple[Round, scheduler.Bucket]] = deque()
        self._late: set[Value] = set()  # these wait for gradients, and nothing divided for them
        self._rounds = self._plan_buckets(graph)

    def _differs(self, value: Value, want: Layout | None) -> bool:
        return want is not None and self._division.layout(value) not in (self._division.whole, want)

    def _arrival(self, value: Value, wanted: set[Layout]) -> Layout | None:
        have, whole = self._division.layout(value), self._division.whole
        if whole in wanted:
            return whole
        if not is_sum(have):
            return None
        [want, *others] = wanted
        if not others and self._as_shards(value, want) and self._is_gradient(value):
            return want
        return whole if others or self._sizes.of(value) < costs.LARGE else None

    def _as_shards(self, value: Value, layout: Layout) -> tuple[int, int] | None:
        """The axis and its length, if it is cut as the core's buckets can be."""
        [cut, *others] = layout
        if others or not (isinstance(cut, Split) and cut.span.of_weights):
            return None
        length = self._analysis.shape(value)[cut.axis]
        return (cut.axis, length) if length == cut.span.total and value.dtype.is_floating else None

    def _by_origin(self, graph: Graph) -> list[Value]:
        """In the order of backprop, whatever order the script then handles its gradients in."""
        places: dict[Value, tuple[int, ...]] = {}  # no two alike, or a set's order would decide
        for place, node in enumerate(graph.args + graph.nodes):
            terms = self._division.carried(node)
            for value in node.outputs:
                origin = max((places[v][:2] for v in terms), default=(place, value.index))
                places[value] = (*origin, place)
        return sorted(self.arrivals, key=places.__getitem__)

    def _plan_buckets(self, graph: Graph) -> dict[Value, Round]:
        """A sum of a weight's size, for which only an update waits, is a gradient."""
        urgent: set[Value] = set()
        for node in reversed(graph.nodes):
            spans = [step.span for _, step in self._division.cuts(node) if step.span]
            is_work = any(node.op in HEAVY or not span.of_weights for span in spans)
            is_work |= bool(node.bodies) and node in self._division.steps
            if is_work or not urgent.isdisjoint(node.outputs):
                urgent.update(v for v, w in zip(node.inputs, self._division.wants(node)) if w)
        modes = {v: mode for v in self._values if (mode := self._mode(v, v in urgent)) is not None}

        depths: dict[Node, int] = defaultdict(int)
        for node in graph.nodes:
            after = [depths[v.node] + 1 for v in self.needs[node] if v in modes]
            depths[node] = max([*after, *(depths[source] for source in node.sources())], default=0)
        self._late = {v for v in self._values if depths[v.node] and v not in urgent}
        groups: dict[Hashable, list[Value]] = defaultdict(list)
        for value, mode in modes.items():
            have = None if mode == GATHER else self._division.layout(value)
            groups[mode, depths[value.node], have].append(value)
        rounds = [(self._round(modes[values[0]], values), values) for values in groups.values()]
        return {value: round for round, values in rounds for value in values}

    def _mode(self, value: Value, is_urgent: bool) -> int | None:
        if self._is_gradient(value) and not is_urgent:
            return SUM if self.arrivals[value] == self._division.whole else SCATTER
        is_weight = self._analysis.facts[value].weight
        return (
            GATHER if is_weight and self._as_shards(value, self._division.layout(value)) else None
        )

    def _is_gradient(self, value: Value) -> bool:
        is_float = is_sum(self._division.layout(value)) and value.dtype.is_floating
        return is_float and self._sizes.is_like_weights(value)

    def _round(self, mode: int, values: list[Value]) -> Round:
        sized = [
            scheduler.Gradient(self._keys[v], dtype, self._sizes.of(v) * dtype.size)
            for v in values
            for dtype in [tf.float32 if v.dtype == tf.float16 and mode != GATHER else v.dtype]
        ]
        buckets = scheduler.plan(sized, self._job.bucket_bytes, _MOST_BUCKETS)
        buckets = [scheduler.Bucket(next(self._job.slots), bucket.keys) for bucket in buckets]
        mover, have = self._mover, self._division.layout(values[0])
        shards = {
            v: self._division.layout(v) if mode == GATHER else self.arrivals[v] for v in values
        }

        def scale() -> Value:
            if not isinstance(cut := shards[values[0]][0], Split):
                return mover.summation(have).scale(mover.b)
            rows = mover.share(0, cut.span)  # all spans of weights are on and off together
            return (rows if mode == GATHER else mover.summation(have)).scale(
                mover.b, rows.numbers["on"]
            )

        cuts = {self._keys[v]: cut for v in values if (cut := self._as_shards(v, shards[v]))}
        return Round(mover.lanes, scale, buckets, self._started.append, mode, cuts)

    def produced(self, value: Value, part: Value) -> None:
        if value in self._keys:
            self._pending[value] = part
            if self._job.overlap:
                self._dispatch([value])

    def _dispatch(self, values: list[Value]) -> None:
        for value in filter(self._rounds.__contains__, values):
            self._rounds[value].arrived(self._keys[value], self._pending.pop(value))

    def meet(self, latest: list[Node]) -> dict[Value, Value]:
        """Write the next collectives, and return what they bring; nothing once all is done.

        `latest` are the ops since the last of them. They go before a wait, which would block them.
        """
        lanes = self._mover.lanes
        values = sorted(self._pending.keys() - self._rounds.keys(), key=self._keys.__getitem__)
        if values and not (self._started and self._late.issuperset(values)):
            arrived = self._at_once(values)
        else:
            if not self._job.overlap and self._pending:  # buckets start only now
                lanes.starts = lanes.starts + latest
                self._dispatch(sorted(self._pending, key=self._keys.__getitem__))
            if not self._started:
                return {}
            round, bucket = self._started.popleft()
            values = [self._values[key] for key in bucket.keys]
            after = [n for n in latest if n.stateful or (round.mode == GATHER and n.op in HEAVY)]
            arrived = dict(zip(values, round.wait(bucket, after)))
        self._job.sent += values
        return {value: lanes.b.cast(made, value.dtype) for value, made in arrived.items()}

    def _at_once(self, values: list[Value]) -> dict[Value, Value]:
        arrived, sums, mover = {}, defaultdict(list), self._mover
        for value in values:
            have, want = self._division.layout(value), self.arrivals[value]
            if is_sum(have) and want == self._division.whole:
                sums[have].append(value)
            else:
                part, shape = self._pending.pop(value), self._analysis.shape(value)
                arrived[value] = mover.change(part, shape, have, want, str(value))
        for have, group in sums.items():
            parts = [self._pending.pop(value) for value in group]
            arrived.update(zip(group, mover.lanes.sum(mover.summation(have), parts, str(group[0]))))
        return arrived
