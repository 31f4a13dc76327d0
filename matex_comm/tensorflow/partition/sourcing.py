"""Finds the ops of a served graph that only rank 0 can run, and sends the workers their results.

Rank 0 has all the data, all the effects and every resource. The workers have copies of some
variables and constants. A string, a resource or a variant cannot travel, so an op that only rank 0
runs takes with it every other op that touches one of its own.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.partition.flow import LATER, MEASURES, Flow, flow_of

SHARE, DEAL = "MatexShare", "MatexDeal"
_HARMLESS = ("CheckNumerics", "CheckNumericsV2", "Empty")  # stateful only to stay where they are
_PICKS = ("GatherV2", "GatherNd", "Slice", "StridedSlice")
_LARGE = 1 << 22  # elements: rank 0 keeps so large a tensor, if the graph only picks from it
Item = Node | Value


class Sources(NamedTuple):
    mirrored: Collection[int] = ()  # the places of the arguments that the workers can have too
    foreign: Collection[str] = ()  # ops that some worker's TensorFlow lacks


def is_own(node: Node) -> bool:
    return ir.OWN in node.attrs


def own_in(top: Graph) -> set[Node]:
    return {node for graph in top.graphs() for node in graph.args + graph.nodes if is_own(node)}


def mark(top: Graph, sources: Sources) -> None:
    search = _Search(sources.foreign)
    search.spread(arg for place, arg in enumerate(top.args) if place not in sources.mirrored)
    search.survey(top, is_late=False)
    for node in search.found():
        node.set(**{ir.OWN: True})
    _share(top, returns_to_rank_0=True)


def stand_in(b: Builder, dtype: tf.DType) -> Value:
    """What a worker has in place of one of rank 0's values: no rows."""
    if dtype == tf.resource:
        return b.order_token()
    if dtype == tf.variant:
        return b("OptionalNone")
    return b.constant([], dtype.base_dtype)


def _flow(node: Node) -> Flow | None:
    if node.op == reading.PROGRAM:
        return Flow(list(range(len(node.inputs))), node.bodies, False)
    return flow_of(node)


class _Search:
    def __init__(self, foreign: Collection[str]) -> None:
        self._foreign = foreign
        self._seeds: list[Item] = []
        self._links: dict[Item, list[Item]] = defaultdict(list)  # if this is rank 0's, so are those

    def spread(self, seeds: Iterable[Item]) -> None:
        self._seeds += seeds

    def found(self) -> set[Node]:
        seen = set(self._seeds)
        waiting = list(seen)
        while waiting:
            fresh = set(self._links.get(waiting.pop(), ())) - seen
            seen |= fresh
            waiting += fresh
        return {item for item in seen if isinstance(item, Node)}

    def survey(self, graph: Graph, is_late: bool) -> None:
        """`is_late` says that Python has run before it, which may have written any variable."""
        readers, branches, late = graph.readers(), ir.conditional(graph.nodes), set[Node]()
        for node in graph.args + graph.nodes if is_late or graph.calls_python() else ():
            if is_late or Graph(nodes=[node]).calls_python() or not late.isdisjoint(node.sources()):
                late.add(node)
        for node in graph.args + graph.nodes:
            if (flow := _flow(node)) and node not in branches:
                self._pass_through(node, flow, node in late)
                continue
            opaque = [value for value in node.inputs + node.outputs if not value.is_plain]
            for value in opaque:
                self._join(node, value)
            uses_variable = node.op != ir.ARGUMENT and any(v.dtype == tf.resource for v in opaque)
            if self._is_ours(node):
                continue
            if node in branches or (node in late and uses_variable) or self._is_rank_0s(node):
                self._seeds.append(node)
            for value in node.outputs:
                if picks := _picks_from(value, readers[value]):
                    self._links[node] += picks
                    self._seeds += [node] * (node.op == ir.ARGUMENT and graph.template is not None)

    def _is_ours(self, node: Node) -> bool:
        return node.op.startswith("Matex") or ir.is_order_token(node)

    def _is_rank_0s(self, node: Node) -> bool:
        types = {value.dtype for value in node.inputs + node.outputs if not value.is_plain}
        if tf.string in types or any(dtype.base_dtype != dtype for dtype in types):
            return True
        if node.op.startswith("_") or node.bodies:
            return False
        is_known = node.op not in self._foreign and private.op_definition(node.op)
        if not is_known or any(a.HasField("func") or a.list.func for a in node.attrs.values()):
            return True
        has_effect = node.stateful and node.op not in _HARMLESS
        return has_effect and not any(value.dtype == tf.resource for value in node.inputs)

    def _pass_through(self, node: Node, flow: Flow, is_late: bool) -> None:
        """All ranks run a loop or a branch. What it passes on stays rank 0's, or everyone's."""
        for body in node.bodies:
            for arg, place in zip(body.args, flow.feeds):
                if place is None:
                    self._seeds.append(arg)
                else:
                    self._join(arg.outputs[0], node.inputs[place])
                    if node.op == reading.PROGRAM:  # which knows better what rows it needs
                        self._links[node.inputs[place].node].append(arg)
            for ours, theirs in zip(node.outputs, body.outputs if body in flow.results else ()):
                self._join(ours, theirs)
            self.survey(body, is_late)
        for ours, theirs in zip(node.outputs, node.inputs if flow.loops else ()):
            self._join(ours, theirs)

    def _join(self, item: Item, value: Value) -> None:
        if not value.is_plain:
            self._links[item].append(value)
            self._links[value].append(item)


def _picks_from(value: Value, readers: list[Node | None]) -> list[Node]:
    """The ops that pick from a large tensor, if no others read its elements."""
    if len(readers) == 0 or not value.is_plain:
        return []
    reads = [node for node in readers if not (node and node.op in MEASURES)]
    picks = [n for n in reads if n and n.op in _PICKS and n.inputs[0] is value]
    if not picks or len(picks) < len(reads):
        return []
    sizes = [
        math.prod(n or 1 for n in v.traced_shape() or ()) for v in (value, picks[0].outputs[0])
    ]
    is_large = sizes[0] >= max(_LARGE, 4 * len(picks) * sizes[1])
    return [node for node in readers if node] if is_large else []


def _share(graph: Graph, returns_to_rank_0: bool) -> None:
    """One collective for the arguments, and one for each op."""
    readers, b, changes = graph.readers(), Builder(graph), dict[Value, Value]()
    shared = [node for node in graph.nodes if not is_own(node)]

    def needs_data(node: Node) -> bool:
        return not is_own(node) and node.op != reading.PROGRAM

    def travels(value: Value) -> bool:
        needs = (needs_data(node) if node else not returns_to_rank_0 for node in readers[value])
        return value.is_plain and any(needs)

    for group in list(_groups(graph)):
        if values := list(filter(travels, group)):
            share = b.node(SHARE, b.order_token(), values, what="the data of a step")
            share.traced = [value.traced_shape() for value in values].__getitem__
            changes.update(zip(values, share.outputs))
    for node in shared:
        if needs_data(node):
            node.inputs = [changes.get(value, value) for value in node.inputs]
        for body in node.bodies if _flow(node) else ():
            _share(body, returns_to_rank_0=node.op == LATER)
    if not returns_to_rank_0:
        graph.outputs = [changes.get(value, value) for value in graph.outputs]
    graph.tidy()


def _groups(graph: Graph) -> Iterator[list[Value]]:
    yield [arg.outputs[0] for arg in graph.args if is_own(arg)]
    yield from (node.outputs for node in graph.nodes if is_own(node))
