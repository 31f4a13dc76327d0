"""Joins the cheap ops between the heavy ones into formulas, which the core runs in few passes.

Nothing here knows a layer or a shape. Normalizations, activations, dropout and their gradients are
all arithmetic that broadcasts, and sums along axes.
"""

import functools
import math
from collections.abc import Callable, Iterator

import tensorflow as tf

from matex_comm import _core
from matex_comm.tensorflow.graphs import ir, lowering
from matex_comm.tensorflow.graphs.ir import Builder, Graph, Node, Value
from matex_comm.tensorflow.graphs.lowering import Readers
from matex_comm.tensorflow.graphs.updates import CODES

FORMULA = "CoreFormula"
Origins = dict[Node, tuple[Node, bool]]

_SAME_AS = {"StopGradient": "Identity", "Cast": "Abs"}
_SUMS, _SPREADS = ("Sum", "Mean"), ("BroadcastTo", "Tile")
_WITH_INTEGERS = (*_SUMS, *_SPREADS, "Reshape")  # after their first input
_KNOWN = {*CODES, *_SAME_AS}
_FREE = ("Identity", "StopGradient", "Reshape")
# These round otherwise than TensorFlow's, so no rank may leave one out where another joins it.
_ALWAYS = (*_SUMS, "Rsqrt", "Sqrt", "RsqrtGrad", "RealDiv")
_MOST_TERMS = 16  # of an AddN
_SMALL = 1 << 12  # elements


def fuse(graph: Graph, is_open: Callable[[Node], bool], origins: Origins) -> None:
    """A formula gets the name and the origin of the last of its ops that has one."""
    _restate_bias_gradients(graph, origins)
    fusible = _fusible(graph, is_open, origins)
    _measure_sources(graph, fusible)
    readers, b = graph.readers(), Builder(graph)
    changes: dict[Value, Value] = {}
    moved: dict[Node, Node] = {}
    for nodes in list(_clusters(graph, fusible)):
        if sum(node.op not in _FREE for node in nodes) > 1 or any(n.op in _ALWAYS for n in nodes):
            made, results = _write(b, nodes, readers)
            changes.update(zip(results, made.outputs))
            moved.update(dict.fromkeys(nodes, made))
            if named := [node for node in nodes if node in origins]:
                last = max(reversed(named), key=lambda node: origins[node][1])
                made.name, origins[made] = last.name, origins[last]
    graph.nodes = [node for node in graph.nodes if node not in moved]
    graph.substitute(changes)
    for node in graph.nodes:
        node.control = [moved.get(source, source) for source in node.control]
    graph.tidy()


def _fusible(graph: Graph, is_open: Callable[[Node], bool], origins: Origins) -> set[Node]:
    """Work on constants is left for TensorFlow's optimizer, which does it once."""
    readers, constants, found = graph.readers(), set[Node](), set[Node]()
    for node in graph.nodes:
        if not node.stateful and all(value.node in constants for value in node.inputs):
            constants.add(node)
        elif _is_known(node) and is_open(node):
            users = [each.op if each else "" for each in readers[node.outputs[0]]]
            if not (_is_simplified(node, users) or _would_copy(node, users, origins)):
                found.add(node)
    return found


def _is_known(node: Node) -> bool:
    if (
        node.op not in _KNOWN
        or node.attr("data_format") == "NCHW"
        or len(node.inputs) > _MOST_TERMS
    ):
        return False
    types = [value.dtype for value in _operands(node)]
    if node.op in ("Cast", "SelectV2"):
        return types[0] == tf.bool and node.outputs[0].dtype == tf.float32
    return all(dtype == tf.float32 for dtype in types)


def _restate_bias_gradients(graph: Graph, origins: Origins) -> None:
    """As sums along all axes but the last."""
    b = Builder(graph)
    for node in [node for node in graph.nodes if node.op == "BiasAddGrad" and node in origins]:
        source = origins[node][0].inputs[0]
        rank = len(source.traced_shape() or ())
        if rank > 1 and source.dtype == tf.float32 and node.attr("data_format") == "NHWC":
            node.op, node.inputs = "Sum", [*node.inputs, b.constant(list(range(rank - 1)))]
            node.attrs = {key: value for key, value in node.attrs.items() if key != "data_format"}
    graph.tidy()


def _is_simplified(node: Node, users: list[str]) -> bool:
    """Whether TensorFlow's optimizer would give the script another value: it turns log(1 + x) and
    exp(x) - 1 into exact forms, and drops a product with zeros."""
    sources = [value.node for value in node.inputs]
    if node.op in ("Mul", "RealDiv"):
        return any(map(_is_zero, sources))
    return ("Add" in node.op and "Log" in users) or (node.op == "Sub" and sources[0].op == "Exp")


