"""The graph that the partitioner reads and writes: TensorFlow's ops, without its overhead."""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from matex_comm.tensorflow import private

AttrValue = tf.compat.v1.AttrValue
Attributes = Mapping[str, Any]  # of AttrValue
StaticShape = tuple[int | None, ...] | None
ARGUMENT = "_Arg"
SHARD = "_shard"  # on an argument that is this rank's rows of a variable: their type
SHARD_AXIS = "_shard_axis"  # on such an argument: the axis along which the variable is cut
# The attributes that name the bodies of each op that we go into.
BODIES = {
    **dict.fromkeys(["While", "StatelessWhile"], ("cond", "body")),
    **dict.fromkeys(["If", "StatelessIf"], ("then_branch", "else_branch")),
    **dict.fromkeys(["Case", "StatelessCase"], ("branches",)),
    "ReduceDataset": ("f",),
}
OPAQUE = (tf.string, tf.variant, tf.resource)
OWN = "_own"  # on an op or an argument that only rank 0 has
READS = ("ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp")
_TOKEN = "matex"
dtype_of = functools.cache(tf.as_dtype)


class Value:
    """One output of a node."""

    __slots__ = ("dtype", "index", "node")

    def __init__(self, node: "Node", index: int, dtype: tf.DType) -> None:
        self.node, self.index, self.dtype = node, index, dtype

    @property
    def is_plain(self) -> bool:
        """Whether it is an array of numbers, which the core can move."""
        return _is_plain(self.dtype.as_datatype_enum)

    def traced_shape(self) -> StaticShape:
        """What TensorFlow knew of its shape as it traced."""
        return self.node.traced(self.index) if self.node.traced else None

    def __repr__(self) -> str:
        return f"{self.node.name}:{self.index}"


@functools.cache
def _is_plain(number: int) -> bool:
    return number < private.REFERENCE_SHIFT and dtype_of(number) not in OPAQUE


class Node:
    """An op. One whose name begins with an underscore is ours alone, and is never written out."""

    __slots__ = (
        *("attrs", "bodies", "control", "device", "inputs", "name", "op", "outputs"),
        *("stateful", "traced"),
    )

    def __init__(
        self,
        op: str,
        name: str,
        inputs: Sequence[Value] = (),
        attrs: Attributes | None = None,
        dtypes: Iterable[tf.DType] | None = None,
    ) -> None:
        self.op, self.name, self.inputs = op, name, list(inputs)
        self.attrs: Attributes = {} if attrs is None else attrs
        self.control: list[Node] = []
        self.bodies: list[Graph] = []
        self.device = ""
        self.traced: Callable[[int], StaticShape] | None = None
        definition = private.op_definition(op)
        self.stateful = definition.is_stateful if definition else not op.startswith("_")
        if dtypes is None:
            dtypes = [dtype for _, dtype in output_slots(definition, self.attrs)]
        self.outputs = [Value(self, index, dtype) for index, dtype in enumerate(dtypes)]

    def attr(self, name: str, default: Any = None) -> Any:
        value = self.attrs[name] if name in self.attrs else _defaults(self.op).get(name)
        return default if value is None else decode(value)

    def set(self, **attrs: Any) -> None:
        self.attrs = {**self.attrs, **{name: encode(value) for name, value in attrs.items()}}

    def leave_xla(self) -> None:
        self.attrs = {key: value for key, value in self.attrs.items() if not key.startswith("_Xla")}

    def do_nothing(self) -> None:
        """Become a NoOp, which keeps the order that its control edges give."""
        self.op, self.inputs, self.attrs, self.stateful = "NoOp", [], {}, False

    def sources(self) -> list["Node"]:
        return [value.node for value in self.inputs] + self.control

    def __repr__(self) -> str:
        return f"{self.op} '{self.name}'"


