"""A graph as bytes, for the workers. A FunctionDef would lack the shapes that tracing found."""

import hashlib
import io
import pickle
from typing import Any, NamedTuple

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.graphs.ir import Graph, Node

_LARGE = 1 << 24  # bytes


class Frozen(NamedTuple):
    structure: bytes  # all but the names
    names: list[str]  # of the ops and the arguments
    outlines: list[bytes | None]  # of the graphs
    ops: list[str]  # the kinds that it has
    may_hold_state: bool  # in an op's name or kernel

    def digest(self) -> bytes | None:
        """Graphs with the same one can share a plan. None if it has state or large constants."""
        can_share = not self.may_hold_state and len(self.structure) < _LARGE
        return hashlib.blake2b(self.structure).digest() if can_share else None


def freeze(top: Graph) -> Frozen:
    attributes: dict[bytes, int] = {}
    names: list[str] = []
    outlines: list[bytes | None] = []

    def attrs(node: Node) -> list[tuple[str, int]]:
        given = {name: node.attrs[name] for name in sorted(node.attrs) if name != "_class"}
        for name in ir.BODIES.get(node.op, ("f",)) if node.bodies else ():
            if name in given:
                given[name] = _without_names(given[name])
        return [
            (name, attributes.setdefault(value.SerializeToString(), len(attributes)))
            for name, value in given.items()
        ]

    def flat(graph: Graph) -> Any:
        places = {node: place for place, node in enumerate(graph.args + graph.nodes)}
        names.extend(node.name for node in places)
        outlines.append(outline := _outline(graph.template))
        nodes = [
            (
                (node.op, node.device, node.stateful, attrs(node)),
                [(places[value.node], value.index) for value in node.inputs],
                sorted(places[source] for source in node.control),
                [value.dtype.as_datatype_enum for value in node.outputs],
                [value.traced_shape() for value in node.outputs],
                list(map(flat, node.bodies)),
            )
            for node in places
        ]
        outputs = [(places[value.node], value.index) for value in graph.outputs]
        return len(graph.args), nodes, outputs, graph.compiled, outline and _nameless(outline)

    packer = pickle.Pickler(packed := io.BytesIO())
    packer.fast = True  # or equal values would be written otherwise if they are one object
    packer.dump((flat(top), list(attributes)))
    ops, has_state = sorted({node.op for node in top.walk()}), any(map(_may_hold_state, top.walk()))
    return Frozen(packed.getvalue(), names, outlines, ops, has_state)


def thaw(frozen: Frozen) -> Graph:
    flat, serialized = pickle.loads(frozen.structure)
    attributes = list(map(ir.AttrValue.FromString, serialized))
    names, outlines = iter(frozen.names), iter(frozen.outlines)

    def build(args: int, flats: list[Any], outputs: Any, compiled: bool, _: Any) -> Graph:
        nodes: list[Node] = []
        outline, named = next(outlines), list(zip(flats, names))
        for ((op, device, stateful, attrs), inputs, control, types, shapes, bodies), name in named:
            node = Node(
                op,
                name,
                [nodes[place].outputs[index] for place, index in inputs],
                {key: attributes[number] for key, number in attrs},
                map(ir.dtype_of, types),
            )
            node.device, node.stateful, node.traced = device, stateful, shapes.__getitem__
            node.control = [nodes[place] for place in control]
            node.bodies = [build(*body) for body in bodies]
            nodes.append(node)
        results = [nodes[place].outputs[index] for place, index in outputs]
        template = None if outline is None else private.FunctionDef.FromString(outline)
        return Graph(nodes[:args], nodes[args:], results, template, compiled)

    return build(*flat)


def _may_hold_state(node: Node) -> bool:
    makes_one = (
        node.stateful and not node.bodies and any(v.dtype == tf.resource for v in node.outputs)
    )
    return makes_one or "seed2" in node.attrs or "shared_name" in node.attrs


def _without_names(bodies: Any) -> Any:
    """A body gets a name of ours as it is written."""
    copy = ir.AttrValue.FromString(bodies.SerializeToString())
    for function in copy.list.func or [copy.func]:
        function.name = ""
    return copy


def _nameless(outline: bytes) -> bytes:
    kept = private.FunctionDef.FromString(outline)
    for name in ("name", "output_arg", "control_output"):
        kept.signature.ClearField(name)
    for place, arg in enumerate(kept.signature.input_arg):
        arg.name = ""
        kept.arg_attr[place].attr.pop("_user_specified_name", None)
    return kept.SerializeToString(deterministic=True)


def _outline(definition: Any) -> bytes | None:
    """All of a FunctionDef but its ops."""
    if definition is None:
        return None
    kept = ("signature", "attr", "arg_attr", "resource_arg_unique_id")
    outline = private.FunctionDef()
    for name in kept:
        getattr(outline, name).MergeFrom(getattr(definition, name))
    return outline.SerializeToString()
