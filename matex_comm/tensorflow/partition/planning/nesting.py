"""Placements that pass through loops and branches: their variables, and their lists of tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition.analysis import Analysis, origin
from matex_comm.tensorflow.partition.containers import Access, Contents
from matex_comm.tensorflow.partition.dims import Scope
from matex_comm.tensorflow.partition.flow import Flow
from matex_comm.tensorflow.partition.placements import (
    WHOLE,
    Partial,
    Placement,
    Split,
    Step,
    wholes,
)
from matex_comm.tensorflow.partition.planning.cuts import crosses


class Nesting:
    """Each is cut once, by its first cut value."""

    def __init__(
        self,
        analysis: Analysis,
        placements: Mapping[Value, Placement],
        plan: Callable[[Graph, list[Placement], bool], None],
    ) -> None:
        self._analysis, self._placements, self._plan = analysis, placements, plan
        self._slots: dict[tuple[Node, int], Placement] = {}  # of loops' and branches' outputs
        self.items: dict[Contents, Split] = {}

    def flow(self, node: Node, flow: Flow, scope: Scope) -> Step:
        scopes = [scope, *(self._analysis.scopes[body] for body in node.bodies)]

        def passes(placement: Placement, value: Value) -> bool:
            is_widened = isinstance(placement, Partial) and value.dtype == tf.float16
            return not is_widened and crosses(placement, scopes, self._analysis.shape(value))

        def choose(slot: int) -> bool:
            """Give a slot the placement that a body would like for it."""
            outputs = [body.outputs[slot] for body in flow.results]
            shaped = node.bodies[-1].args[slot].outputs[0] if flow.loops else node.outputs[slot]
            liked = [p for p in map(self._placements.get, outputs) if p and passes(p, shaped)]
            is_real = all(origin(value).node.op != "FakeParam" for value in outputs)
            if liked and is_real and (node, slot) not in self._slots:
                self._slots[node, slot] = liked[0]
                return True
            return False

        wants: list[Placement] = wholes(node.inputs)
        for arg, i in zip(node.bodies[-1].args, flow.feeds):
            if i is None or self._analysis.facts[node.inputs[i]].weight:  # a body reads it whole
                continue
            placement = self._placements[node.inputs[i]]
            if isinstance(placement, Split) and passes(placement, arg.outputs[0]):
                wants[i] = placement
                if flow.loops:
                    self._slots.setdefault((node, i), placement)
        slots = range(len(node.outputs) if flow.results else 0)
        while True:
            gives = [self._slots.get((node, slot), WHOLE) for slot in range(len(node.outputs))]
            wants = gives if flow.loops else wants
            for body in node.bodies:
                self._plan(body, [WHOLE if i is None else wants[i] for i in flow.feeds], flow.loops)
            if not sum(map(choose, slots)):
                break
        outputs = [gives if b in flow.results else wholes(b.outputs) for b in node.bodies]
        return Step(list(wants), gives, body_outputs=outputs)

    def container(self, node: Node, access: Access, contents: Contents) -> Step | None:
        if access.writes is not None and contents not in self.items and contents.assumed:
            item = self._placements[node.inputs[access.writes]]
            if isinstance(item, Split) and item.axis >= access.stacked:
                item = replace(item, axis=item.axis - access.stacked)
                scopes = [self._analysis.scopes[graph] for graph in contents.graphs]
                if crosses(item, scopes, contents.assumed.resolved().shape):
                    self.items[contents] = item
        if not (held := self.items.get(contents)):
            return None
        step = Step(list(wholes(node.inputs)), wholes(node.outputs), held.span)
        if access.writes is not None:
            step.wants[access.writes] = replace(held, axis=held.axis + access.stacked)
        if access.reads is not None:
            step.gives[access.reads] = replace(held, axis=held.axis + access.stacked)
        return step
