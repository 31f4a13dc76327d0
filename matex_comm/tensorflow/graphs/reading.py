"""Reads a traced function, with the functions that it calls put in their callers' place."""

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private
from matex_comm.tensorflow.graphs import claims, ir
from matex_comm.tensorflow.graphs.ir import Graph, Node, Value

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_SMALL_CONSTANT = 64  # bytes
MUST_COMPILE, COMPILE = "_XlaMustCompile", "_XlaCompile"
PROGRAM = "MatexProgram"  # a call whose one body is divided by itself, to be compiled whole


class Library:
    """The functions that some graphs can reach, by name."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self._functions: dict[str, Any] = {}
        self.program: Any = None  # the function whose calls are not opened
        self.opens_compiled = True
        waiting = list(functions)
        while waiting:
            function = waiting.pop()
            name = private.definition_of(function).signature.name
            if name not in self._functions:
                self._functions[name] = function
                waiting += private.functions_within(function)

    def get(self, name: str) -> Any:
        return self._functions.get(name)

    def opens(self, function: Any) -> bool:
        is_compiled = _must_compile(private.definition_of(function))
        return can_open(function) and (self.opens_compiled or not is_compiled)

    def traces(self) -> list[Any]:
        return [private.trace_of(function) for function in self._functions.values()]

    def _nodes(self) -> Iterator[Any]:
        for function in self._functions.values():
            yield from private.definition_of(function).node_def

    def ops(self) -> set[str]:
        return {node.op for node in self._nodes()}

    def is_divisible(self, heavy: set[str]) -> bool:
        """Whether it has such ops, and none for a device that the other ranks may lack."""
        if heavy.isdisjoint(self.ops()):
            return False
        devices = map(tf.DeviceSpec.from_string, {node.device for node in self._nodes()})
        return not any(each.device_index or each.task for each in devices)

    def keeps_handles(self) -> bool:
        """Whether it gives a resource to a dataset."""
        attrs = (node.attr.values() for node in self._nodes() if ir.keeps_handles(node.op))
        return any(tf.resource.as_datatype_enum in a.list.type for each in attrs for a in each)

    def has_streams(self) -> bool:
        """Whether any op draws from a seeded stream that lives in its kernel. XLA has none."""
        compiled = (f for f in self._functions.values() if _must_compile(private.definition_of(f)))
        in_xla = Library(compiled)
        plain = (f for name, f in self._functions.items() if in_xla.get(name) is None)
        attrs = (node.attr for each in plain for node in private.definition_of(each).node_def)
        return any("seed2" in each and (each["seed"].i or each["seed2"].i) for each in attrs)

    def compiled_around(self, ops: set[str]) -> Any:
        """The outermost function that XLA must compile and that reaches all such ops, if any."""
        definitions = {name: private.definition_of(f) for name, f in self._functions.items()}
        holders = [name for name, d in definitions.items() if any(n.op in ops for n in d.node_def)]
        for name, function in self._functions.items():
            is_compiled = _must_compile(definitions[name]) and can_open(function)
            if is_compiled and None not in map(Library([function]).get, holders):
                return function
        return None


def _must_compile(definition: Any) -> bool:
    return MUST_COMPILE in definition.attr and definition.attr[MUST_COMPILE].b


def calling(body: Graph) -> Graph:
    """A graph that only calls this program."""
    graph = Graph(template=body.template)
    for arg in body.args:
        value = arg.outputs[0]
        graph.args.append(ir.argument(arg.name, value.dtype, value.traced_shape()))
    given, types = [arg.outputs[0] for arg in graph.args], [value.dtype for value in body.outputs]
    call = ir.Builder(graph).node("StatefulPartitionedCall", given, Tout=types)
    call.op, call.bodies, graph.outputs = PROGRAM, [body], list(call.outputs)
    return graph


def read_function(function: Any, library: Library, compiled: bool = False) -> Graph:
    definition, trace = private.definition_of(function), private.trace_of(function)
    inputs = getattr(trace, "inputs", ())
    graph = Graph(template=definition)
    for place, arg in enumerate(definition.signature.input_arg):
        shape = ir.static_shape(inputs[place].shape) if place < len(inputs) else None
        graph.args.append(ir.argument(arg.name, tf.as_dtype(arg.type), shape))
    args = [arg.outputs[0] for arg in graph.args]
    graph.outputs = _read_into(graph, function, args, library, "", compiled)
    _merge_constants(graph)
    graph.tidy()
    return graph


def _merge_constants(graph: Graph) -> None:
    """A quarter of a step's ops are the same few axes and factors."""
    firsts: dict[Hashable, Value] = {}
    changes = {}
    for node in (each for each in graph.nodes if each.op == "Const" and not each.control):
        if (tensor := node.attrs["value"]).ByteSize() <= _SMALL_CONSTANT:
            key = tensor.SerializeToString(), node.device, frozenset(node.attrs)
            changes[node.outputs[0]] = firsts.setdefault(key, node.outputs[0])
    graph.substitute(changes)


