"""Reads and writes `FunctionDef`s, so that no Python is traced a second time."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from matex_comm.tensorflow import private

Definition = Any
Node = Any
Ref = str  # a tensor as a `FunctionDef` names it: "argument", or "node:output:index"
_SHAPES = "_output_shapes"
_numbers = itertools.count()


class Function:
    """Registered with TensorFlow for as long as this object lives."""

    def __init__(self, definition: Definition, keeps: object = None) -> None:
        self.name, self.definition, self._keeps = definition.signature.name, definition, keeps
        private.register([definition])
        weakref.finalize(self, private.unregister, [self.name]).atexit = False

    @property
    def input_types(self) -> list[tf.DType]:
        return [tf.as_dtype(arg.type) for arg in self.definition.signature.input_arg]

    @property
    def output_types(self) -> list[tf.DType]:
        return [tf.as_dtype(arg.type) for arg in self.definition.signature.output_arg]


def callees(node: Node) -> list[Any]:
    """The attributes that name the node's branches, loop bodies and called functions."""
    values = node.attr.values()
    return [f for v in values for f in ([v.func] if v.HasField("func") else v.list.func)]


def nodes_within(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes, and those of all the functions that they reach."""
    for node in nodes:
        yield node
        for callee in callees(node):
            yield from nodes_within(private.definition_named(callee.name).node_def)


def input_shapes(definition: Definition) -> list[tf.TensorShape]:
    known = {
        place: arg.attr[_SHAPES].list.shape[0]
        for place, arg in definition.arg_attr.items()
        if _SHAPES in arg.attr
    }
    places = range(len(definition.signature.input_arg))
    return [tf.TensorShape(known.get(place)) for place in places]


def producer(ref: Ref) -> str:
    return ref.lstrip("^").partition(":")[0]


def type_of(ref: Ref, nodes: dict[str, Node]) -> tf.DType:
    name, output, place = ref.split(":")
    node = nodes[name]
    [arg] = (arg for arg in private.op_definition(node.op).output_arg if arg.name == output)
    if arg.type_list_attr:
        return tf.as_dtype(node.attr[arg.type_list_attr].list.type[int(place)])
    return tf.as_dtype(arg.type or node.attr[arg.type_attr].type)


class Graph:
    """Nodes from which functions are cut."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.arguments: dict[Ref, tf.DType] = {}
        self.shapes: dict[Ref, tf.TensorShape] = {}  # for Grappler, of what may become an input
        self.effects: set[str] = set()  # the nodes that must run, though no output needs them
        self.keeps: list[object] = []  # what the nodes call

    def argument(self, dtype: tf.DType) -> Ref:
        name = f"argument{len(self.arguments)}"
        self.arguments[name] = tf.as_dtype(dtype)
        return name

    def call(self, function: Function, inputs: Sequence[Ref]) -> list[Ref]:
        self.keeps.append(function)
        return self.inline(function.definition, inputs)

    def inline(self, definition: Definition, inputs: Sequence[Ref]) -> list[Ref]:
        """Add a function's nodes, and return its outputs."""
        prefix, signature = f"f{len(self.nodes)}/", definition.signature
        given = dict(zip((arg.name for arg in signature.input_arg), inputs, strict=True))

        def renamed(ref: Ref) -> Ref:
            if ref.startswith("^"):
                return "^" + producer(renamed(ref[1:]))
            return given.get(ref) or prefix + ref

        for ref, shape in zip(inputs, input_shapes(definition)):
            self.shapes.setdefault(ref, shape)
        for old in definition.node_def:
            node = self.nodes[prefix + old.name] = tf.compat.v1.NodeDef()
            node.CopyFrom(old)
            node.name, node.input[:] = prefix + old.name, map(renamed, old.input)
            if "_class" in node.attr:
                del node.attr["_class"]
            self.effects.update(ref[1:] for ref in node.input if ref.startswith("^"))
            if is_stateful(node):
                self.effects.add(node.name)
        self.effects.update(prefix + name for name in definition.control_ret.values())
        return [renamed(definition.ret[arg.name]) for arg in signature.output_arg]

    def fence(self, ref: Ref, shape: tf.TensorShape) -> Ref:
        """As at the end of a function: it is computed, and Grappler rearranges nothing across."""
        [dtype], declared = self.types([ref]), tf.compat.v1.AttrValue(shape=shape.as_proto())
        if dtype in (tf.variant, tf.resource):
            return ref
        node = self.add("PlaceholderWithDefault", [ref], dtype=dtype, shape=declared)
        self.effects.add(node.name)
        return f"{node.name}:output:0"

    def add(self, op: str, inputs: Sequence[Ref], **attributes: Any) -> Node:
        node = tf.compat.v1.NodeDef(name=f"matex{len(self.nodes)}", op=op, input=inputs)
        for key, value in attributes.items():
            attribute = node.attr[key]
            if isinstance(value, Function):
                attribute.func.name = value.name
                self.keeps.append(value)
            elif isinstance(value, list):
                attribute.list.SetInParent()
                attribute.list.type.extend(dtype.as_datatype_enum for dtype in value)
            elif isinstance(value, tf.DType):
                attribute.type = value.as_datatype_enum
            else:
                attribute.CopyFrom(value)
        self.nodes[node.name] = node
        return node

    def call_python(
        self, op: str, function: Callable[..., Any], inputs: Sequence[Ref], types: list[tf.DType]
    ) -> list[Ref]:
        self.keeps.append(function)
        token = tf.compat.v1.AttrValue(s=private.python_functions.insert(function).encode())
        node = self.add(op, inputs, token=token, Tin=self.types(inputs), Tout=types)
        return [f"{node.name}:output:{place}" for place in range(len(types))]

    def types(self, refs: Iterable[Ref]) -> list[tf.DType]:
        return [self.arguments.get(ref) or type_of(ref, self.nodes) for ref in refs]

    def function(
        self, inputs: Sequence[Ref], outputs: Sequence[Ref], effects: Iterable[str] | None = None
    ) -> Function:
        """The nodes that lead from these inputs to these outputs and effects."""
        given = {ref: f"input{place}" for place, ref in enumerate(inputs)}
        effects = sorted(self.effects & self.nodes.keys() if effects is None else effects)
        needed, waiting = set(), [*effects, *(producer(r) for r in outputs if r not in given)]
        while waiting:
            if (name := waiting.pop()) not in needed:
                needed.add(name)
                reads = (ref for ref in self.nodes[name].input if not ref.startswith("^"))
                waiting += (producer(ref) for ref in reads if ref not in given)
        definition = private.FunctionDef()
        definition.attr["_tf_data_function"].b = True
        for old in (node for name, node in self.nodes.items() if name in needed):
            definition.node_def.append(old)
            kept = (ref for ref in old.input if not ref.startswith("^") or ref[1:] in needed)
            definition.node_def[-1].input[:] = [given.get(ref, ref) for ref in kept]
        signature = definition.signature
        signature.name = f"matex_input_{next(_numbers)}"
        signature.is_stateful = any(map(is_stateful, definition.node_def))
        for place, dtype in enumerate(self.types(inputs)):
            signature.input_arg.add(name=f"input{place}", type=dtype.as_datatype_enum)
            if (shape := self.shapes.get(inputs[place])) is not None and shape.rank is not None:
                definition.arg_attr[place].attr[_SHAPES].list.shape.append(shape.as_proto())
        for place, (ref, dtype) in enumerate(zip(outputs, self.types(outputs))):
            signature.output_arg.add(name=f"output{place}", type=dtype.as_datatype_enum)
            definition.ret[f"output{place}"] = given.get(ref, ref)
        for place, name in enumerate(effects):
            signature.control_output.append(f"effect{place}")
            definition.control_ret[f"effect{place}"] = name
        return Function(definition, list(self.keeps))


def is_stateful(node: Node) -> bool:
    op = private.op_definition(node.op)
    return op is None or op.is_stateful or is_draw(node)


def is_draw(node: Node) -> bool:
    """Whether its kernel holds a stream of random numbers."""
    return "seed2" in node.attr
