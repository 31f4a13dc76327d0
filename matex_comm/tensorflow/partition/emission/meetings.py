"""The collectives of one graph, chained so that every rank makes them in the same order."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import tensorflow as tf

from matex_comm import scheduler
from matex_comm.tensorflow.graphs.ir import Builder, Node, Value
from matex_comm.tensorflow.partition.emission.shares import Share

_HALVES = (tf.float16, tf.bfloat16)


@dataclass
class Lanes:
    """Blocking collectives form one chain, and the starts of buckets another."""

    b: Builder
    blocking: list[Node] = field(default_factory=list)  # the latest of each, if any
    starts: list[Node] = field(default_factory=list)

    @cached_property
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

    def gather(self, share: Share, part: Value, what: str, axis: int = 0, rank: int = 1) -> Value:
        def swap(value: Value) -> Value:
            order = [{0: axis, axis: 0}.get(a, a) for a in range(rank)]
            return self.b("Transpose", value, self.b.constant(order)) if axis else value

        return swap(self._block("MatexGather", share, swap(part), f"the rows of {what}")[0])

    def sum(self, share: Share, parts: list[Value], what: str) -> list[Value]:
        """One meeting for each type."""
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
    """Gradients that do not depend on each other's sums. The scheduler starts their buckets."""

    def __init__(
        self,
        lanes: Lanes,
        share: Callable[[], Share],
        buckets: list[scheduler.Bucket],
        started: Callable[[tuple["Round", scheduler.Bucket]], None],
    ) -> None:
        self._lanes, self._share, self._started = lanes, share, started
        self._dispatcher = scheduler.Dispatcher(buckets, self._start)
        self._parts: dict[int, Value] = {}
        self._checked = False

    def arrived(self, key: int, part: Value) -> None:
        self._parts[key] = part
        self._dispatcher.arrived(key)

    def _start(self, bucket: scheduler.Bucket) -> None:
        lanes, b = self._lanes, self._lanes.b
        # The core passes a bucket with a negative scale through.
        on = self._share().scalar("on", b, tf.float64)
        scale = b("Sub", b("AddV2", on, on), b.constant(1, tf.float64))
        parts = [self._parts[key] for key in bucket.keys]
        node = b.node("MatexStart", lanes.token, scale, parts, number=bucket.slot)
        node.control += lanes.starts
        lanes.starts = [node]
        self._started((self, bucket))

    def wait(self, bucket: scheduler.Bucket, after: list[Node]) -> list[Value]:
        lanes, parts = self._lanes, [self._parts[key] for key in bucket.keys]
        attrs = {"number": bucket.slot, "flag": int(not self._checked)}
        what = f"the sum of {len(parts)} gradients"
        node = lanes.b.node("MatexWait", lanes.token, lanes.token, parts, what=what, **attrs)
        node.control += after
        lanes.join(node)
        self._checked = True
        return node.outputs
