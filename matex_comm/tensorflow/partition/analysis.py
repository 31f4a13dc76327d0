"""Finds each tensor's shape, the values of small integer tensors, and each op's rule."""

import functools
from typing import Any

import numpy as np

from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.graphs.reading import PROGRAM
from matex_comm.tensorflow.partition import dims, rules
from matex_comm.tensorflow.partition.containers import Access, Containers, Contents
from matex_comm.tensorflow.partition.dims import Dim, Product, Scope, Symbol
from matex_comm.tensorflow.partition.facts import Fact, scalar
from matex_comm.tensorflow.partition.flow import Flow, flow_of
from matex_comm.tensorflow.partition.sourcing import SHARE

_PATIENCE = 4  # passes after which a container whose items' facts still change is left whole


def is_heavy(node: Node) -> bool:
    inner = (n for body in node.bodies for n in body.nodes)
    return node.op in rules.HEAVY or node.op == PROGRAM or any(map(is_heavy, inner))


def after_heavy(graph: Graph) -> set[Node]:
    """The heavy ops, and all that wait for one."""
    found: set[Node] = set()
    for node in graph.nodes:
        if is_heavy(node) or not found.isdisjoint(node.sources()):
            found.add(node)
    return found


class Analysis:
    def __init__(
        self, top: Graph, containers: Containers, held: set[Node], may_guard: bool = True
    ) -> None:
        self.top, self.containers, self.held, self._may_guard = top, containers, held, may_guard
        self.readers = {graph: graph.readers() for graph in top.graphs()}
        self.facts: dict[Value, Fact] = {}
        self.rules: dict[Node, rules.Rule] = {}
        self.scopes = {top: Scope()}
        self._symbols: dict[tuple[Value, int], Symbol] = {}
        self.late = {node for graph in top.graphs() for node in after_heavy(graph)} | held
        for graph in top.graphs():
            for body in (body for node in graph.nodes for body in node.bodies):
                self.scopes[body] = Scope(self.scopes[graph])
        passes = 0
        while self._pass(top, give_up=passes >= _PATIENCE):
            passes += 1

    def fact(self, value: Value) -> Fact:
        return self.facts[value].resolved()

    def shape(self, value: Value) -> Any:
        """A `Dim` for each axis, or None if even the rank is unknown."""
        return self.fact(value).shape

    def is_certain(self, node: Node) -> bool:
        """Whether the op's windows hold even where a guard fails, as its halos are then cut too."""
        rule = self._unguarded.rules.get(node)
        return rule is not None and rule.windows == self.rules[node].windows

    @functools.cached_property
    def _unguarded(self) -> "Analysis":
        if not any(scope.guards for scope in self.scopes.values()):
            return self
        return Analysis(self.top, Containers(self.top), self.held, may_guard=False)

    @functools.cached_property
    def batch(self) -> set[Dim]:
        """The first lengths of the data that comes in."""
        arrivals = [n for n in self.top.walk() if n.op in (SHARE, "MatexAgree")] or self.top.args
        values = [value for node in arrivals for value in node.outputs if value.is_plain]
        shapes = filter(None, map(self.shape, values))
        return {shape[0] for shape in shapes if len(shape) > 1}

    def symbols(self) -> list[Symbol]:
        return list(self._symbols.values())

    def outermost(self, contents: Contents) -> Scope:
        """The scope within which such a container lives and dies."""
        chains = [self.scopes[graph].chain for graph in contents.graphs]
        return next(scope for scope in reversed(chains[0]) if all(scope in c for c in chains))

    def _pass(self, top: Graph, give_up: bool) -> bool:
        """Readers of a container trust the last pass. Returns whether its writers then differed."""
        for symbol in self._symbols.values():
            symbol.assumed = None
        for scope in self.scopes.values():
            scope.guards.clear()
        self._graph(top, [Fact()] * len(top.args))
        unsettled = False
        for contents in self.containers.all():
            old, new = contents.assumed, contents.written
            if not contents.escapes and (old and old.key()) != (new and new.key()):
                unsettled, contents.escapes = True, give_up
            contents.assumed, contents.written = new and new.resolved(), None
        return unsettled

    def _graph(self, graph: Graph, given: list[Fact]) -> None:
        scope = self.scopes[graph]
        for arg, fact in zip(graph.args, given):
            self._note(arg.outputs[0], fact, scope)
        for node in graph.nodes:
            self.rules.pop(node, None)
            if flow := flow_of(node):
                facts = self._nested(node, flow, scope)
            elif node.op == SHARE:
                facts = [self._on_all_ranks(value) for value in node.inputs[1:]]
            elif opened := self.containers.opened_by(node):
                facts = self._container(node, *opened)
            else:
                facts, rule = rules.apply(node, [self.fact(value) for value in node.inputs])
                if rule:
                    self.rules[node] = rule
            for value, fact in zip(node.outputs, facts):
                self._note(value, fact, scope)

    def _on_all_ranks(self, value: Value) -> Fact:
        """Without the lengths that only rank 0 could measure."""

        def is_known(dim: Dim) -> bool:
            measured = (symbol.value for symbol in dims.symbols_of(dim))
            return all(each.is_plain and each.node not in self.held for each in measured)

        return self.fact(value).with_dims(lambda dim: dim if is_known(dim) else None)

    def _note(self, value: Value, fact: Fact, scope: Scope) -> None:
        """What we could not work out, TensorFlow may have. Any other size gets a symbol."""
        shape = fact.shape
        if shape is None or None in shape:
            traced = value.traced_shape()
            if shape is None or (traced and len(traced) == len(shape)):
                shape = traced and tuple(
                    theirs if ours is None else ours
                    for ours, theirs in zip(shape or traced, traced)
                )
            shape = shape and tuple(
                self._symbol(value, axis, scope) if dim is None else dim
                for axis, dim in enumerate(shape)
            )
        self.facts[value] = Fact(shape, fact.value, fact.weight)

    def _symbol(self, value: Value, axis: int, scope: Scope) -> Dim:
        if (value, axis) not in self._symbols:
            rule = self.rules.get(value.node)
            early = self._may_guard and value.is_plain and value.node not in self.late
            early = early and not (rule and rule.may_broadcast)
            self._symbols[value, axis] = Symbol(value, axis, scope, early, len(self._symbols))
        return Product(1, (self._symbols[value, axis],))

    def _nested(self, node: Node, flow: Flow, scope: Scope) -> list[Fact]:
        def results(body: Graph) -> list[Fact]:
            facts = map(self.fact, body.outputs)
            return [fact.with_dims(lambda d: d if scope.sees(d) else None) for fact in facts]

        given = [Fact() if i is None else self.fact(node.inputs[i]) for i in flow.feeds]
        if flow.loops:
            body = flow.results[0]
            for slot, (arg, output) in enumerate(zip(body.args, body.outputs)):
                if output.is_plain and origin(output).node is not arg:
                    given[slot] = given[slot]._replace(value=None)
            while True:  # until what is assumed of one turn holds for the next
                self._graph(body, given)
                before, given = given, [a.meet(b) for a, b in zip(given, results(body))]
                if [fact.key() for fact in before] == [fact.key() for fact in given]:
                    self._graph(node.bodies[0], given)
                    return given
        for body in node.bodies:
            self._graph(body, given)
        facts = results(flow.results[0]) if flow.results else [Fact()] * len(node.outputs)
        for body in flow.results[1:]:
            facts = [a.meet(b) for a, b in zip(facts, results(body))]
        return facts

    def _container(self, node: Node, access: Access, contents: Contents) -> list[Fact]:
        facts, length = [Fact()] * len(node.outputs), self._length(node)
        if access.gives:
            facts[0] = Fact((), length)
        if access.writes is not None:
            item, scope = self.fact(node.inputs[access.writes]), self.outermost(contents)
            if access.stacked:
                item = Fact(item.shape and item.shape[1:])
            if node.op != "TensorListPushBack" and not node.op.startswith("Optional"):
                item = Fact(item.shape)  # a place that nothing was written to reads as zeros
            item = item.with_dims(lambda d: d if scope.sees(d) and _is_early(d) else None)
            contents.written = item.meet(contents.written or item)
        if access.reads is not None:
            item = contents.assumed or contents.written or Fact()
            if access.stacked and item.shape is not None:
                known = node.op == "TensorListStack" and isinstance(length, np.ndarray)
                item = Fact((length.item() if known else None, *item.shape))
            facts[access.reads] = item
        return facts

    def _length(self, node: Node) -> Any:
        if node.op == "TensorListReserve":
            return self.fact(node.inputs[1]).value
        if node.op == "TensorListFromTensor":
            shape = self.fact(node.inputs[0]).shape
            return scalar(shape[0]) if shape else None
        keeps = node.op == "TensorListStack" or (
            node.op == "TensorListSetItem" and not node.attr("resize_if_index_out_of_bounds")
        )
        return self.fact(node.inputs[0]).value if keeps else None


def _is_early(dim: Dim) -> bool:
    return all(symbol.early for symbol in dims.symbols_of(dim))


def origin(value: Value) -> Value:
    while value.node.op == "Identity":
        value = value.node.inputs[0]
    return value
