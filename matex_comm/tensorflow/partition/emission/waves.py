"""The order in which ops are written: all that can run without the other ranks, then collectives.

Sums that do not depend on each other so travel together, and the ranks meet as seldom as the
graph allows.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator

from matex_comm.tensorflow.graphs.ir import Graph, Node, Value

Event = Node | Value  # an op has been written; a value has arrived


class Waves:
    def __init__(self, graph: Graph, needs: dict[Node, list[Value]], first: set[Node]) -> None:
        """`needs` has the inputs whose collectives an op waits for. `first` go before others."""
        self._keys = {node: (node not in first, place) for place, node in enumerate(graph.nodes)}
        self._nodes = graph.nodes
        self._waiting: dict[Event, list[Node]] = defaultdict(list)
        self._missing: dict[Node, int] = {}
        self._ready: list[tuple[bool, int]] = []
        for node in graph.nodes:
            events: set[Event] = {source for source in node.sources() if source in self._keys}
            events.update(needs.get(node, ()))
            self._missing[node] = len(events)
            for event in events:
                self._waiting[event].append(node)
            if not events:
                heapq.heappush(self._ready, self._keys[node])

    def wave(self) -> Iterator[Node]:
        while self._ready:
            node = self._nodes[heapq.heappop(self._ready)[1]]
            yield node
            self.happened([node])

    def happened(self, events: Iterable[Event]) -> None:
        for event in events:
            for node in self._waiting.pop(event, ()):
                self._missing[node] -= 1
                if not self._missing[node]:
                    heapq.heappush(self._ready, self._keys[node])

    @property
    def finished(self) -> bool:
        return not self._waiting
