"""Splits the function of a `map`, or of several in a row, by where each op must run.

head, on rank 0 in the rows' order:  the draws that need nothing of the row
body, on any rank:                   what depends only on the row, the head and files
tail, on rank 0 in the rows' order:  whatever else has a state, and all that follows from it
"""

import enum
import graphlib
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.inputs import definitions
from matex_comm.tensorflow.inputs.definitions import Graph, Node, Ref, producer
from matex_comm.tensorflow.inputs.lineage import Stage

_COSTLY = re.compile(
    "Decode|Parse|ReadFile|PyFuncStateless|Resize|ScaleAndTranslate|ImageProjective|Adjust|FFT|"
    "Conv|Spectrogram|Mfcc|StringSplit"
)
_HARMLESS = {"Assert", "ReadFile", "If", "Case", "While", "StatefulPartitionedCall"}
_UNMARKED = re.compile("Dataset|MatchingFiles")  # these read files, though they are not stateful
_OPAQUE = (tf.variant, tf.resource)


class Part(enum.IntEnum):
    CONSTANT = 0  # copied into whichever part needs it
    HEAD = 1
    BODY = 2
    TAIL = 3


def is_costly(ops: Iterable[str]) -> bool:
    return any(map(_COSTLY.search, ops))


def has_state(node: Node) -> bool:
    """Of its own, apart from the functions that it calls."""
    return node.op not in _HARMLESS and definitions.is_stateful(node)


class Split:
    def __init__(self, maps: Sequence[Stage], has_head: bool, of_batches: int) -> None:
        """The last so many maps were traced on batches of the rows."""
        graph = self.graph = Graph()
        self.has_head = has_head
        self.kept: dict[Hashable, Any] = {}  # what has been made of it
        self.captures: dict[Ref, tf.Tensor] = {}
        self.row = self.outputs = [graph.argument(dtype) for dtype in maps[0].input_types]
        for place, stage in enumerate(maps):
            self._append(stage, place > 0, place >= len(maps) - of_batches)
        held: set[str] = set()
        while True:  # until the body gives only tensors that can travel
            self._parts = self._assign(held)
            wanted = [*self.outputs, *self._reads(Part.TAIL)]
            self.made = self._among(wanted, Part.BODY, nodes_only=True)
            opaque = {
                producer(r) for r, t in zip(self.made, graph.types(self.made)) if t in _OPAQUE
            }
            if not opaque:
                break
            held |= opaque
        self.draws = self._among([*wanted, *self._reads(Part.BODY)], Part.HEAD)
        reads = dict.fromkeys(self._reads(Part.BODY))
        self.sent = [ref for ref in (*self.row, *self.draws) if ref in reads]
        self.constants = [ref for ref in self.captures if ref in reads]

    def _append(self, stage: Stage, is_later: bool, is_of_batches: bool) -> None:
        graph, definition, function = self.graph, stage.definition, stage.arguments["f"]
        if is_later:
            shapes = [shape[is_of_batches:] for shape in definitions.input_shapes(definition)]
            self.outputs = list(map(graph.fence, self.outputs, shapes))
        captures = {graph.argument(t.dtype): t for t in stage.arguments["other_arguments"]}
        self.captures |= captures
        first = len(graph.nodes)
        self.outputs = graph.inline(definition, [*self.outputs, *captures])
        graph.keeps.append(function)
        for old, name in zip(definition.node_def, list(graph.nodes)[first:]):
            if definitions.is_draw(old):
                draw = function.graph.get_operation_by_name(old.name)
                graph.shapes[f"{name}:output:0"] = draw.outputs[0].shape

    def _assign(self, held: set[str]) -> dict[str, Part]:
        graph = self.graph
        parts = {r: Part.TAIL if t in _OPAQUE else Part.BODY for r, t in graph.arguments.items()}
        parents = {name: set(map(producer, node.input)) for name, node in graph.nodes.items()}
        for name in graphlib.TopologicalSorter(parents).static_order():
            if (node := graph.nodes.get(name)) is None:
                continue
            latest = max((parts[parent] for parent in parents[name]), default=Part.CONSTANT)
            if self.has_head and definitions.is_draw(node) and latest <= Part.HEAD:
                parts[name] = Part.HEAD
            elif name in held or not _is_pure(node) or _reads_one_file(node, graph.nodes):
                parts[name] = Part.TAIL
            else:
                parts[name] = Part.BODY if latest == Part.HEAD else latest
        return parts

    def _reads(self, part: Part) -> list[Ref]:
        return [ref for node in self.nodes(part) for ref in node.input if not ref.startswith("^")]

    def _among(self, refs: Iterable[Ref], part: Part, nodes_only: bool = False) -> list[Ref]:
        found = (ref for ref in dict.fromkeys(refs) if self._parts[producer(ref)] == part)
        return [ref for ref in found if not (nodes_only and ref in self.graph.arguments)]

    def nodes(self, part: Part) -> list[Node]:
        return [node for name, node in self.graph.nodes.items() if self._parts[name] == part]

    def effects(self, *parts: Part) -> list[str]:
        names = self.graph.effects & self.graph.nodes.keys()
        return [name for name in names if self._parts[name] in parts]

    def head(self, outputs: Sequence[Ref]) -> definitions.Function:
        return self.graph.function(self.row, outputs, ())

    def tail(self) -> definitions.Function:
        inputs = [*self.made, *self.row, *self.draws, *self.captures]
        return self.graph.function(inputs, self.outputs, self.effects(Part.TAIL))

    def body(self, outputs: Sequence[Ref]) -> definitions.Function:
        effects = self.effects(Part.CONSTANT, Part.BODY)
        return self.graph.function([*self.sent, *self.constants], outputs, effects)

    @property
    def is_costly(self) -> bool:
        nodes = definitions.nodes_within(self.nodes(Part.BODY))
        return bool(self.made and self.sent) and is_costly(node.op for node in nodes)


def _is_pure(node: Node) -> bool:
    within = definitions.nodes_within([node])
    return not any(has_state(each) or _UNMARKED.search(each.op) for each in within)


def _reads_one_file(node: Node, nodes: dict[str, Node]) -> bool:
    """TensorFlow may read a file with a constant name only once, as it makes the function."""

    def is_fixed(ref: Ref) -> bool:
        source = nodes.get(producer(ref))
        return source is not None and all(map(is_fixed, source.input))

    if not any(each.op == "ReadFile" for each in definitions.nodes_within([node])):
        return False
    bodies = (private.definition_named(f.name).node_def for f in definitions.callees(node))
    named = ({each.name: each for each in body} for body in bodies)
    reads = (ref for ref in node.input if not ref.startswith("^"))
    return any(
        is_fixed(ref) and definitions.type_of(ref, nodes) == tf.string for ref in reads
    ) or any(_reads_one_file(each, body) for body in named for each in body.values())
