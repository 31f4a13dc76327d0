"""Turns the optimizer's arithmetic in a graph into formulas that the core runs in one pass.

Nothing here knows an optimizer. Whatever works element by element on the way to a large variable
is fused, and any other op, such as a norm, stays as it is and sees whole tensors.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import tensorflow as tf

from matex_comm import _core
from matex_comm.tensorflow.graphs import ir, reading
from matex_comm.tensorflow.graphs.ir import ARGUMENT, Builder, Graph, Node, StaticShape, Value

UPDATE = "MatexUpdate"
SOME_ROWS, ALL_ROWS = 1, 2  # its flag, where some or all of its tensors are this rank's rows
CODES = {name: code for code, name in enumerate(_core.FORMULA_STEPS)}
CODES["Add"] = CODES["AddV2"]
_ARITHMETIC = {"Add", *_core.FORMULA_STEPS[: CODES["Greater"]]}
_READ, _ASSIGN = "ReadVariableOp", "AssignVariableOp"
_CHANGES = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_SMALLEST = 1 << 12  # elements: a smaller variable is not worth a meeting of the ranks
_WIDE = 4  # times the size of its factors
_BATCH_ELEMENTS = 1 << 21  # of the formulas in one op


def fuse(top: Graph, apart: Callable[[list[int]], bool]) -> None:
    """A formula on tensors of a shape for which `apart` holds gets an op to itself."""
    for graph in () if top.calls_python() else top.graphs():
        if assigns := _assign_once(graph):
            b, changes = Builder(graph), dict[Value, Value]()
            readers = graph.readers()
            for formulas in list(_batches(_formulas(graph, assigns), apart)):
                changes |= _write(b, formulas, readers)
            # Last, so that the order of all other ops stays that of the script.
            graph.nodes = [node for node in graph.nodes if node not in assigns] + list(assigns)
            graph.substitute(changes)
            graph.tidy()


def take_out(caller: Graph, call: Node, rows: int | None) -> None:
    """Move the update of large variables from a compiled program to just after its call. XLA would
    have every rank run all of it. `rows` stands for an open length."""
    [body], handles = call.bodies, [value for value in call.inputs if value.dtype == tf.resource]
    if len({*handles}) < len(handles) or any(each.node.op != ARGUMENT for each in handles):
        return
    assigns, readers = _assign_once(body, is_program=True), body.readers()
    tail = set(assigns)
    for node in reversed(body.nodes):
        if _is_elementwise(node) or _is_wide_gradient(node, rows):
            tail.update([node] * tail.issuperset(readers[node.outputs[0]]))
    b, written = Builder(caller), {node.inputs[0] for node in assigns}
    outside = dict(zip((arg.outputs[0] for arg in body.args), call.inputs))
    waiting = [node for node in caller.nodes if call in node.control]
    reads: list[Node] = []

    def copy(node: Node) -> Node:
        made = b.copy(node, list(map(fetch, node.inputs)))
        made.leave_xla()
        made.traced = node.traced
        outside.update(zip(node.outputs, made.outputs))
        return made

    def fetch(value: Value) -> Value:
        if value not in outside and value.node.op == _READ and value.node.inputs[0] in written:
            reads.append(copy(value.node))
            reads[-1].control = [call]
        elif value not in outside:
            body.outputs.append(value)
            call.outputs.append(
                outside.setdefault(value, Value(call, len(call.outputs), value.dtype))
            )
        return outside[value]

    writes = [made for made in map(copy, filter(tail.__contains__, body.nodes)) if made.stateful]
    for node in writes:
        node.control = [call, *(read for read in reads if read.inputs[0] is node.inputs[0])]
    for node in waiting:
        node.control += writes
    for node in assigns:
        node.do_nothing()
    call.traced = [value.traced_shape() for value in body.outputs].__getitem__
    call.set(Tout=ir.types_of(call.outputs))
    body.tidy()
    caller.tidy()


def _is_large(shape: StaticShape) -> bool:
    return shape is not None and math.prod(size or 0 for size in shape) >= _SMALLEST


def _assign_once(graph: Graph, is_program: bool = False) -> dict[Node, None]:
    """Restate each large variable's changes as arithmetic and one assignment, which is returned."""
    uses: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            if value.dtype == tf.resource and value.node.op == ARGUMENT:
                uses[value].append(node)
    b, changes, assigns = Builder(graph), dict[Value, Value](), dict[Node, None]()
    for handle, nodes in uses.items():
        writes = [node for node in nodes if node.op == _ASSIGN or node.op in _CHANGES]
        if not writes:
            continue
        later = nodes[nodes.index(writes[0]) : nodes.index(writes[-1]) + 1]
        shape = writes[0].inputs[1].traced_shape()
        calls = [node for node in nodes[: nodes.index(writes[0])] if node.op == reading.PROGRAM]
        if not (
            _is_large(shape)
            and all(node in writes or node.op == _READ for node in later)
            and all(_is_plain_write(node, shape) for node in writes)
            # XLA fuses a write that it compiles, and may hand its buffer on.
            and (is_program or not any(reading.COMPILE in node.attrs for node in writes))
            and all(n.op in (_READ, "ResourceGather") for n in nodes if n not in later + calls)
        ):
            continue
        current = None
        for node in later + nodes[nodes.index(writes[-1]) + 1 :]:
            if node.op == _READ and current:
                changes[node.outputs[0]] = current
            elif node.op in _CHANGES:
                if current is None:
                    current = b(_READ, handle, dtype=tf.float32)
                    current.node.control, current.node.traced = node.control, [shape].__getitem__
                    node.control = [current.node]
                current = b(_CHANGES[node.op], current, node.inputs[1])
                current.node.traced = [shape].__getitem__
            elif node.op == _ASSIGN:
                current = node.inputs[1]
            else:
                continue
            node.do_nothing()
        assert current
        last = writes[-1]
        last.op, last.inputs, last.stateful = _ASSIGN, [handle, current], True
        last.set(dtype=tf.float32)
        assigns[last] = None
    for value in changes:  # a read may give what was read from another variable
        while changes[value] in changes:
            changes[value] = changes[changes[value]]
    graph.substitute(changes)
    for value in changes:
        value.node.outputs = []
    graph.tidy()
    return assigns


