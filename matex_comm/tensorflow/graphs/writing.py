"""Writes a graph as TensorFlow's protocol buffers."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import claims, ir, reading
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value

PREFIX = "__matex_"  # of all that we name
_STALE = (
    *("_class", "_output_shapes", "_input_shapes", "api_implements", "api_preferred_device"),
    *(ir.OWN, claims.CLAIMED),
)
_numbers = itertools.count()


class Registered:
    """A graph as a function of TensorFlow's eager runtime, for as long as this object lives."""

    def __init__(self, graph: Graph) -> None:
        definitions: list[Any] = []
        self._name, self._outputs = write_function(graph, definitions), len(graph.outputs)
        private.register(definitions)
        names = [definition.signature.name for definition in definitions]
        weakref.finalize(self, private.unregister, names).atexit = False

    def __call__(self, args: list[Any]) -> list[Any]:
        return private.call_registered(self._name, args, self._outputs)


def write_function(graph: Graph, definitions: list[Any]) -> str:
    """Append the FunctionDefs of the graph's bodies, and then its own. Returns its name."""
    definition, template = private.FunctionDef(), graph.template or private.FunctionDef()
    signature = definition.signature
    signature.name = f"{PREFIX}{next(_numbers)}_{template.signature.name}"
    for key, value in template.attr.items():
        if key not in (*_STALE, reading.MUST_COMPILE, "_noinline"):
            definition.attr[key].CopyFrom(value)
    if graph.compiled:
        definition.attr[reading.MUST_COMPILE].b = definition.attr["_noinline"].b = True

    names = unique_names(graph.args + graph.nodes)
    for place, node in enumerate(graph.args):
        arg = signature.input_arg.add()
        # What TensorFlow noted of a list or a variable is the shape of its whole contents.
        is_whole = node.outputs[0].dtype != tf.variant and {ir.SHARD, ir.OWN}.isdisjoint(node.attrs)
        if place < len(template.signature.input_arg) and is_whole:
            arg.CopyFrom(template.signature.input_arg[place])
            if place in template.arg_attr:
                definition.arg_attr[place].CopyFrom(template.arg_attr[place])
        arg.name, arg.type = names[node], node.outputs[0].dtype.as_datatype_enum
        if "_output_shapes" in node.attrs:
            definition.arg_attr[place].attr["_output_shapes"].CopyFrom(node.attrs["_output_shapes"])
    definition.resource_arg_unique_id.update(template.resource_arg_unique_id)

    references = {node.outputs[0]: names[node] for node in graph.args}
    for node in graph.nodes:
        write_node(definition.node_def.add(), node, names, references.__getitem__, definitions)
        op = private.op_definition(node.op) or private.signature_of(node.op)
        for (slot, _), value in zip(ir.output_slots(op, node.attrs), node.outputs):
            references[value] = f"{names[node]}:{slot}"
        if node.stateful:
            signature.is_stateful = True
            if node.op not in ("ReadVariableOp", "ResourceGather", "VarHandleOp"):
                signature.control_output.append(names[node])
                definition.control_ret[names[node]] = names[node]
    for place, value in enumerate(graph.outputs):
        signature.output_arg.add(name=f"matex_result_{place}", type=value.dtype.as_datatype_enum)
        definition.ret[f"matex_result_{place}"] = references[value]
    definitions.append(definition)
    return signature.name


def write_node(
    proto: Any,
    node: Node,
    names: dict[Node, str],
    reference: Callable[[Value], str],
    definitions: list[Any],
) -> None:
    proto.name, proto.op, proto.device = names[node], node.op, node.device
    proto.input.extend(map(reference, node.inputs))
    proto.input.extend(sorted({"^" + names[source] for source in node.control}))
    for key, value in node.attrs.items():
        if key not in _STALE:
            proto.attr[key].CopyFrom(value)
    bodies = [write_function(body, definitions) for body in node.bodies]
    if node.op.endswith("Case") and bodies:
        for function, name in zip(proto.attr["branches"].list.func, bodies):
            function.name = name
    else:
        for key, name in zip(ir.BODIES.get(node.op, ("f",)), bodies):
            proto.attr[key].func.name = name


def unique_names(nodes: list[Node], prefix: str = "") -> dict[Node, str]:
    """The script's own names where they are free, as TensorFlow's errors and profiles give them."""
    names: dict[Node, str] = {}
    taken: set[str] = set()
    for place, node in enumerate(nodes):
        name = node.name
        while name in taken:
            name = f"{name}_{place}"
        taken.add(name)
        names[node] = prefix + name
    return names