@dataclass(eq=False)
class Graph:
    """Each node comes after its sources. All stateful nodes run, whether read or not."""

    args: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    template: Any = None  # the FunctionDef that it came from
    compiled: bool = False  # whether XLA must compile it

    def walk(self) -> Iterator[Node]:
        """The nodes, and those of their bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def calls_python(self) -> bool:
        """Such a call may use any variable, with no edge to show it."""
        return any("PyFunc" in node.op for node in self.walk())

    def graphs(self) -> list["Graph"]:
        return [self, *(body for node in self.walk() for body in node.bodies)]

    def readers(self) -> dict[Value, list[Node | None]]:
        """An entry for each use of a value. None stands for the graph's outputs."""
        found: dict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        for value in self.outputs:
            found[value].append(None)
        return found

    def substitute(self, changes: Mapping[Value, Value]) -> None:
        for node in self.nodes:
            node.inputs = [changes.get(value, value) for value in node.inputs]
        self.outputs = [changes.get(value, value) for value in self.outputs]

    def tidy(self) -> None:
        """Restore the order of the nodes, and drop those that have no effect."""
        live = {node for node in self.nodes if node.stateful} | {v.node for v in self.outputs}
        passed, is_in_order = set[Node](), True
        for node in reversed(self.nodes):
            passed.add(node)
            if node in live:
                live.update(sources := node.sources())
                is_in_order &= passed.isdisjoint(sources)
        live = live if is_in_order else ancestors(live)
        self.nodes = [node for node in self.nodes if node in live]
        self.nodes = self.nodes if is_in_order else in_order(self.nodes)


def ancestors(roots: Iterable[Node], within: Container[Node] | None = None) -> set[Node]:
    """These nodes, and all that must run before them."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        for source in waiting.pop().sources():
            if source not in seen and (within is None or source in within):
                seen.add(source)
                waiting.append(source)
    return seen


def in_order(nodes: Sequence[Node]) -> list[Node]:
    """Sources first, and otherwise as given. Control edges come in no order that ranks share."""
    places = {node: place for place, node in enumerate(nodes)}
    ordered: dict[Node, None] = {}
    waiting = list(reversed(nodes))
    opened: set[Node] = set()
    while waiting:
        node = waiting[-1]
        early = [s for s in node.sources() if s not in ordered and s in places]
        if not early:
            ordered[waiting.pop()] = None
        elif node in opened:
            raise ValueError(f"{node} depends on itself")
        else:
            opened.add(node)
            waiting += sorted(early, key=places.__getitem__, reverse=True)
    return list(ordered)


def runs(graph: Graph, members: Container[Node]) -> Iterator[tuple[int, list[Node]]]:
    """Connected runs of these ops, each as late as it can be, and with its stage. A path that
    leaves a run comes back at a lower stage, so those of one stage can become one op."""
    stages: dict[Node, int] = defaultdict(int)
    for node in reversed(graph.nodes):
        for source in node.sources():
            leaves = source in members and (node not in members or source in node.control)
            stages[source] = max(stages[source], stages[node] + leaves)
    joined = {node: [node] for node in graph.nodes if node in members}
    for node in joined:
        for source in (value.node for value in node.inputs):
            ours, theirs = joined[node], joined.get(source)
            if theirs and theirs is not ours and stages[source] == stages[node]:
                short, long = sorted((ours, theirs), key=len)
                long += short
                joined.update(dict.fromkeys(short, long))
    ordered: dict[int, list[Node]] = defaultdict(list)
    for node, run in joined.items():
        ordered[id(run)].append(node)
    return ((stages[nodes[0]], nodes) for nodes in ordered.values())


def conditional(nodes: Sequence[Node]) -> set[Node]:
    """The ops of TF 1's branches, which lie between a Switch and a Merge and may not run."""
    depths: dict[Node, int] = {}
    found = set()
    for node in nodes if any("Switch" in node.op for node in nodes) else ():
        depth = max((depths.get(source, 0) for source in node.sources()), default=0)
        depth += node.op in ("Switch", "RefSwitch")
        if depth:
            found.add(node)
            depths[node] = depth - (node.op in ("Merge", "RefMerge"))
    return found


def is_order_token(node: Node) -> bool:
    return node.op == "VarHandleOp" and node.attr("shared_name") == _TOKEN


def keeps_handles(op: str) -> bool:
    """Whether such an op may use the variables that it is given after it has returned."""
    return "Dataset" in op and op != "ReduceDataset"


def output_slots(definition: Any, attrs: Attributes) -> list[tuple[str, tf.DType]]:
    """For each output of an op: its name within a function, and its type."""
    slots = []
    for arg in definition.output_arg:
        if arg.type_list_attr:
            types = list(_given(definition, attrs, arg.type_list_attr).list.type)
        else:
            types = [arg.type or _given(definition, attrs, arg.type_attr).type]
            types *= _given(definition, attrs, arg.number_attr).i if arg.number_attr else 1
        shift = private.REFERENCE_SHIFT if arg.is_ref else 0
        slots += [(f"{arg.name}:{i}", dtype_of(t + shift)) for i, t in enumerate(types)]
    return slots


