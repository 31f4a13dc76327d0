"""A model of one training step's time, from the cost of each layer and of the network.

- A bucket of gradients starts once backprop has yielded it and the bucket before it is done. It
  travels as a reduce-scatter and an allgather by recursive halving and doubling.
- Whole-batch BatchNormalization blocks on one small collective forward, and on one backward.
- The outputs are gathered once, and every node updates all weights once the last bucket is done.

It leaves out stragglers, congestion, the processor time that communication takes, and small
collectives that queue behind buckets. Each of these makes a real step slower.
"""

import math
from dataclasses import dataclass
from typing import Any

Profile = dict[str, Any]  # As `layer_times.py` reports it.


@dataclass(frozen=True)
class Fabric:
    latency: float  # Seconds for one message.
    bandwidth: float  # Bytes a second that a node sends while it receives as many.

    def allgather(self, total_bytes: float, nodes: int) -> float:
        return _hops(nodes) * self.latency + total_bytes * (nodes - 1) / nodes / self.bandwidth

    def allreduce(self, size: float, nodes: int) -> float:
        """The quicker of reduce-scatter with allgather, and of doubling with whole messages."""
        doubling = _hops(nodes) * (self.latency + size / self.bandwidth)
        return min(2 * self.allgather(size, nodes), doubling)


def _hops(nodes: int) -> int:
    return math.ceil(math.log2(nodes))


def _at_rows(seconds: list[float], batches: list[int], rows: int) -> float:
    """A line between the two measured batches, on which no row is cheaper than in the larger.

    A layer timed alone on one row stays in cache, which would project more than linear speed-ups.
    """
    proportional = seconds[-1] * rows / batches[-1]
    if rows >= batches[-1]:
        return proportional
    slope = (seconds[-1] - seconds[0]) / (batches[-1] - batches[0])
    return max(proportional, seconds[0] + slope * (rows - batches[0]))


def step_seconds(
    profile: Profile,
    rows: int,
    nodes: int,
    fabric: Fabric,
    speed: float = 1,
    bucket_bytes: int = 4 << 20,
    overlap: bool = True,
) -> float:
    """With `rows` on each node, and nodes `speed` times as fast as the core that was profiled."""
    layers = profile["layers"]

    def blocking(layer: dict[str, Any], phase: str) -> float:
        moments = fabric.allreduce(layer["moment_bytes"], nodes) if layer["moment_bytes"] else 0
        return _at_rows(layer[phase], profile["batches"], rows) / speed + moments

    now = sum(blocking(layer, "forward") for layer in layers)
    now += fabric.allgather(profile["output_bytes"] * rows * nodes, nodes)
    buckets, filled = [], 0
    for layer in reversed(layers):
        now += blocking(layer, "backward")
        filled += layer["gradient_bytes"]
        if filled >= bucket_bytes:
            buckets.append((now, filled))
            filled = 0
    if filled:
        buckets.append((now, filled))

    sent = 0 if overlap else now
    for ready, size in buckets:
        sent = max(sent, ready) + fabric.allreduce(size, nodes)
    return max(now, sent) + sum(layer["update"] for layer in layers) / speed