def _is_plain_write(node: Node, shape: StaticShape) -> bool:
    value = node.inputs[1]
    return value.dtype == tf.float32 and value.traced_shape() == shape


def _is_elementwise(node: Node) -> bool:
    if node.op not in _ARITHMETIC or node.outputs[0].dtype != tf.float32 or node.control:
        return False
    shape = node.outputs[0].traced_shape()
    shapes = [value.traced_shape() for value in node.inputs]
    return _is_large(shape) and shape in shapes and all(each in (shape, ()) for each in shapes)


def _is_wide_gradient(node: Node, rows: int | None) -> bool:
    """A product far larger than its factors, of which each rank can compute its own rows."""
    while node.op == "Identity" and not node.control:
        node = node.inputs[0].node
    if node.op != "MatMul" or node.control or node.outputs[0].dtype != tf.float32:
        return False
    shapes = [value.traced_shape() or (None, None) for value in node.inputs + node.outputs]
    *factors, result = (math.prod(n or rows or math.inf for n in shape) for shape in shapes)
    return _is_large(shapes[-1]) and _WIDE * sum(factors) <= result


def _formulas(graph: Graph, assigns: dict[Node, None]) -> Iterator[tuple[int, list[Node]]]:
    """Runs of such ops, with their stages. The last variables come first, as gradients do."""
    wanted, fused = {assign.inputs[1].node for assign in assigns}, dict[Node, int]()
    for node in reversed(graph.nodes):
        if node in wanted and _is_elementwise(node):
            fused[node] = len(fused)
            wanted.update(value.node for value in node.inputs)
    for stage, nodes in sorted(ir.runs(graph, fused), key=lambda run: fused[run[1][-1]]):
        if 4 * len(nodes) <= _core.LONGEST_FORMULA:  # each may bring two loads and a store
            yield stage, nodes


def _batches(
    formulas: Iterator[tuple[int, list[Node]]], apart: Callable[[list[int]], bool]
) -> Iterator[list[list[Node]]]:
    filling: dict[int, list[list[Node]]] = defaultdict(list)
    for stage, nodes in formulas:
        if apart(_shape(nodes)):
            yield [nodes]
            continue
        filling[stage].append(nodes)
        if sum(map(_count, filling[stage])) >= _BATCH_ELEMENTS:
            yield filling.pop(stage)
    yield from filling.values()


def _shape(nodes: list[Node]) -> list[int]:
    return [size or 0 for size in nodes[0].outputs[0].traced_shape() or ()]


def _count(nodes: list[Node]) -> int:
    return math.prod(_shape(nodes))


def _write(
    b: Builder, formulas: list[list[Node]], readers: dict[Value, list[Node | None]]
) -> dict[Value, Value]:
    """One op for these formulas. Returns its outputs, by the values that they replace."""
    inputs: dict[Value, int] = {}
    results: list[Value] = []
    program: list[int] = []
    for nodes in formulas:
        steps: list[tuple[int, int, int]] = []
        places: dict[Value, int] = {}
        for node in nodes:
            for value in node.inputs:
                if value not in places:
                    places[value] = len(steps)
                    steps.append((CODES["load"], inputs.setdefault(value, len(inputs)), 0))
            places[node.outputs[0]] = len(steps)
            steps.append((CODES[node.op], places[node.inputs[0]], places[node.inputs[-1]]))
            if any(reader not in nodes for reader in readers[node.outputs[0]]):
                steps.append((CODES["store"], len(steps) - 1, len(results)))
                results.append(node.outputs[0])
        like = next(inputs[value] for value in nodes[0].inputs if value.traced_shape())
        program += [_count(nodes), like, len(steps), *(n for step in steps for n in step)]
    attrs = {"M": len(results), "number": len(results), "what": "an update of the weights"}
    node = b.node(UPDATE, b.order_token(), b.constant(program, tf.int64), list(inputs), **attrs)
    node.traced = [value.traced_shape() for value in results].__getitem__
    return dict(zip(results, node.outputs))