def _given(definition: Any, attrs: Attributes, name: str) -> Any:
    return attrs[name] if name in attrs else _defaults(definition.name)[name]


_DEFAULTS: dict[str, dict[str, Any]] = {}


def _defaults(op: str) -> dict[str, Any]:
    if op not in _DEFAULTS:
        known = getattr(private.op_definition(op), "attr", ())
        _DEFAULTS[op] = {a.name: a.default_value for a in known if a.HasField("default_value")}
    return _DEFAULTS[op]


def decode(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "list":
        return list(value.list.i or value.list.type or value.list.shape or value.list.s)
    if kind == "shape":
        return static_shape(tf.TensorShape(value.shape))
    return value.s.decode(errors="replace") if kind == "s" else getattr(value, kind)


def encode(value: Any) -> Any:
    if isinstance(value, AttrValue):
        return value
    if isinstance(value, list):
        items = [encode(item) for item in value]
        kind = items[0].WhichOneof("value") if items else "i"
        return AttrValue(list=AttrValue.ListValue(**{kind: [getattr(i, kind) for i in items]}))
    if isinstance(value, tf.DType):
        return AttrValue(type=value.as_datatype_enum)
    if isinstance(value, tf.TensorShape):
        return AttrValue(shape=value.as_proto())
    if isinstance(value, str):
        return AttrValue(s=value.encode())
    return AttrValue(**{{bool: "b", int: "i", float: "f"}[type(value)]: value})


def types_of(values: Sequence[Value]) -> Any:
    """As an attribute, which has its type even when the list is empty."""
    return AttrValue(list={"type": [value.dtype.as_datatype_enum for value in values]})


def static_shape(shape: tf.TensorShape) -> StaticShape:
    return None if shape.rank is None else tuple(shape.as_list())


def argument(name: str, dtype: tf.DType, shape: StaticShape = None) -> Node:
    node = Node(ARGUMENT, name, dtypes=[dtype])
    node.traced = lambda _: shape
    return node


class Builder:
    """Adds nodes to the end of a graph. Types and list lengths follow from the inputs."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._constants: dict[Any, Value] = {}

    def node(self, op: str, *inputs: Value | Sequence[Value], **given: Any) -> Node:
        flat: list[Value] = []
        for arg, item in zip(private.op_definition(op).input_arg, inputs, strict=True):
            values = [item] if isinstance(item, Value) else list(item)
            flat += values
            if arg.type_list_attr:
                given[arg.type_list_attr] = [value.dtype for value in values]
            if arg.number_attr:
                given[arg.number_attr] = len(values)
            if arg.type_attr:
                given[arg.type_attr] = values[0].dtype.base_dtype
        attrs = _defaults(op) | {name: encode(value) for name, value in given.items()}
        return self.add(Node(op, "matex/" + op, flat, attrs))

    def __call__(self, op: str, *inputs: Value | Sequence[Value], **given: Any) -> Value:
        return self.node(op, *inputs, **given).outputs[0]

    def add(self, node: Node) -> Node:
        self.graph.nodes.append(node)
        return node

    def copy(self, node: Node, inputs: Sequence[Value]) -> Node:
        """The same op on other inputs, without its control edges."""
        made = Node(node.op, node.name, inputs, node.attrs, [v.dtype for v in node.outputs])
        made.device, made.stateful, made.bodies = node.device, node.stateful, node.bodies
        return self.add(made)

    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> Value:
        key = (repr(value), dtype)
        if key not in self._constants:
            tensor = tf.make_tensor_proto(np.asarray(value, dtype.as_numpy_dtype), dtype)
            self._constants[key] = self("Const", dtype=dtype, value=AttrValue(tensor=tensor))
            self._constants[key].node.traced = [np.shape(value)].__getitem__
        return self._constants[key]

    def order_token(self) -> Value:
        """The resource that each of the core's ops takes first. Here control edges give order."""
        return self("VarHandleOp", dtype=tf.int32, shape=tf.TensorShape([]), shared_name=_TOKEN)

    def cast(self, value: Value, dtype: tf.DType) -> Value:
        return value if value.dtype == dtype else self("Cast", value, DstT=dtype)

    def item(self, vector: Value, index: int) -> Value:
        return self("GatherV2", vector, self.constant(index), self.constant(0))
