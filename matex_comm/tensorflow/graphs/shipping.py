"""A graph as bytes, for the workers. A FunctionDef would lack the shapes that tracing found."""

import hashlib
import io
import pickle
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import ir
from matex_comm.tensorflow.graphs.ir import Graph, Node

_LARGE = 1 << 24  # bytes


def freeze(top: Graph) -> bytes:
    attributes: dict[bytes, int] = {}

    def attribute(value: Any) -> int:
        return attributes.setdefault(value.SerializeToString(), len(attributes))

    def flat(graph: Graph) -> Any:
        places = {node: place for place, node in enumerate(graph.args + graph.nodes)}
        nodes = [
            (
                (node.op, node.name, node.device, node.stateful),
                [(places[value.node], value.index) for value in node.inputs],
                [places[source] for source in node.control],
                {name: attribute(value) for name, value in node.attrs.items()},
                [value.dtype.as_datatype_enum for value in node.outputs],
                [value.traced_shape() for value in node.outputs],
                list(map(flat, node.bodies)),
            )
            for node in places
        ]
        outputs = [(places[value.node], value.index) for value in graph.outputs]
        return len(graph.args), nodes, outputs, _outline(graph.template), graph.compiled

    return pickle.dumps((flat(top), list(attributes)))


def structure(top: Graph) -> bytes | None:
    """A digest of all but the names. None if an op's name or kernel may hold its state, or if the
    graph's constants are too large to keep."""
    if any(_may_hold_state(node) for node in top.walk()):
        return None

    def attrs(node: Node) -> list[tuple[str, bytes]]:
        names = {"_class", *(ir.BODIES.get(node.op, ("f",)) if node.bodies else ())}
        return [
            (k, node.attrs[k].SerializeToString()) for k in sorted(node.attrs) if k not in names
        ]

    def flat(graph: Graph) -> Any:
        places = {node: place for place, node in enumerate(graph.args + graph.nodes)}
        nodes = [
            (
                (node.op, node.device, node.stateful, attrs(node), list(map(flat, node.bodies))),
                [(places[value.node], value.index) for value in node.inputs],
                sorted(places[source] for source in node.control),
                [(value.dtype.as_datatype_enum, value.traced_shape()) for value in node.outputs],
            )
            for node in places
        ]
        outputs = [(places[value.node], value.index) for value in graph.outputs]
        return nodes, outputs, _nameless_outline(graph.template), graph.compiled

    packer = pickle.Pickler(packed := io.BytesIO())
    packer.fast = True  # or equal values would be written otherwise if they are one object
    packer.dump(flat(top))
    return hashlib.blake2b(packed.getbuffer()).digest() if packed.tell() < _LARGE else None


def _may_hold_state(node: Node) -> bool:
    makes_one = (
        node.stateful and not node.bodies and any(v.dtype == tf.resource for v in node.outputs)
    )
    return makes_one or "seed2" in node.attrs or "shared_name" in node.attrs


def _nameless_outline(definition: Any) -> bytes | None:
    if (outline := _outline(definition)) is None:
        return None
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


def thaw(frozen: bytes) -> Graph:
    flat, serialized = pickle.loads(frozen)
    attributes = list(map(ir.AttrValue.FromString, serialized))

    def build(args: int, flats: list[Any], outputs: Any, outline: Any, compiled: bool) -> Graph:
        nodes: list[Node] = []
        for (op, name, device, stateful), inputs, control, attrs, types, shapes, bodies in flats:
            node = Node(
                op,
                name,
                [nodes[place].outputs[index] for place, index in inputs],
                {key: attributes[number] for key, number in attrs.items()},
                map(tf.as_dtype, types),
            )
            node.device, node.stateful, node.traced = device, stateful, shapes.__getitem__
            node.control = [nodes[place] for place in control]
            node.bodies = [build(*body) for body in bodies]
            nodes.append(node)
        results = [nodes[place].outputs[index] for place, index in outputs]
        template = None if outline is None else private.FunctionDef.FromString(outline)
        return Graph(nodes[:args], nodes[args:], results, template, compiled)

    return build(*flat)
