"""Tensor lists and optionals, in which loops and branches keep tensors for backprop.

A container cannot be gathered. So all that may hold the same tensors get one record, with one
placement for its items; and if an op that we do not know can reach them, the items are whole.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import tensorflow as tf

from matex_comm.tensorflow.graphs.ir import Graph, Node, Value
from matex_comm.tensorflow.partition.facts import Fact
from matex_comm.tensorflow.partition.flow import flow_of


class Access(NamedTuple):
    takes: bool = True  # the container is input 0
    gives: bool = False  # the container is output 0
    writes: int | None = None  # the input that goes in
    reads: int | None = None  # the output that comes out
    stacked: bool = False  # that tensor has the items along its first axis
    sizes: int | None = None  # the input that holds an item's shape


ACCESSES = {
    "EmptyTensorList": Access(False, True, sizes=0),
    "TensorListReserve": Access(False, True, sizes=0),
    "TensorListFromTensor": Access(False, True, writes=0, stacked=True, sizes=1),
    "TensorListSetItem": Access(gives=True, writes=2),
    "TensorListPushBack": Access(gives=True, writes=1),
    "TensorListResize": Access(gives=True),
    "TensorListPopBack": Access(gives=True, reads=1, sizes=1),
    "TensorListGetItem": Access(reads=0, sizes=2),
    "TensorListGather": Access(reads=0, stacked=True, sizes=2),
    "TensorListStack": Access(reads=0, stacked=True, sizes=1),
    "TensorListElementShape": Access(),
    "TensorListLength": Access(),
    "OptionalNone": Access(False, True),
    "OptionalFromValue": Access(False, True, writes=0),
    "OptionalGetValue": Access(reads=0),
    "OptionalHasValue": Access(),
}
_HAND_ON = ("Identity", "StopGradient", "ZerosLike", "AddN")
_LOOK_AT = ("Shape", "Size", "Rank")


@dataclass(eq=False)
class Contents:
    graphs: set[Graph] = field(default_factory=set)  # all that hold such a container
    inner: "Contents | None" = None  # where the items are containers themselves
    merged_into: "Contents | None" = None
    escapes: bool = False
    assumed: Fact | None = None  # of an item, from the last pass of the analysis
    written: Fact | None = None  # of all items written in this pass

    def final(self) -> "Contents":
        found = self
        while found.merged_into:
            found = found.merged_into
        return found


class Containers:
    def __init__(self, top: Graph) -> None:
        self._contents: dict[Value, Contents] = {}
        for graph in top.graphs():
            for node in graph.args + graph.nodes:
                for value in node.outputs:
                    if value.dtype == tf.variant:
                        self._contents[value] = Contents({graph})
        self._escape([arg.outputs[0] for arg in top.args] + top.outputs)
        for node in top.walk():
            self._note(node)
        for contents in self.all():
            outer, seen = contents, set()
            while outer.inner and outer not in seen:
                seen.add(outer)
                outer = outer.inner.final()
                outer.graphs |= contents.graphs
                outer.escapes |= contents.escapes

    def all(self) -> list[Contents]:
        return list(dict.fromkeys(contents.final() for contents in self._contents.values()))

    def opened_by(self, node: Node) -> tuple[Access, Contents] | None:
        """None unless the op works on a container all of whose uses we know."""
        access = _access(node)
        if access is None:
            return None
        contents = self._contents[node.inputs[0] if access.takes else node.outputs[0]].final()
        return None if contents.escapes else (access, contents)

    def _note(self, node: Node) -> None:
        if flow := flow_of(node):
            fed = [node.inputs[i] for i in flow.feeds if i is not None]
            self._escape([value for value in node.inputs if value not in fed])
            for body in node.bodies:
                for arg, i in zip(body.args, flow.feeds):
                    if i is None or not flow.results:
                        self._escape(arg.outputs)
                    if i is not None:
                        self._join(arg.outputs[0], node.inputs[i])
                if body in flow.results:
                    for ours, theirs in zip(node.outputs, body.outputs):
                        self._join(ours, theirs)
                else:
                    self._escape(body.outputs)
            for ours, theirs in zip(node.outputs, node.inputs if flow.loops else ()):
                self._join(ours, theirs)
            self._escape([] if flow.results else node.outputs)
        elif access := _access(node):
            container = node.inputs[0] if access.takes else node.outputs[0]
            if access.gives:
                self._join(container, node.outputs[0])
            for values, index in ((node.inputs, access.writes), (node.outputs, access.reads)):
                if index is not None and values[index] in self._contents:
                    holder = Contents(inner=self._contents[values[index]])
                    _merge(self._contents[container], holder)
        elif node.op in _HAND_ON:
            for value in node.inputs:
                self._join(value, node.outputs[0])
        elif node.op not in _LOOK_AT:
            self._escape(node.inputs + node.outputs)

    def _join(self, a: Value, b: Value) -> None:
        if a in self._contents:
            _merge(self._contents[a], self._contents[b])

    def _escape(self, values: list[Value]) -> None:
        for value in values:
            if value in self._contents:
                self._contents[value].final().escapes = True


def _access(node: Node) -> Access | None:
    is_tuple = node.op.startswith("Optional") and max(len(node.inputs), len(node.outputs)) > 1
    is_empty = node.op in ("OptionalFromValue", "OptionalGetValue") and not (
        node.inputs and node.outputs
    )
    return None if is_tuple or is_empty else ACCESSES.get(node.op)


def _merge(a: Contents, b: Contents) -> None:
    a, b = a.final(), b.final()
    if a is not b:
        b.merged_into = a
        a.graphs |= b.graphs
        a.escapes |= b.escapes
        if a.inner and b.inner:
            _merge(a.inner, b.inner)
        a.inner = a.inner or b.inner
