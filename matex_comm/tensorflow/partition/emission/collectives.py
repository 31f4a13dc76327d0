"""The collectives of one graph, chained so that every rank makes them in the same order."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from matex_comm import scheduler
from matex_comm.tensorflow.graphs import numbers
from matex_comm.tensorflow.graphs.ir import Builder, Node, Value
from matex_comm.tensorflow.partition.emission.shares import Share

MOVE = "MatexMove"
SUM, SCATTER, GATHER = range(3)  # the modes of a bucket
_HALVES = (tf.float16, tf.bfloat16)


@dataclass
class Lanes:
    """Blocking collectives form one chain, and the starts of buckets another."""

    b: Builder
    blocking: list[Node] = field(default_factory=list)  # the latest of each, if any
    starts: list[Node] = field(default_factory=list)

    @functools.cached_property
    def token(self) -> Value:
        return self.b.order_token()

    def join(self, node: Node) -> None:
        """For an op that may do either."""
        node.control += self.blocking + self.starts
        self.blocking = self.starts = [node]

    def _block(self, op: str, share: Share, x: Value | list[Value], what: str) -> list[Value]:
        return self.block(op, share.description(self.b), x, what=what[:190])

    def block(self, op: str, *inputs: Value | list[Value], **attrs: Any) -> list[Value]:
        node = self.b.node(op, self.token, *inputs, **attrs)
        node.control += self.blocking
        self.blocking = [node]
        return node.outputs

    def gather(self, share: Share, part: Value, what: str) -> Value:
        return self._block("MatexGather", share, part, f"the rows of {what}")[0]

    def move(self, share: Share, x: Value, box: list[Value], adds: bool, what: str) -> Value:
        """`box` has where `x` begins, and the start and the size of what this rank wants."""
        b, n = self.b, share.numbers
        head = numbers.vector(b, [n["parts"], share.axis.group, n["counts"]])
        joined = b.cast(b("ConcatV2", [head, *box], b.constant(0)), tf.int64)
        return self.block(MOVE, joined, x, flag=int(adds), what=f"the parts of {what}"[:190])[0]

    def sum(self, share: Share, parts: list[Value], what: str) -> list[Value]:
        """One collective for each type."""
        b, sums = self.b, list(parts)
        by_type = defaultdict(list)
        for place, part in enumerate(parts):
            by_type[tf.float32 if part.dtype in _HALVES else part.dtype].append(place)
        for dtype, places in by_type.items():
            terms = [b.cast(parts[place], dtype) for place in places]
            for place, total in zip(
                places, self._block("MatexSum", share, terms, f"the sum of {what}")
            ):
                sums[place] = b.cast(total, parts[place].dtype)
        return sums


class Round:
    """Tensors that do not depend on each other's arrival. The scheduler starts their buckets."""

    def __init__(
        self,
        lanes: Lanes,
        scale: Callable[[], Value],
        buckets: list[scheduler.Bucket],
        started: Callable[[tuple["Round", scheduler.Bucket]], None],
        mode: int = SUM,
        cuts: Mapping[int, tuple[int, int]] = {},
    ) -> None:
        """`cuts` has, by key, the axis along which a tensor is in shards, and its length."""
        self._lanes, self._scale, self._started = lanes, functools.cache(scale), started
        self._dispatcher = scheduler.Dispatcher(buckets, self._start)
        self._parts: dict[int, Value] = {}
        self.mode, self._cuts = mode, cuts
        self._ends_round = mode != GATHER

    def arrived(self, key: int, part: Value) -> None:
        self._parts[key] = part
        self._dispatcher.arrived(key)

    def _attrs(self, bucket: scheduler.Bucket) -> dict[str, Any]:
        cuts = [number for key in bucket.keys for number in self._cuts.get(key, ())]
        return {"number": bucket.slot, **({"mode": self.mode, "cuts": cuts} if cuts else {})}

    def _start(self, bucket: scheduler.Bucket) -> None:
        lanes, parts = self._lanes, [self._parts[key] for key in bucket.keys]
        node = lanes.b.node("MatexStart", lanes.token, self._scale(), parts, **self._attrs(bucket))
        node.control += lanes.starts
        lanes.starts = [node]
        self._started((self, bucket))

    def wait(self, bucket: scheduler.Bucket, after: list[Node]) -> list[Value]:
        lanes, parts = self._lanes, [self._parts[key] for key in bucket.keys]
        if self.mode != SUM:  # the wait needs only their type, so a whole gradient can be freed
            parts = [lanes.b.constant([], part.dtype) for part in parts]
        attrs = {**self._attrs(bucket), "flag": int(self._ends_round)}
        what = "the shards of {} weights" if self.mode == GATHER else "the sum of {} gradients"
        node = lanes.b.node(
            "MatexWait", lanes.token, lanes.token, parts, what=what.format(len(parts)), **attrs
        )
        node.control += after
        lanes.join(node)
        self._ends_round = False
        return node.outputs
