"""A step's time on a cluster, from a rehearsal of one rank's part and from the link's speed.

A rehearsal has the rank's own work, and the moment and size of each of its collectives. Here a
bucket travels once it has started and the one before it has arrived, and any other collective
blocks. Stragglers, congestion and the processor time of the network are left out, and the ranks of
a host slow each other no more than two do. Each of these makes a real step slower.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from matex_comm.forecast.costs import Cost

_ENOUGH = 0.8  # of the best gain


@dataclass(frozen=True)
class Link:
    latency: float  # seconds for one message
    bandwidth: float  # bytes a second that a host sends while it receives as many

    def allreduce(self, size: float, hosts: int) -> float:
        """The quicker of reduce-scatter with allgather, and of doubling with whole messages."""
        hops = math.ceil(math.log2(hosts))
        halving = 2 * (hops * self.latency + size * (hosts - 1) / hosts / self.bandwidth)
        return min(halving, hops * (self.latency + size / self.bandwidth))

    def move(self, size: float, hosts: int) -> float:
        """All hosts compare their headers, and then each sends this much."""
        hops = math.ceil(math.log2(hosts)) + bool(size)
        return hops * self.latency + size / self.bandwidth


@dataclass(frozen=True)
class Cluster:
    link: Link
    ranks_per_host: int = 1
    cores: int = 1  # of each rank
    speed: float = 1  # of a rank, over the one that rehearses
    compressed: bool = False
    crowding: float | None = None  # how many times slower a rank is for sharing its host, if known

    def hosts(self, ranks: int) -> int:
        return math.ceil(ranks / self.ranks_per_host)

    def sharers(self, ranks: int) -> int:
        return ranks // self.hosts(ranks)


class Peers(NamedTuple):
    """The ranks with which one exchanges its boxes in a move: the nearest `number` of its group."""

    number: int = 0
    group: int = 1  # its size
    stride: int = 1  # ranks from one member to the next

    def remote(self, ranks_per_host: int) -> float:
        """The share of them that lies on other hosts, on average."""
        near = max(ranks_per_host // self.stride, 1)
        return 0 if near >= self.group else max(1 / near, (self.number + 1 - near) / self.number)


class Event(NamedTuple):
    at: float  # seconds into the rehearsal
    kind: Literal["start", "wait", "sum", "move", "update", "loading"]
    amount: float  # bytes; for the last two, seconds of work that the ranks would share
    slot: int = -1  # of a bucket
    peers: Peers = Peers()


@dataclass(frozen=True)
class Rehearsal:
    """Steps of one of `ranks` ranks, whose collectives take no time."""

    ranks: int
    seconds: float  # of a typical step
    steps: int  # that the events cover
    events: list[Event]  # in order
    costs: list[Cost]
    memory: int  # resident bytes
    divided: float  # the share of the arithmetic
    splits: str = ""  # the mesh and what it cuts, in words


class Forecast(NamedTuple):
    ranks: int
    seconds: float
    waiting: float  # the seconds of those that go to the link
    memory: int


def forecast(rehearsal: Rehearsal, cluster: Cluster) -> Forecast:
    ranks = rehearsal.ranks
    hosts, parts = cluster.hosts(ranks), {"update": cluster.sharers(ranks), "loading": ranks}
    speed = cluster.speed / (cluster.crowding or 1 if ranks > hosts else 1)
    saved = waited = link_free = 0.0
    arrivals: dict[int, float] = {}
    for event in rehearsal.events:
        now = (event.at - saved) / speed + waited
        if event.kind in parts:
            saved += event.amount * (1 - 1 / parts[event.kind])
        elif event.kind == "start":
            size = event.amount / (2 if cluster.compressed else 1)
            link_free = max(link_free, now) + cluster.link.allreduce(size, hosts)
            arrivals[event.slot] = link_free
        elif event.kind == "wait":
            waited += max(arrivals.pop(event.slot, now) - now, 0)
        else:
            seconds = _blocking(event, cluster, ranks)
            waited += seconds
            link_free = max(link_free, now) + seconds  # buckets on their way lose that time
    work = (rehearsal.seconds - saved / rehearsal.steps) / speed
    waiting = waited / rehearsal.steps
    return Forecast(ranks, work + waiting, waiting, rehearsal.memory)


def _blocking(event: Event, cluster: Cluster, ranks: int) -> float:
    """A sum crosses the link once for each host. In a move, each rank sends its own boxes."""
    hosts, sharers = cluster.hosts(ranks), min(cluster.ranks_per_host, ranks)
    if event.kind == "sum":
        return cluster.link.allreduce(event.amount, hosts)
    return cluster.link.move(event.amount * sharers * event.peers.remote(sharers), hosts)


def enough(forecasts: list[Forecast]) -> Forecast:
    """The one with the fewest ranks that comes near the best."""
    best = min(each.seconds for each in forecasts)
    return min(each for each in forecasts if _ENOUGH * each.seconds <= best)