def _read_into(
    graph: Graph, function: Any, args: list[Value], library: Library, prefix: str, compiled: bool
) -> list[Value]:
    """Append the function's nodes to the graph, and return its outputs."""
    definition, trace = private.definition_of(function), private.trace_of(function)
    compiled |= _must_compile(definition)
    values = {arg.name: value for arg, value in zip(definition.signature.input_arg, args)}
    nodes = {name: value.node for name, value in values.items()}
    own, traced = [], _Shapes(trace)
    for proto in definition.node_def:
        signature = private.op_definition(proto.op) or _signature(library.get(proto.op))
        slots = ir.output_slots(signature, proto.attr)
        node = Node(proto.op, prefix + proto.name, (), proto.attr, [dtype for _, dtype in slots])
        node.device = proto.device
        node.traced = functools.partial(traced.of, proto.name, proto.op)
        nodes[proto.name] = node
        values.update((f"{proto.name}:{slot}", v) for (slot, _), v in zip(slots, node.outputs))
        own.append(node)
    for proto, node in zip(definition.node_def, own):
        node.inputs = [values[name] for name in proto.input if name[0] != "^"]
        node.control = [nodes[name[1:]] for name in proto.input if name[0] == "^"]
    outputs = [values[definition.ret[arg.name]] for arg in definition.signature.output_arg]
    for name in claims.names_in(trace) & nodes.keys():
        nodes[name].set(**{claims.CLAIMED: True})
    # TensorFlow prunes any other op, stateful or not.
    wanted = [value.node for value in outputs] + [nodes[n] for n in definition.control_ret.values()]
    live = ir.ancestors(wanted, within=set(own))
    return append(graph, ir.in_order([n for n in own if n in live]), outputs, library, compiled)


def append(
    graph: Graph, nodes: list[Node], outputs: list[Value], library: Library, compiled: bool = False
) -> list[Value]:
    """Append these nodes, opening calls and reading bodies. Returns what became of `outputs`."""
    moved: dict[Value, Value] = {}
    for node in nodes:
        node.inputs = [moved.get(value, value) for value in node.inputs]
        callee = library.get(node.attrs["f"].func.name if node.op in _CALLS else node.op)
        if node.op in _CALLS and callee is not None and callee is library.program:
            node.op, node.stateful, node.bodies = PROGRAM, True, [read_function(callee, library)]
        elif node.op == "IdentityN" or (callee is not None and library.opens(callee)):
            results = node.outputs
            moved.update(zip(results, _open(graph, node, callee, library, compiled)))
        elif node.op in ir.BODIES:
            bodies = [library.get(name) for name in _body_names(node)]
            if None not in bodies:
                node.bodies = [read_function(body, library, compiled) for body in bodies]
        elif compiled:
            node.set(**{COMPILE: True, "_XlaScope": "matex"})
        graph.nodes.append(node)
    return [moved.get(value, value) for value in outputs]


def _open(graph: Graph, call: Node, callee: Any, library: Library, compiled: bool) -> list[Value]:
    """Append what the call does. The call itself becomes a mark of its end, for control edges."""
    begin = [ir.Builder(graph).node("NoOp")] if call.control else []
    for node in begin:
        node.control = call.control
    first = len(graph.nodes)
    if callee is not None:
        outputs = _read_into(graph, callee, call.inputs, library, call.name + "/", compiled)
        inner = graph.nodes[first:]
        members = set(inner)
        for node in inner:
            node.device = node.device or call.device
            if members.isdisjoint(node.sources()):
                node.control += begin
        ends = [node for node in inner if node.stateful]
    else:
        outputs = [ir.Builder(graph)("Identity", value) for value in call.inputs]
        ends = [value.node for value in outputs]
        for node, value in zip(ends, call.inputs):
            node.control, node.traced = list(begin), [value.traced_shape()].__getitem__
    call.do_nothing()
    call.control, call.outputs = begin + ends, []
    return outputs


def can_open(function: Any) -> bool:
    """Not one that TensorFlow swaps for cuDNN's, or that has ops which only XLA can run."""
    definition = private.definition_of(function)
    if "api_implements" in definition.attr and tf.config.get_visible_devices("GPU"):
        return False
    return not any(node.op.startswith("Xla") for node in definition.node_def)


def _body_names(node: Node) -> list[str]:
    values = [node.attrs[name] for name in ir.BODIES[node.op]]
    return [function.name for value in values for function in value.list.func or [value.func]]


def _signature(function: Any) -> Any:
    return private.definition_of(function).signature


class _Shapes:
    """Those that a trace has found. A function may have no trace."""

    def __init__(self, trace: Any) -> None:
        self._ops = {op.name: op for op in trace.get_operations()} if trace else {}

    def of(self, name: str, op: str, index: int) -> ir.StaticShape:
        found = self._ops.get(name)
        return ir.static_shape(found.outputs[index].shape) if found and found.type == op else None