def _would_copy(node: Node, users: list[str], origins: Origins) -> bool:
    """A reshape of what may be large, which costs nothing as TensorFlow's op."""
    if node.op != "Reshape" or node.inputs[0].node.op in _SUMS or set(users) <= {*_SPREADS}:
        return False
    source = origins[node][0] if node in origins else node
    shape = source.outputs[0].traced_shape() if source.op == node.op else None
    return shape is None or math.prod(length or _SMALL for length in shape) >= _SMALL


def _is_zero(node: Node) -> bool:
    if node.op == "Fill":
        return _is_zero(node.inputs[1].node)
    return node.op == "ZerosLike" or (
        node.op == "Const" and not tf.make_ndarray(node.attr("value")).any()
    )


def _operands(node: Node) -> list[Value]:
    return node.inputs[:1] if node.op in _WITH_INTEGERS else node.inputs


def _measure_sources(graph: Graph, fusible: set[Node]) -> None:
    """A value need not be kept only to be measured, as its shape follows from its operands'."""
    readers = graph.readers()

    def is_passing(value: Value) -> bool:
        is_arithmetic = value.node in fusible and value.node.op not in _WITH_INTEGERS
        return is_arithmetic and all(
            n and (n in fusible or n.op == "Shape") for n in readers[value]
        )

    shapes: dict[Value, Value] = {}

    def shape_of(b: Builder, value: Value, depth: int) -> Value:
        if value not in shapes and depth and is_passing(value):
            terms = [each for each in value.node.inputs if each.traced_shape() != ()]
            lengths = {shape_of(b, each, depth - 1): None for each in terms or value.node.inputs}
            shapes[value] = functools.reduce(functools.partial(b, "BroadcastArgs"), lengths)
        elif value not in shapes:
            shapes[value] = b("Shape", value)
        return shapes[value]

    def rewrite(b: Builder, node: Node, _: Readers) -> dict[Value, Value]:
        return {node.outputs[0]: shape_of(b, node.inputs[0], 8)}

    def choose(node: Node) -> lowering.Rewrite | None:
        is_plain = node.op == "Shape" and node.outputs[0].dtype == tf.int32 and not node.control
        return rewrite if is_plain and is_passing(node.inputs[0]) else None

    lowering.apply(graph, choose)


def _clusters(graph: Graph, fusible: set[Node]) -> Iterator[list[Node]]:
    """A run that is too long for one formula is cut."""
    for _, run in ir.runs(graph, fusible):
        nodes, values = list[Node](), set[Value]()
        for node in run:
            if len(values) + 2 * len(node.inputs) + _extra_steps(nodes) >= _core.LONGEST_FORMULA:
                yield nodes
                nodes, values = [], set()
            nodes.append(node)
            values.update(_operands(node), node.outputs)
        yield nodes


def _extra_steps(nodes: list[Node]) -> int:
    return sum(len(node.inputs) for node in nodes if node.op == "AddN")


def _write(b: Builder, nodes: list[Node], readers: Readers) -> tuple[Node, list[Value]]:
    """The op, and the values that its outputs replace."""
    inputs: dict[Value, int] = {}
    places: dict[Value, int] = {}
    steps: list[tuple[int, ...]] = []

    def step(name: str, *operands: int) -> int:
        steps.append((CODES[name], *operands, *operands[-1:] * (3 - len(operands))))
        return len(steps) - 1

    def given(value: Value) -> int:
        return inputs.setdefault(value, len(inputs))

    for node in nodes:
        for value in _operands(node):
            if value not in places:
                places[value] = step("load", given(value))
        operands = [places[value] for value in _operands(node)]
        if node.op == "AddN":
            place = functools.reduce(functools.partial(step, "AddN"), operands)
        elif node.op in _WITH_INTEGERS:
            place = step(node.op, *operands, given(node.inputs[1]), node.attr("keep_dims", 0))
        else:
            place = step(_SAME_AS.get(node.op, node.op), *operands)
        places[node.outputs[0]] = place
    members = set(nodes)
    results = [
        node.outputs[0] for node in nodes if not members.issuperset(readers[node.outputs[0]])
    ]
    results = results or nodes[-1].outputs
    for value in results:
        step("store", places[value], value.dtype.as_datatype_enum)
    program = b.constant([int(n) for each in steps for n in each], tf.int64)
    made = b.node(FORMULA, program, list(inputs), Tout=ir.types_of(results))
    made.control = [source for node in nodes for source in node.control if source not in members]
    return made, results
